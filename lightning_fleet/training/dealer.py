"""Dealing one data set's samples out, pass after pass. The leader draws the order. Nothing is padded."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from lightning_fleet.net import Buffer, Bytes, PeerId
from lightning_fleet.terminal import log
from lightning_fleet.training.division import Division, Portion
from lightning_fleet.training.ledger import Ledger

_LEAST_IN_TRAINING = 2  # BatchNorm cannot train on one sample
Order = tuple[Sequence[Any], Sequence[int]]  # keys, and the bounds that cut them into the loader's batches


@dataclass(frozen=True)
class Hand:
    keys: list[Any]  # of a ghost batch, if the portion is empty
    portion: Portion
    forecast: Iterator[list[Any]]  # the next hands' keys, if nothing changes


class Dealer:
    """`batch_size` is zero where a custom sampler composes the batches, which are then better left whole."""

    def __init__(self, division: Division, samples: int, batch_size: int, *, training: bool) -> None:
        self.ledger: Ledger | None = None
        self.training = training
        self.is_even = False  # ignore the shares
        self._division = division
        self._samples = samples
        self._batch_size = batch_size

    @property
    def global_batch_size(self) -> int:
        return min(self._batch_size * self._division.span, self._samples)

    @property
    def least(self) -> int:
        is_roomy = not self._batch_size or self.global_batch_size >= _LEAST_IN_TRAINING * self._division.span
        return _LEAST_IN_TRAINING if self.training and is_roomy else 1

    def steps(self, batches: int, *, drop_last: bool) -> int:
        return batches // self._division.span if drop_last else -(-batches // self._division.span)

    def cut(self, keys: Sequence[Any], steps: int) -> Order:
        """Batches of one size, for so many steps."""
        size, span = self._batch_size, self._division.span
        keys = keys[: steps * span * size]
        bounds = [*range(0, len(keys), size), len(keys)]
        last = (steps - 1) * span
        if not self.training and size > 1 and last > 0:
            # Borrow from the step before the last, so that no machine needs a ghost batch.
            bounds[last] = max(bounds[last - 1], min(bounds[last], len(keys) - len(self._division.shares)))
        return keys, bounds

    def begin_pass(self, draw: Callable[[], Buffer], read: Callable[[Bytes], Order]) -> Ledger:
        entry = self._division.rounds.broadcast("the order of the data", draw)
        self._division.seat(entry.members)
        # Samples lost at the very end of a pass are owed to the next.
        owed = list(dict.fromkeys(self.ledger.returned)) if self.ledger and not self.is_even else []
        self.ledger = self.ledger_for(read(entry.results[0]), owed)
        return self.ledger

    def ledger_for(self, order: Order, returned: list[Any]) -> Ledger:
        return Ledger(*order, self._division.span, self.least, not self._batch_size, returned=returned)

    def hands(self, ledger: Ledger) -> Iterator[Hand]:
        division = self._division
        shares = division.shares
        while ledger.step < ledger.steps:
            if self.training:
                shares, ledger.even_tail = division.shares, not division.is_fixed
                ledger.limits = dict(division.limits) if self.global_batch_size == division.batch_size else {}
            if self.is_even:
                shares = self._evenly(ledger)
            hands = ledger.deal(shares)
            portion = Portion(len(hands.get(division.rounds.me, ())), sum(map(len, hands.values())))
            yield Hand(self._own(hands), portion, map(self._own, ledger.forecast(shares)))

    def _evenly(self, ledger: Ledger) -> dict[PeerId, float]:
        """No round of ours commits such batches, so they count as done unless their machine has gone."""
        rounds = self._division.rounds
        if lost := ledger.outstanding.keys() - set(rounds.members):
            log.warning(
                f"The samples that {rounds.fleet.names(lost)} had in hand are dealt again if the pass has "
                "steps left. What you gather from this pass is out of order, and may lack them."
            )
        ledger.commit(rounds.members)
        return dict.fromkeys(rounds.members, 1.0)

    def _own(self, hands: dict[PeerId, list[Any]]) -> list[Any]:
        return hands.get(self._division.rounds.me) or max(hands.values(), key=len)[:_LEAST_IN_TRAINING]


def size_up(division: Division, dealers: Sequence[Dealer | None]) -> None:
    """Make these the training data. Shares can move if all of it is dealt by index, in equal batches."""
    sizes = {(dealer.global_batch_size, dealer.least) if dealer else (0, 1) for dealer in dealers}
    division.batch_size, division.least = next(iter(sizes)) if len(sizes) == 1 else (0, 1)
