"""How the data is divided: the size of the global batch, and each member's share of it."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

from lightning_fleet.errors import SettingsError
from lightning_fleet.net import PeerId
from lightning_fleet.settings import Settings
from lightning_fleet.training.ledger import Ledger
from lightning_fleet.training.rounds import Rounds
from lightning_fleet.training.shares import apportion_within, for_members


@dataclass(frozen=True)
class Portion:
    """This machine's part of one global batch.

    With a count of zero the machine still runs the step, so that it makes the same collective calls as
    the others, but on a ghost batch that counts for nothing.
    """

    count: int = 1
    total: int = 1

    @property
    def is_ghost(self) -> bool:
        return self.count == 0

    def __add__(self, other: Portion) -> Portion:
        return Portion(self.count + other.count, self.total + other.total)


class Division:
    def __init__(self, rounds: Rounds, settings: Settings, members: tuple[PeerId, ...]) -> None:
        if settings.shares and len(settings.shares) < len(members):
            raise SettingsError(
                f"The setting shares has {len(settings.shares)} numbers for {len(members)} machines. "
                f"Give one for each, in this order: {rounds.fleet.names(members)}."
            )
        self.rounds = rounds
        self.span = 1 if settings.split_batches else len(members)  # loader batches in a global batch
        self.shares: dict[PeerId, float] = dict(
            zip(members, settings.shares or [1.0] * len(members), strict=False)
        )
        self.is_fixed = bool(settings.shares)
        self.limits: dict[PeerId, float] = {}  # the most samples that each can take
        self.batch_size = 0  # of the global batch; zero unless its shares can move
        self.least = 1  # the smallest share worth having
        self.ledgers: Callable[[], list[Ledger]] = list  # those of the training data
        self._weights: Mapping[str, float] = {}

    def fix(self, weights: Mapping[str, float]) -> None:
        """Shares by machine name."""
        self._weights, self.is_fixed = weights, True
        self.seat(self.shares)

    def seat(self, members: Iterable[PeerId]) -> None:
        members, name = list(members), self.rounds.fleet.mesh.given_name
        named = {member: self._weights[name(member)] for member in members if name(member) in self._weights}
        self.shares = for_members(named or self.shares, members)

    def counts(self) -> dict[PeerId, int]:
        """Each member's samples in an ordinary step, where shares can move."""
        limits = [self.limits.get(member, math.inf) for member in self.shares]
        counts = apportion_within(self.batch_size, list(self.shares.values()), limits, self.least)
        return dict(zip(self.shares, counts, strict=True)) if self.batch_size else {}

    def fractions(self) -> dict[PeerId, float]:
        amounts = self.counts() or self.shares
        return {member: amount / sum(amounts.values()) for member, amount in amounts.items()}

    def seal(self) -> None:
        for ledger in self.ledgers():
            ledger.seal()

    def commit(self, contributors: tuple[PeerId, ...]) -> None:
        """What `contributors` held at `seal` has been trained on. They share the batches to come."""
        for ledger in self.ledgers():
            ledger.commit(contributors)
        self.seat(contributors)


class Accumulation:
    """Weighs the batches behind one optimizer step, so that the fleet's sum is one machine's gradient.

    The sum is `factor` times each machine's gradient, divided by the machines' total `weight`.
    """

    def __init__(self) -> None:
        self.factor = 0.0
        self.samples = 0
        self._fractions: list[float] = []

    @property
    def weight(self) -> float:
        return sum(self._fractions) / max(1, len(self._fractions))

    @property
    def own_scale(self) -> float:
        """What turns this machine's gradient into the mean over its own samples."""
        return self.factor / self.weight if self.weight else 0.0

    def add(self, fraction: float, samples: int) -> float:
        """Note this machine's fraction of a batch. Returns the factor for its loss, which is mostly 1."""
        self._fractions.append(fraction)
        self.samples += samples
        self.factor = self.factor or fraction
        return fraction / self.factor if fraction else 0.0
