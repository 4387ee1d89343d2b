"""How the data is divided: the size of the global batch, and each member's share of it."""

from __future__ import annotations

import math
import weakref
from collections import Counter, deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from msgspec import Struct

from lightning_fleet.config.settings import Settings
from lightning_fleet.elastic import Rounds
from lightning_fleet.errors import SettingsError, UnsupportedError
from lightning_fleet.net import PeerId
from lightning_fleet.net.rpc import decode, encode
from lightning_fleet.training.data.shares import apportion_within, for_members
from lightning_fleet.training.data.tracker import SampleTracker


@dataclass(frozen=True, order=True)
class Piece:
    """One machine's batch in a pass, by its place in the order of the data."""

    position: int
    count: int
    keys: Sequence[Any] = field(default=(), compare=False)  # where the samples have indices


@dataclass(frozen=True)
class Portion:
    """This machine's part of one global batch.

    With a count of zero the machine still runs the step, so that it makes the same collective calls as
    the others, but on a dummy batch that counts for nothing.
    """

    count: int = 1
    total: int = 1
    pieces: Mapping[PeerId, Piece] = field(default_factory=dict)  # of every member that has samples

    @classmethod
    def of(cls, pieces: Mapping[PeerId, Piece], me: PeerId) -> Portion:
        return cls(
            pieces[me].count if me in pieces else 0, sum(piece.count for piece in pieces.values()), pieces
        )

    @property
    def is_dummy(self) -> bool:
        return self.count == 0

    @property
    def counts(self) -> dict[PeerId, int]:
        return {member: piece.count for member, piece in self.pieces.items()}

    def __add__(self, other: Portion) -> Portion:
        counts = Counter(self.counts) + Counter(other.counts)
        pieces = {member: Piece(0, count) for member, count in counts.items()}
        return Portion(self.count + other.count, self.total + other.total, pieces)


class StreamTracker(Protocol):
    """Follows which of a stream's batches have been trained on."""

    def seal(self) -> None: ...

    def commit(self, contributors: tuple[PeerId, ...], pending: int) -> None: ...


class PartitionState(Struct, frozen=True):
    """The shares as the tuner has left them."""

    shares: dict[PeerId, float]
    limits: dict[PeerId, float]
    is_level: bool
    nodes: int
    is_short: bool
    soloist: PeerId | None


Change = tuple[tuple[PeerId, ...], int] | None  # a commit's arguments, or None for a seal
_MOST_CHANGES = 64  # a script's own loop takes them after every few, and nobody else does


class BatchPartition:
    """The size of the global batch, and each member's share of it. It is the same on every machine."""

    def __init__(self, rounds: Rounds, settings: Settings, name: str) -> None:
        entry = rounds.agree(f"the start of {name}", encode(rounds.founding))
        members, (nodes, founders) = entry.members, max(decode(note, tuple[int, int]) for note in entry.notes)
        # Machines that are late or lost count, so the job is the same without them.
        self.nodes = (nodes if rounds.is_own_loop else max(nodes, len(members))) or len(members)
        self.is_short = founders < nodes  # the fleet formed without waiting for all
        if settings.shares and len(settings.shares) < min(self.nodes, len(members)):
            raise SettingsError(
                f"The setting shares has {len(settings.shares)} numbers for {len(members)} machines. "
                f"Give one for each, in this order: {rounds.names(members)}."
            )
        self.rounds = rounds
        self.span = 1 if settings.split_batches else self.nodes  # loader batches in a global batch
        self.shares: dict[PeerId, float] = dict(
            zip(members, settings.shares or [1.0] * len(members), strict=False)
        )
        self.is_fixed = bool(settings.shares)
        self.is_level = False  # the script's steps count on equal shares
        self.soloist: PeerId | None = None  # takes all the samples, while it is a member
        self.limits: dict[PeerId, float] = {}  # the most samples that each can take
        self.batch_size = 0  # of the global batch; zero unless its shares can move
        self.least = 1  # the smallest share worth having
        self.trackers: Callable[[], list[SampleTracker]] = list  # those of the training data
        self.stream_trackers: weakref.WeakSet[StreamTracker] = weakref.WeakSet()
        self._weights: Mapping[str, float] = {}
        self._changes = deque[Change](maxlen=_MOST_CHANGES)

    def state(self) -> PartitionState:
        return PartitionState(
            self.shares, self.limits, self.is_level, self.nodes, self.is_short, self.soloist
        )

    def load_state(self, state: PartitionState) -> None:
        self.shares, self.limits, self.is_level = state.shares, state.limits, state.is_level
        self.nodes, self.is_short, self.soloist = state.nodes, state.is_short, state.soloist

    def take_changes(self) -> list[Change]:
        """The seals and commits since the last call, for a newcomer to `repeat`."""
        changes = list(self._changes)
        self._changes.clear()
        return changes

    def repeat(self, changes: Iterable[Change]) -> None:
        for change in changes:
            self.seal() if change is None else self.commit(*change)
        self._changes.clear()

    def require_all(self, cause: str) -> None:
        """For a job whose global batch cannot be made up by fewer machines."""
        self.rounds.participant.fleet.all_needed_for = cause
        if self.is_short and len(self.rounds.members) < self.nodes:
            raise UnsupportedError(
                f"This job has started before all of its {self.nodes} machines had their files, but {cause}, "
                "so it needs them all from the start. Run it again when they have, or with fewer machines."
            )

    def fix(self, weights: Mapping[str, float]) -> None:
        """Shares by machine name."""
        self._weights, self.is_fixed = weights, True
        self.assign(self.shares)

    def level(self) -> None:
        """Equal shares from now on, unless the user has named others."""
        if not self.is_fixed:
            self.is_level, self.shares = True, dict.fromkeys(self.shares, 1.0)

    def assign(self, members: Iterable[PeerId]) -> None:
        members, name = list(members), self.rounds.given_name
        named = {member: self._weights[name(member)] for member in members if name(member) in self._weights}
        self.shares = for_members(named or self.shares, members)

    @property
    def current_shares(self) -> dict[PeerId, float]:
        """What batches are dealt by. A soloist leaves `shares` as they are, for later."""
        if self.soloist in self.shares:
            return {member: float(member == self.soloist) for member in self.shares}
        return self.shares

    def counts(self) -> dict[PeerId, int]:
        """Each member's samples in an ordinary step, where shares can move."""
        limits = [self.limits.get(member, math.inf) for member in self.shares]
        counts = apportion_within(self.batch_size, list(self.current_shares.values()), limits, self.least)
        return dict(zip(self.shares, counts, strict=True)) if self.batch_size else {}

    def fractions(self) -> dict[PeerId, float]:
        amounts = self.counts() or self.shares
        return {member: amount / math.fsum(amounts.values()) for member, amount in amounts.items()}

    def seal(self) -> None:
        """A step has ended."""
        for tracker in (*self.trackers(), *self.stream_trackers):
            tracker.seal()
        self._changes.append(None)

    def commit(self, contributors: tuple[PeerId, ...], pending: int = 0) -> None:
        """The model has the sealed steps of the `contributors`, but the last `pending`."""
        for tracker in (*self.trackers(), *self.stream_trackers):
            tracker.commit(contributors, pending)
        self._changes.append((contributors, pending))
