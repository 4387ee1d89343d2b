"""Which samples each machine takes in one pass over the data. Every machine keeps the same ledger."""

from __future__ import annotations

import copy
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, pairwise
from typing import Any

from lightning_fleet.net import PeerId
from lightning_fleet.training.shares import Shares, apportion

_REPAYMENT = 8  # returned samples enlarge a batch by an eighth, unless the pass is about to end


@dataclass
class Ledger:
    """`bounds` cuts `order` into the loader's batches, of which `span` make one global batch."""

    order: Sequence[Any]
    bounds: Sequence[int]
    span: int
    least: int = 1  # the smallest share worth having
    keeps_batches: bool = False  # the batches were composed with care, so cut between them if possible
    step: int = 0
    returned: list[Any] = field(default_factory=list)
    outstanding: dict[PeerId, list[Any]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.committed = self.step, self.returned

    @property
    def steps(self) -> int:
        return -(-(len(self.bounds) - 1) // self.span)

    def deal(self, shares: Shares) -> dict[PeerId, list[Any]]:
        """The next global batch. Its samples are outstanding until `commit`."""
        hands = self._next_hands(shares)
        for member, hand in hands.items():
            self.outstanding.setdefault(member, []).extend(hand)
        return hands

    def forecast(self, shares: Shares) -> Iterator[dict[PeerId, list[Any]]]:
        """What `deal` will give if nothing changes."""
        future = copy.copy(self)
        return (future._next_hands(shares) for _ in range(self.step, self.steps))

    def commit(self, contributors: Collection[PeerId]) -> None:
        """Samples held by anyone else were never trained on, and will be dealt again."""
        lost = [
            key for member, hand in self.outstanding.items() if member not in contributors for key in hand
        ]
        self.returned, self.outstanding = self.returned + lost, {}
        self.committed = self.step, self.returned

    def skip_to(self, step: int) -> None:
        """Go on at `step`. What lies between was never trained on, and will be dealt later."""
        self.step = min(self.step, step)
        while self.step < min(step, self.steps):
            self.deal({"": 1.0})
        self.commit(())

    def _next_hands(self, shares: Shares) -> dict[PeerId, list[Any]]:
        bounds = self.bounds[self.step * self.span : (self.step + 1) * self.span + 1]
        batch = list(self.order[bounds[0] : bounds[-1]])
        extra = max(-(-len(self.returned) // (self.steps - self.step)), -(-len(batch) // _REPAYMENT))
        owed, self.returned = self.returned[:extra], self.returned[extra:]
        self.step += 1

        if (
            self.keeps_batches
            and not owed
            and len(shares) >= len(bounds) - 1
            and len(set(shares.values())) == 1
        ):
            counts = [stop - start for start, stop in pairwise(bounds)] + [0] * len(shares)
        else:
            batch += owed
            counts = apportion(len(batch), list(shares.values()), self.least)
        cuts = pairwise(accumulate(counts, initial=0))
        return {member: batch[start:stop] for member, (start, stop) in zip(shares, cuts, strict=False)}
