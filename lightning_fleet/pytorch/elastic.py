"""Tensor collectives as rounds, so that they outlive the loss of a machine, and a default group of them."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from msgspec import Struct
from torch import Tensor

from lightning_fleet import collectives
from lightning_fleet.collectives import Group
from lightning_fleet.collectives.arrays import Array
from lightning_fleet.errors import UnsupportedError
from lightning_fleet.net import Bytes
from lightning_fleet.pytorch.eager import eager, eager_methods
from lightning_fleet.pytorch.process_group import Collective, FleetProcessGroup, Tensors
from lightning_fleet.pytorch.reduce_ops import op_name, split_op
from lightning_fleet.pytorch.seams import add_backend, remove_backend
from lightning_fleet.pytorch.staging import from_host, to_host
from lightning_fleet.pytorch.work import FleetWork
from lightning_fleet.settings import MAX_NODES
from lightning_fleet.training.rounds import Rounds
from lightning_fleet.training.transfer import decode, encode

_BACKEND = "fleet"
_SMALL_BYTES = 1 << 16


class _Value(Struct, frozen=True, array_like=True):
    dtype: str
    shape: tuple[int, ...]
    data: bytes
    weight: float


def _gather(rounds: Rounds, label: str, array: Array, weight: float = 1.0) -> list[tuple[Array, float]]:
    notes = rounds.exchange(label, encode(_Value(array.dtype.name, array.shape, array.tobytes(), weight)))
    values = [decode(note, _Value) for note in notes]
    return [(np.frombuffer(value.data, value.dtype).reshape(value.shape), value.weight) for value in values]


def _all_reduce(rounds: Rounds, array: Array, op: str) -> Array:
    label = f"the {op} of {array.size} values"
    if array.nbytes <= _SMALL_BYTES:
        return collectives.combine(op, [theirs for theirs, _ in _gather(rounds, label, array)])

    def work(group: Group, tag: str, notes: Sequence[Bytes]) -> list[Bytes]:
        out = np.empty_like(array)
        collectives.all_reduce(group, array, op, out=out)
        return [out.reshape(-1).view(np.uint8)]

    return rounds.agree(label, work=work).results[0].view(array.dtype).reshape(array.shape).copy()


class _StackAll(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, rounds: Rounds, tensor: Tensor) -> Tensor:
        rows = [array for array, _ in _gather(rounds, "all_gather", to_host(tensor))]
        context.rounds, context.members = rounds, rounds.members
        return from_host(np.stack(rows)).to(tensor.device)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[None, Tensor]:
        rounds = context.rounds
        total = all_reduce(rounds, gradients[0], "sum")
        return None, total[context.members.index(rounds.me) if rounds.me in context.members else 0]


@eager
def stack_all(rounds: Rounds, tensor: Tensor) -> Tensor:
    """Every member's tensor, stacked by rank. Gradients flow back to the machines that they came from."""
    stacked: Tensor = _StackAll.apply(rounds, tensor)  # type: ignore[no-untyped-call]
    return stacked


def all_reduce(rounds: Rounds, tensor: Tensor, op: str, weight: float | None = None) -> Tensor:
    """With a `weight`, a mean is weighted by it, and machines of weight zero count for nothing."""
    if op == "avg" and not (tensor.is_floating_point() or tensor.is_complex()):
        tensor = tensor.float()
    array = to_host(tensor)
    if array.nbytes > _SMALL_BYTES:
        return from_host(_all_reduce(rounds, array, op)).to(tensor.device)
    values = _gather(rounds, f"the {op} of {array.size} values", array, 1.0 if weight is None else weight)
    arrays, weights = zip(*([value for value in values if value[1]] or [(values[0][0], 1.0)]), strict=True)
    if op == "avg":
        wide = np.stack(arrays).astype(np.complex128 if tensor.is_complex() else np.float64)
        result = np.asarray(np.average(wide, axis=0, weights=weights)).astype(array.dtype)
    else:
        result = collectives.combine(op, arrays)
    return from_host(result).reshape(tensor.shape).to(tensor.device)


@eager
def reduce_named(rounds: Rounds, tensor: Any, how: Any, weight: float | None) -> Any:
    """`all_reduce` as Lightning asks for it: by name or `ReduceOp`, and with other values left alone."""
    op = how.lower() if isinstance(how, str) else op_name(how) if how else "sum"
    if op not in ("mean", *collectives.OPS):
        raise UnsupportedError(f"Cannot reduce with {how!r}. Use mean, {', '.join(collectives.OPS)}.")
    if not isinstance(tensor, Tensor):
        return tensor
    return all_reduce(rounds, tensor, "avg" if op == "mean" else op, weight)


def concatenate_all(rounds: Rounds, tensor: Tensor) -> Tensor:
    """Every member's rows, by rank, however many each has."""
    parts = [array for array, _ in _gather(rounds, "gather", np.atleast_1d(to_host(tensor)))]
    return from_host(np.concatenate([part for part in parts if len(part)] or parts[:1])).to(tensor.device)


