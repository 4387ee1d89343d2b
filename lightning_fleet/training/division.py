"""How the data is divided: the size of the global batch, and each member's share of it."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from lightning_fleet.errors import SettingsError
from lightning_fleet.net import PeerId
from lightning_fleet.settings import Settings
from lightning_fleet.training.rounds import Rounds
from lightning_fleet.training.shares import for_members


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
        self.shares = dict(zip(members, settings.shares or [1.0] * len(members), strict=False))
        self.on_commit: list[Callable[[tuple[PeerId, ...]], None]] = []

    def seat(self, members: Iterable[PeerId]) -> None:
        self.shares = for_members(self.shares, members)

    def commit(self, contributors: tuple[PeerId, ...]) -> None:
        """All that `contributors` were dealt has been trained on. They share the batches to come."""
        for listener in self.on_commit:
            listener(contributors)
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

    def add(self, fraction: float, samples: int) -> float:
        """Note this machine's fraction of a batch. Returns the factor for its loss, which is mostly 1."""
        self._fractions.append(fraction)
        self.samples += samples
        self.factor = self.factor or fraction
        return fraction / self.factor if fraction else 0.0
