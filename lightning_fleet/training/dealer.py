"""Dealing one data set's samples out, pass after pass, in an order known to all. Nothing is padded."""

from __future__ import annotations

import math
from array import array
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from lightning_fleet.net import PeerId
from lightning_fleet.training.division import Division, Piece, Portion
from lightning_fleet.training.ledger import Ledger
from lightning_fleet.training.shares import apportion_within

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
        self.avoids_ghosts = False  # at the price of other batches than one machine's at the end of the pass
        self.companions: Companions | None = None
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

    @property
    def next_size(self) -> int:
        """Of the next global batch, be it the first of another pass."""
        ledger = self.ledger
        return ledger.next_size if ledger and ledger.step < ledger.steps else self.global_batch_size

    def steps(self, batches: int, *, drop_last: bool) -> int:
        return batches // self._division.span if drop_last else -(-batches // self._division.span)

    def cut(self, keys: Sequence[Any], steps: int) -> Order:
        """Batches of one size, for so many steps."""
        length = min(len(keys), steps * self._division.span * self._batch_size)
        bounds = array("q", range(0, length, self._batch_size))
        bounds.append(length)
        return keys, bounds

    def begin_pass(self, order: Order) -> Ledger:
        self._division.seat(self._division.rounds.present)
        # Samples lost at the very end of a pass are owed to the next.
        owed = (
            list(dict.fromkeys(self.ledger.returned))
            if self.ledger and self.training and not self.is_even
            else []
        )
        self.ledger = self.ledger_for(order, owed)
        return self.ledger

    def ledger_for(self, order: Order, returned: list[Any]) -> Ledger:
        return Ledger(*order, self._division.span, self.least, not self._batch_size, returned=returned)

    def hands(self, ledger: Ledger) -> Iterator[Hand]:
        division, position = self._division, 0
        shares = division.shares
        while ledger.step < ledger.steps:
            ledger.least = self.least
            if self.training:
                shares, ledger.even_tail = division.shares, not division.is_fixed
                ledger.limits = dict(division.limits) if self.global_batch_size == division.batch_size else {}
            if self.is_even:
                ledger.outstanding = {}  # no round of ours commits such batches
                shares = dict.fromkeys(division.rounds.present, 1.0)
            if self.avoids_ghosts and ledger.step == ledger.steps - 2:
                self._leave_a_sample_for_each(ledger, len(shares))
            hands, pieces = ledger.deal(shares, self.companions.units(self) if self.companions else None), {}
            for member, keys in hands.items():
                if keys:
                    pieces[member], position = Piece(position, len(keys), keys), position + len(keys)
            yield Hand(
                self._own(hands),
                Portion.of(pieces, division.rounds.me),
                map(self._own, ledger.forecast(shares)),
            )

    def _leave_a_sample_for_each(self, ledger: Ledger, members: int) -> None:
        bounds, last = ledger.bounds, (ledger.steps - 1) * ledger.span
        if isinstance(bounds, array) and self._batch_size > 1:
            bounds[last] = max(bounds[last - 1], min(bounds[last], bounds[-1] - members))

    def _own(self, hands: dict[PeerId, list[Any]]) -> list[Any]:
        return hands.get(self._division.rounds.me) or ghost_keys(max(hands.values(), key=len))


def ghost_keys(keys: Sequence[Any]) -> list[Any]:
    return list(keys[:_LEAST_IN_TRAINING])


class Companions:
    """Loaders that feed the same steps.

    A machine's gradient has one weight, so it must hold the same fraction of each loader's batch. The
    batches are therefore cut into as many units as divide them all, which may leave some machines none.
    """

    def __init__(self, division: Division, dealers: Sequence[Dealer]) -> None:
        self.dealers = list(dealers)
        self._division = division
        self._units: dict[PeerId, int] = {}
        self._served = set(dealers)

    def units(self, dealer: Dealer) -> dict[PeerId, int]:
        if dealer in self._served:  # so another step has begun
            self._units, self._served = self._apportion(), set()
        self._served.add(dealer)
        return self._units

    def _apportion(self) -> dict[PeerId, int]:
        sizes = [dealer.next_size for dealer in self.dealers]
        if not all(sizes):  # a custom sampler's first batch is not known
            return {}
        division, units = self._division, math.gcd(*sizes)
        least = max(
            -(-dealer.least * units // size) for dealer, size in zip(self.dealers, sizes, strict=True)
        )
        room = [
            division.limits.get(member, math.inf) * units / (division.batch_size or sum(sizes))
            for member in division.shares
        ]
        counts = apportion_within(units, list(division.shares.values()), room, least)
        return dict(zip(division.shares, counts, strict=True)) if sum(counts) == units else {}


def size_up(division: Division, dealers: Sequence[Dealer | None]) -> None:
    """Make these the training data. Shares can move if all of it is dealt by index, in equal batches."""
    sizes = {(dealer.global_batch_size, dealer.least) if dealer else (0, 1) for dealer in dealers}
    division.batch_size, division.least = next(iter(sizes)) if len(sizes) == 1 else (0, 1)


def accompany(division: Division, dealers: Sequence[Dealer | None]) -> None:
    """These feed the coming steps together."""
    together = [dealer for dealer in dealers if dealer]
    companions = Companions(division, together) if len(together) > 1 else None
    for dealer in together:
        dealer.companions = companions
