"""Collectives in which every value goes straight to the member that needs it. Pieces may differ in size."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

from lightning_fleet.collectives.arrays import Array, chunks, flat, flat_output, snapshot
from lightning_fleet.collectives.call import CHUNKS_AHEAD, Call
from lightning_fleet.collectives.group import Group
from lightning_fleet.collectives.reduction import check_op, combine


def barrier(group: Group) -> None:
    with Call(group, "barrier"):
        pass


def all_gather(group: Group, array: Array, outputs: Sequence[Array]) -> None:
    """Fill `outputs[rank]` with that rank's `array`."""
    deliver(group, "all_gather", dict.fromkeys(range(group.size), array), _by_rank(group, outputs))


def gather(group: Group, array: Array, outputs: Sequence[Array], root: int) -> None:
    """On `root`, fill `outputs[rank]` with that rank's `array`. The others' `outputs` are ignored."""
    check_rank(group, root)
    incoming = _by_rank(group, outputs) if group.rank == root else {}
    deliver(group, f"gather to rank {root}", {root: array}, incoming)


def scatter(group: Group, arrays: Sequence[Array], out: Array, root: int) -> None:
    """Fill each rank's `out` with `arrays[rank]` of `root`. The others' `arrays` are ignored."""
    check_rank(group, root)
    outgoing = _by_rank(group, arrays) if group.rank == root else {}
    deliver(group, f"scatter from rank {root}", outgoing, {root: out})


def all_to_all(group: Group, arrays: Sequence[Array], outputs: Sequence[Array]) -> None:
    """Send `arrays[rank]` to each rank, and fill `outputs[rank]` with what it sends us."""
    deliver(group, "all_to_all", _by_rank(group, arrays), _by_rank(group, outputs))


def reduce_scatter(group: Group, arrays: Sequence[Array], out: Array, op: str = "sum") -> None:
    """Fill each rank's `out` with the reduction, in rank order, of everyone's `arrays[rank]`."""
    deliver_combined(group, f"reduce_scatter({op})", _by_rank(group, arrays), out, op)


def deliver(group: Group, name: str, outgoing: Mapping[int, Array], incoming: Mapping[int, Array]) -> None:
    """Send each rank its `outgoing` array, and fill its `incoming` one with what it sends."""
    incoming = {rank: flat_output(array) for rank, array in incoming.items()}
    with _open(group, name, outgoing, incoming) as call:
        for arrivals in _stream(call, outgoing, incoming):
            for target, chunk in arrivals:
                target[...] = chunk


def deliver_combined(
    group: Group, name: str, outgoing: Mapping[int, Array], out: Array | None, op: str
) -> None:
    """Send each rank its `outgoing` array, and reduce what every rank sends into `out`, if there is one."""
    incoming = {} if out is None else dict.fromkeys(range(group.size), flat_output(out))
    check_op(op, next(iter(outgoing.values())).dtype)
    with _open(group, name, outgoing, incoming) as call:
        for arrivals in _stream(call, outgoing, incoming):
            target = arrivals[0][0]
            target[...] = combine(op, [chunk for _, chunk in arrivals])


def check_rank(group: Group, rank: int) -> None:
    if not 0 <= rank < group.size:
        raise ValueError(f"There is no rank {rank} in a group of {group.size}.")


def _by_rank(group: Group, arrays: Sequence[Array]) -> dict[int, Array]:
    if len(arrays) != group.size:
        raise ValueError(f"Give one tensor for each of the group's {group.size} ranks, not {len(arrays)}.")
    return dict(enumerate(arrays))


def _open(group: Group, name: str, outgoing: Mapping[int, Array], incoming: Mapping[int, Array]) -> Call:
    dtypes = {array.dtype for array in (*outgoing.values(), *incoming.values())}
    if len(dtypes) > 1:
        raise ValueError(f"{name} takes one dtype, not {' and '.join(sorted(map(str, dtypes)))}.")
    counts = {
        rank: (outgoing[rank].size if rank in outgoing else 0, incoming[rank].size if rank in incoming else 0)
        for rank in range(group.size)
    }
    given, taken = counts[group.rank]
    if given != taken:
        raise ValueError(f"In {name}, this rank's own input has {given} values but its output has {taken}.")
    dtype = dtypes.pop().name
    return Call(group, name if name.endswith(dtype) else f"{name} of {dtype}", counts)


def _stream(
    call: Call, outgoing: Mapping[int, Array], incoming: Mapping[int, Array]
) -> Iterator[list[tuple[Array, Array]]]:
    """Send `outgoing` while yielding, chunk by chunk, (part of `incoming`, what came for it) by rank."""
    group = call.group
    distinct = {id(array): array for array in outgoing.values()}
    cut = {key: chunks(flat(array)) for key, array in distinct.items()}
    sources = {rank: cut[id(array)] for rank, array in outgoing.items()}
    targets = {rank: chunks(array) for rank, array in incoming.items()}

    def send(index: int) -> None:
        copies: dict[int, Array] = {}  # One for all the ranks that get the same array.
        for rank in group.others:
            if index < len(sources.get(rank, ())):
                chunk = sources[rank][index]
                if id(chunk) not in copies:
                    copies[id(chunk)] = snapshot(chunk)
                call.send(rank, copies[id(chunk)])

    def arrival(rank: int, index: int) -> tuple[Array, Array]:
        target = targets[rank][index]
        return target, sources[rank][index] if rank == group.rank else call.receive(rank, target)

    for index in range(CHUNKS_AHEAD):
        send(index)
    for index in range(max(map(len, (*sources.values(), *targets.values())))):
        if arrivals := [arrival(rank, index) for rank in targets if index < len(targets[rank])]:
            yield arrivals
        send(index + CHUNKS_AHEAD)
