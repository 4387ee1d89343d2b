"""Collectives that pass chunks from each rank to the next, so that no link carries more than it must.

Small arrays cost more in hops than in bytes, and go directly instead.
"""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Iterator

import numpy as np

from lightning_fleet.collectives.arrays import Array, chunks, describe, flat, flat_output, snapshot
from lightning_fleet.collectives.call import CHUNKS_AHEAD, Call
from lightning_fleet.collectives.direct import check_rank, deliver, deliver_combined
from lightning_fleet.collectives.group import CHUNK_BYTES, Group
from lightning_fleet.collectives.reduction import check_op, fold

# About what WiFi carries in one round trip.
ONE_HOP_BYTES = 128 << 10
_LEAST_CHUNK_BYTES = 64 << 10


def all_reduce(group: Group, array: Array, op: str = "sum", *, out: Array | None = None) -> Array:
    """Everyone's `array` reduced, with the same bits on every rank. `out` may be `array` itself."""
    out = _output_for(array, out)
    name = f"all_reduce({op}) of {describe(array)}"
    if _is_small(group, array):
        deliver_combined(group, name, dict.fromkeys(range(group.size), array), out, op)
        return out
    check_op(op, array.dtype)
    values, result = flat(array), flat_output(out)
    with Call(group, name) as call:
        # Several laps are under way at once, so the link stays busy while we add. Every rank takes
        # them in the same turn, which is how a chunk is recognised without a label.
        laps = (_lap(call, op, values, result, parts) for parts in _laps(group.size, values))
        under_way = deque(itertools.islice(laps, CHUNKS_AHEAD))
        while under_way:
            lap = under_way.popleft()
            if next(lap, False):
                under_way.append(lap)
            elif following := next(laps, None):
                under_way.appendleft(following)
    return out


def reduce(
    group: Group, array: Array, root: int, op: str = "sum", *, out: Array | None = None
) -> Array | None:
    """Everyone's `array` reduced, on `root`; None on the others. `out` may be `array` itself."""
    check_rank(group, root)
    out = _output_for(array, out) if group.rank == root else None
    name = f"reduce({op}) to rank {root} of {describe(array)}"
    if _is_small(group, array):
        deliver_combined(group, name, {root: array}, out, op)
        return out
    check_op(op, array.dtype)
    previous, following = _neighbours(group)
    count = (group.ring.index(group.rank) - group.ring.index(root) - 1) % group.size + 1
    results = [] if out is None else chunks(flat_output(out))
    with Call(group, name) as call:
        for index, chunk in enumerate(chunks(flat(array))):
            if count == 1:
                partial = snapshot(chunk)
            else:
                partial = call.receive(previous, chunk)
                fold(op, partial, chunk, count, group.size)
            if out is None:
                call.send(following, partial)
            else:
                results[index][...] = partial
    return out


def broadcast(group: Group, array: Array, root: int) -> None:
    """Overwrite everyone's `array` with that of `root`."""
    check_rank(group, root)
    name = f"broadcast from rank {root} of {describe(array)}"
    values = flat(array) if group.rank == root else flat_output(array)
    if group.size == 1:
        return
    if _is_small(group, array):
        if group.rank == root:
            deliver(group, name, dict.fromkeys(group.others, values), {})
        else:
            deliver(group, name, {}, {root: values})
        return
    previous, following = _neighbours(group)
    with Call(group, name) as call:
        for target in chunks(values):
            chunk = snapshot(target) if group.rank == root else call.receive(previous, target)
            if following != root:
                call.send(following, chunk)
            if group.rank != root:
                target[...] = chunk


def _laps(size: int, values: Array) -> Iterator[list[slice]]:
    """Cut the values into laps of `size` nearly equal parts, each of at most one chunk."""
    chunk_bytes = min(CHUNK_BYTES, max(_LEAST_CHUNK_BYTES, values.nbytes // (size * CHUNKS_AHEAD)))
    parts = size * -(-len(values) // (size * (chunk_bytes // values.itemsize)))
    for first in range(0, parts, size):
        edges = (len(values) * part // parts for part in range(first, first + size + 1))
        yield [slice(start, stop) for start, stop in itertools.pairwise(edges)]


def _lap(call: Call, op: str, values: Array, result: Array, parts: list[slice]) -> Iterator[bool]:
    """Each part goes round once collecting values, and again as the result. Yields before each wait."""
    place, size = call.group.ring.index(call.group.rank), call.group.size
    previous, following = _neighbours(call.group)
    chunk = snapshot(values[parts[place]])
    for hop in range(1, 2 * size - 1):
        call.send(following, chunk)
        yield True
        part = parts[(place - hop) % size]
        chunk = call.receive(previous, values[part])
        if hop < size:
            fold(op, chunk, values[part], hop + 1, size)
        if hop >= size - 1:
            result[part] = chunk


def _is_small(group: Group, array: Array) -> bool:
    return array.nbytes * (group.size - 1) <= ONE_HOP_BYTES


def _neighbours(group: Group) -> tuple[int, int]:
    place = group.ring.index(group.rank)
    return group.ring[place - 1], group.ring[(place + 1) % group.size]


def _output_for(array: Array, out: Array | None) -> Array:
    if out is None:
        return np.empty(array.shape, array.dtype)
    if (out.size, out.dtype) != (array.size, array.dtype):
        raise ValueError(f"Cannot reduce {describe(array)} values into {describe(out)} values.")
    return out
