"""One fragment's way round the fleet. Coding, summing and the outer step have a thread of their own.

That thread changes nothing that the job holds. What it has prepared takes effect when its round commits.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import NamedTuple

import numpy as np

from lightning_fleet.collectives.group import Group
from lightning_fleet.elastic import Rounds
from lightning_fleet.membership import Entry
from lightning_fleet.net import Bytes
from lightning_fleet.net.rpc import decode, encode
from lightning_fleet.training.replica import Array, Parameter
from lightning_fleet.training.sync.averaging import Averager, Contribution, Reduction, in_background
from lightning_fleet.training.sync.buckets import one_block

# What to take off a piece of the global weights, given the parameter's name, the piece and its mean delta.
OuterStep = Callable[[str, slice, Array], Array]


class Merged(NamedTuple):
    """A fragment's new global weights, and its outer optimizer's new state. Both are by parameter name."""

    anchors: dict[str, Array]
    momenta: dict[str, Array]


class _Attempt(NamedTuple):
    """The work in one view."""

    reduction: Reduction
    outcome: Future[tuple[list[Bytes], Merged]]


class Merge:
    """A sum of deltas that outlasts views. All members create it between the same two rounds."""

    def __init__(
        self,
        rounds: Rounds,
        parameters: Sequence[Parameter],
        averager: Averager,
        mine: Contribution,
        outer_step: Callable[[dict[str, Array]], OuterStep],
    ) -> None:
        self.parameters = parameters
        self.mine = mine
        self._averager = averager
        self._buckets = range(len(averager.buckets))
        self._outer_step = outer_step
        self._tag, self._on_everyone_here = rounds.reserve()
        self._attempt: _Attempt | None = None

    def begin(self, group: Group) -> None:
        if self._attempt is None or self._attempt.reduction.group is not group:
            reduction = Reduction(self._averager, group, self._tag, self.mine, self._on_everyone_here)
            self._attempt = _Attempt(reduction, in_background(lambda: self._run(reduction)))

    def sums(self) -> list[Bytes]:
        """For the round's entry."""
        assert self._attempt is not None
        return self._attempt.outcome.result()[0]

    def result(self, entry: Entry, weight: float) -> Merged:
        """Once `entry` is committed, with the total `weight` in its notes."""
        attempt = self._attempt
        if attempt is not None and attempt.reduction.group.channel.name == entry.heading.view:
            attempt.reduction.feed_back()
            if attempt.outcome.done() and attempt.outcome.exception() is None:
                return attempt.outcome.result()[1]
        return self._step(entry.results, weight)  # it was handed over, or is being replayed

    def _run(self, reduction: Reduction) -> tuple[list[Bytes], Merged]:
        group, tag = reduction.group, f"weight/{self._tag}"
        for rank in group.others:
            group.send(rank, tag, encode(self.mine.factor))
        sums = reduction.finish(self._buckets)
        weights = [decode(group.receive(rank, tag), float) for rank in group.others]
        return sums, self._step(sums, math.fsum([self.mine.factor, *weights]))

    def _step(self, sums: Sequence[Bytes], weight: float) -> Merged:
        names = [each.name for each in self.parameters]
        merged = Merged(dict(zip(names, room_for(self.parameters), strict=True)), {})
        outer_step, scale = self._outer_step(merged.momenta), 1 / weight if weight else 0.0
        for segment, mean in self._averager.unpack(sums, self._buckets, self.mine.codec, scale):
            name, where = names[segment.tensor], segment.in_tensor
            anchor = self.mine.origins[segment.tensor][where]
            np.subtract(anchor, outer_step(name, where, mean), out=merged.anchors[name][where])
        return merged


def room_for(parameters: Sequence[Parameter]) -> list[Array]:
    dtype = np.float64 if any(item.is_double for item in parameters) else np.float32
    return one_block([item.size for item in parameters], dtype)
