"""Which samples each machine takes in one pass over the data. Every machine keeps the same record."""

from __future__ import annotations

import copy
import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, pairwise
from typing import Any

from lightning_fleet.net import PeerId
from lightning_fleet.training.data.shares import Shares, apportion_within

_REPAYMENT = 8  # returned samples enlarge a batch by an eighth, unless the pass is about to end


@dataclass
class SampleTracker:
    """Deals one pass out, and follows each sample until it is committed.

    `bounds` cuts `order` into the loader's batches, of which `span` make one global batch.
    """

    order: Sequence[Any]
    bounds: Sequence[int]
    span: int
    least: int = 1  # the smallest share worth having
    keeps_batches: bool = False  # the batches were composed with care, so cut between them if possible
    step: int = 0
    returned: list[Any] = field(default_factory=list)
    # Dealt and not committed: the sealed steps, oldest first, and then the one under way.
    outstanding: list[dict[PeerId, list[Any]]] = field(default_factory=lambda: [{}])
    limits: Mapping[PeerId, float] = field(default_factory=dict)  # the most that a machine can take
    even_tail: bool = False  # split a short last batch evenly, so that its shapes stay as shares move

    def __post_init__(self) -> None:
        self.committed = self.step, self.returned

    @property
    def steps(self) -> int:
        return -(-(len(self.bounds) - 1) // self.span)

    @property
    def next_size(self) -> int:
        """Of the next global batch."""
        bounds = self.bounds[self.step * self.span : (self.step + 1) * self.span + 1]
        size = bounds[-1] - bounds[0]
        due = max(-(-len(self.returned) // (self.steps - self.step)), -(-size // _REPAYMENT))
        return size + min(due, len(self.returned))

    def deal(self, shares: Shares, units: Mapping[PeerId, int] | None = None) -> dict[PeerId, list[Any]]:
        """The next global batch. Its samples are outstanding until `commit`.

        Where `units` divide it exactly, they go before the shares.
        """
        local_batches = self._next_local_batches(shares, units or {})
        for member, local_batch in local_batches.items():
            self.outstanding[-1].setdefault(member, []).extend(local_batch)
        return local_batches

    def forecast(self, shares: Shares) -> Iterator[dict[PeerId, list[Any]]]:
        """What `deal` will give if nothing changes."""
        future = copy.copy(self)
        return (future._next_local_batches(shares, {}) for _ in range(self.step, self.steps))

    def seal(self) -> None:
        """A step has ended."""
        self.outstanding.append({})

    def commit(self, contributors: Collection[PeerId], pending: int = 0) -> None:
        """The model has the sealed steps, but the last `pending`. What others held will be dealt again."""
        held = self.outstanding
        self.returned = self.returned + [
            key for step in held for member in step if member not in contributors for key in step[member]
        ]
        self.outstanding = [
            {member: keys for member, keys in step.items() if member in contributors}
            for step in held[-pending - 1 :]
        ]
        self.committed = self.step, self.returned

    def forget(self) -> None:
        """For batches that no round commits."""
        self.outstanding = [{}]

    def skip_to(self, step: int) -> None:
        """Go on at `step`. What lies between was never trained on, and will be dealt later."""
        self.step = min(self.step, step)
        while self.step < min(step, self.steps):
            self.deal({"": 1.0})
        self.commit(())

    def _next_local_batches(self, shares: Shares, units: Mapping[PeerId, int]) -> dict[PeerId, list[Any]]:
        bounds = self.bounds[self.step * self.span : (self.step + 1) * self.span + 1]
        batch = list(self.order[bounds[0] : bounds[-1]])
        extra = self.next_size - len(batch)
        owed, self.returned = self.returned[:extra], self.returned[extra:]
        self.step += 1

        if units and len(owed + batch) % sum(units.values()) == 0:
            batch = owed + batch
            counts = [units.get(member, 0) * len(batch) // sum(units.values()) for member in shares]
        elif (
            self.keeps_batches
            and not owed
            and len(shares) >= len(bounds) - 1
            and len(set(shares.values())) == 1
        ):
            counts = [stop - start for start, stop in pairwise(bounds)] + [0] * len(shares)
        else:
            is_tail = self.even_tail and len(batch) < self.bounds[min(self.span, len(self.bounds) - 1)]
            weights = [1.0 if is_tail and weight else weight for weight in shares.values()]
            batch = owed + batch
            limits = [self.limits.get(member, math.inf) for member in shares]
            counts = apportion_within(len(batch), weights, limits, self.least)
            self.returned = self.returned + batch[sum(counts) :]  # what no machine has room for
        cuts = pairwise(accumulate(counts, initial=0))
        return {member: batch[start:stop] for member, (start, stop) in zip(shares, cuts, strict=False)}
