"""One backward pass's gradients on their way round the fleet."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Sequence

import numpy as np
from msgspec import Struct

from lightning_fleet.collectives.group import Group
from lightning_fleet.membership import ViewEnded
from lightning_fleet.net import Bytes
from lightning_fleet.training.averaging import Averager, Contribution, Reduction
from lightning_fleet.training.replica import Array, Parameter
from lightning_fleet.training.rounds import Rounds


class GradientNote(Struct, frozen=True, array_like=True):
    """Bitmaps over the trainable parameters."""

    touched: bytes  # got a gradient since the last round
    present: bytes  # has a gradient that counts
    spoiled: bool  # changed after it was sent


class GradientPass:
    """Buckets leave as soon as the backward pass has finished them; `apply` writes the mean back."""

    def __init__(
        self, rounds: Rounds, parameters: Sequence[Parameter], averager: Averager, mine: Contribution
    ) -> None:
        self.parameters = parameters
        self.averager = averager
        self.mine = mine
        self._journal = rounds.journal
        self._began_at = rounds.journal.position
        self._touched: set[int] = set()
        self._spoiled = False
        self._reduction: Reduction | None = None
        self._unfinished: list[set[int]] = []

    def overlap(self, group: Group) -> None:
        self._reduction = self._start(group)
        self._unfinished = [set(bucket.tensors) for bucket in self.averager.buckets]

    def finished(self, tensor: int) -> None:
        """The backward pass has produced this gradient."""
        self._spoiled |= tensor in self.mine.tensors
        self._touched.add(tensor)
        reduction = self._reduction
        if reduction is None or reduction.group.channel.closed:
            return
        self._stage([tensor])
        for index, waiting in enumerate(self._unfinished):
            if tensor in waiting:
                waiting.remove(tensor)
                if not waiting:
                    with contextlib.suppress(ViewEnded):  # the round will find out, and retry
                        reduction.offer(index)

    def note(self, group: Group, touched: Iterable[int]) -> GradientNote:
        """Send all that is left, under a new reduction if the view has changed."""
        self._touched.update(touched)
        self._stage(range(len(self.parameters)))
        if self._reduction is None or self._reduction.group is not group:
            self._reduction = self._start(group)
        for index in self._buckets_with(self._touched):
            self._reduction.offer(index)
        present = self.mine.tensors.keys() if self.mine.factor else ()
        return GradientNote(self._bitmap(self._touched), self._bitmap(present), self._spoiled)

    def reduce(self, notes: Sequence[GradientNote]) -> list[Bytes]:
        assert self._reduction is not None
        return self._reduction.finish(self._buckets_with(self._union(note.touched for note in notes)))

    def apply(
        self, view: str, notes: Sequence[GradientNote], results: Sequence[Bytes], weight: float
    ) -> None:
        if self._reduction is not None and self._reduction.group.channel.name == view:
            self._reduction.feed_back()
        touched = self._union(note.touched for note in notes)
        present = self._union(note.present for note in notes) & touched
        pieces = self.averager.unpack(results, self._buckets_with(touched), self.mine.codec, weight)
        means: dict[int, Array] = {}
        for segment, values in pieces:
            if segment.tensor in present:
                parameter = self.parameters[segment.tensor]
                if segment.tensor not in means:
                    own = self.mine.tensors.get(segment.tensor)
                    means[segment.tensor] = np.empty(parameter.size, values.dtype) if own is None else own
                means[segment.tensor][segment.in_tensor] = values
                if segment.stop == parameter.size:
                    parameter.set_gradient(means.pop(segment.tensor))
        for tensor in (touched | self._touched) - present:
            self.parameters[tensor].set_gradient(None)

    def keep_own(self, weight: float) -> None:
        """`apply` for a machine that is alone."""
        scale = self.mine.factor / weight if weight else 0.0
        for parameter in self.parameters if abs(scale - 1) > 1e-12 else ():
            values = parameter.gradient()
            parameter.set_gradient(None if values is None or not scale else values * scale)

    def _start(self, group: Group) -> Reduction:
        tag = str(self._began_at.rounds)
        return Reduction(self.averager, group, tag, self.mine, lambda: self._journal.release(self._began_at))

    def _stage(self, tensors: Iterable[int]) -> None:
        for tensor in tensors:
            if tensor not in self.mine.tensors and (values := self.parameters[tensor].gradient()) is not None:
                self.mine.tensors[tensor] = values

    def _buckets_with(self, tensors: set[int]) -> list[int]:
        return [index for index, bucket in enumerate(self.averager.buckets) if bucket.tensors & tensors]

    def _bitmap(self, tensors: Iterable[int]) -> bytes:
        return sum(1 << tensor for tensor in tensors).to_bytes(-(-len(self.parameters) // 8), "little")

    def _union(self, bitmaps: Iterable[bytes]) -> set[int]:
        bits = 0
        for bitmap in bitmaps:
            bits |= int.from_bytes(bitmap, "little")
        return {tensor for tensor in range(len(self.parameters)) if bits >> tensor & 1}