@eager_methods
class ElasticProcessGroup(FleetProcessGroup):
    """torch's default group while a job runs, for the user's own collective calls.

    It offers the operations that give every rank the same result, since only those can be committed.
    """

    def __init__(self, rounds: Rounds) -> None:
        super().__init__(Group(rounds.fleet.mesh.channel("alone"), [rounds.me], 0))
        self._rounds = rounds

    def rank(self) -> int:
        return self._rounds.rank

    def size(self) -> int:
        return self._rounds.size

    def launch(self, collective: Collective, inputs: Tensors, outputs: Tensors, opts: Any) -> FleetWork:
        raise _unsupported()

    def send(self, *arguments: Any) -> FleetWork:
        raise _unsupported()

    recv = send  # type: ignore[assignment]

    def allreduce(self, tensors: Tensor | Tensors, opts: Any = None) -> FleetWork:  # type: ignore[override]
        op, prepare = split_op(getattr(opts, "reduceOp", opts) or dist.ReduceOp.SUM)
        tensors = [tensors] if isinstance(tensors, Tensor) else tensors
        return _completed(
            tensors, [_all_reduce(self._rounds, prepare(to_host(item)), op) for item in tensors]
        )

    allreduce_coalesced = reduce = allreduce

    def broadcast(self, tensors: Tensors, opts: Any = None) -> FleetWork:  # type: ignore[override]
        array = to_host(tensors[0])
        entry = self._rounds.broadcast(f"a broadcast of {array.nbytes} bytes", array.tobytes, opts.rootRank)
        return _completed(tensors, [entry.results[0].view(array.dtype)])

    def allgather(  # type: ignore[override]
        self, outputs: Sequence[Tensors], inputs: Tensors, opts: Any = None
    ) -> FleetWork:
        wanted = outputs[0] if outputs else []
        return _completed(wanted, self._rows(inputs[0], len(wanted)))

    gather = allgather

    def all_gather_single(self, output: Tensor, tensor: Tensor, opts: Any = None) -> FleetWork:
        return _completed([output], [np.stack(self._rows(tensor, output.numel() // max(1, tensor.numel())))])

    _allgather_base = all_gather_single

    def barrier(self, opts: Any = None) -> FleetWork:
        self._rounds.exchange("a barrier")
        return _completed([], [])

    def abort(self) -> None:
        """The fleet outlives the group."""

    def _rows(self, tensor: Tensor, count: int) -> list[Array]:
        """The caller sized its output before the call, so a machine lost meanwhile leaves a gap to fill."""
        rows = [array for array, _ in _gather(self._rounds, "all_gather", to_host(tensor))]
        return (rows + rows[:1] * count)[:count]


class _NoStore(dist.Store):  # type: ignore[name-defined, misc]
    """torch demands a store, and its in-memory one does not exist on Windows."""

    def get(self, *arguments: Any) -> Any:
        raise _unsupported()

    set = add = wait = check = get


def _completed(tensors: Tensors, arrays: Sequence[Array]) -> FleetWork:
    def fill(_: list[Array], outputs: list[Array]) -> None:
        for out, array in zip(outputs, arrays, strict=True):
            out[...] = array.reshape(out.shape)

    work = FleetWork(fill, [], tensors)
    work.run()
    work.wait()
    return work


def _unsupported() -> UnsupportedError:
    return UnsupportedError(
        "While a fleet trains, machines may come and go, so torch.distributed offers all_reduce, reduce, "
        "broadcast, all_gather, gather, barrier and their object forms on the default group. For subgroups, "
        'scatter, all_to_all and send/recv, write the loop on init_process_group("macfleet").'
    )


@contextlib.contextmanager
def default_group(rounds: Rounds) -> Iterator[None]:
    def refuse(*arguments: Any, **keywords: Any) -> None:
        raise _unsupported()  # a Gloo subgroup would wait for ever, for ranks that do not exist

    c10d = dist.distributed_c10d
    new_group = c10d._new_group_with_tag
    add_backend(_BACKEND, lambda *_: ElasticProcessGroup(rounds))
    store = _NoStore()
    # The real rank and size change, and come from the group. These only size torch's table of ranks.
    dist.init_process_group(_BACKEND, store=store, rank=0, world_size=MAX_NODES)
    remove_backend(_BACKEND)
    c10d._new_group_with_tag = refuse
    try:
        yield
    finally:
        c10d._new_group_with_tag = new_group
        if has_default_group():
            dist.destroy_process_group()


def refuse_other_group() -> None:
    if dist.is_initialized() and not has_default_group():
        raise UnsupportedError(
            "The fleet makes its own process group, and this script already has one. "
            "Remove the call of init_process_group, or call destroy_process_group first."
        )


def has_default_group() -> bool:
    return dist.is_initialized() and isinstance(dist.group.WORLD, ElasticProcessGroup)
