"""Data that cannot be dealt by index: iterable data sets, and loaders that the user has sharded.

Machines compare their first batches, unless the framework says which it is. If all read the same
stream, they take its batches in turn. If not, each reads its own to the end, and one that has run out
keeps step on ghost batches.
"""

from __future__ import annotations

import hashlib
import itertools
from collections import deque
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from msgspec import Struct
from torch import Tensor

from lightning_fleet.pytorch import objects
from lightning_fleet.pytorch.feed import Feed
from lightning_fleet.pytorch.staging import to_host
from lightning_fleet.terminal import log
from lightning_fleet.training.division import Division, Portion
from lightning_fleet.training.job import Job
from lightning_fleet.training.transfer import decode, encode


class _Ahead(Struct, frozen=True, array_like=True):
    """The next batches of one machine's stream."""

    counts: list[int]
    digest: bytes | None  # of the first step's batches, then empty; None if the streams differ
    has_spare: bool


class Stream(Feed):
    def __init__(self, loader: Any, division: Division, *, is_common: bool | None) -> None:
        """Where `is_common` is None, each pass finds out."""
        super().__init__(loader, loader, division)
        self._given = is_common
        self._is_common = is_common is not False
        self._spare: list[Any] = []  # a batch to use as a ghost
        self._strides: list[int] = []  # how many batches each step of this pass has taken
        self._resume: dict[str, Any] = {}
        self._has_ended = False

    def batches(self) -> Iterator[Any]:
        resume, self._resume = self._resume, {}
        self._strides, self._has_ended = list(resume.get("strides", [])), False
        self._is_common = resume.get("is_common", self._given is not False)
        batches = itertools.islice(self.loader, sum(self._strides), None)
        for _ in range(resume.get("agreed_ahead", 0)):
            self.portions.append(Portion(0, 1))
            yield self._spare[0]
        window: deque[Any] = deque()
        while portion := self._step(batches, window):
            self.portions.append(portion[0])
            yield portion[1]
        self._has_ended = True

    @property
    def _width(self) -> int:
        """The most batches that one step takes from a common stream."""
        return len(self.division.rounds.members)

    @property
    def can_hand_over(self) -> bool:
        return not self._has_ended

    def state(self, *, live: bool) -> dict[str, Any]:
        state = {"strides": list(self._strides), "is_common": self._is_common}
        return state | ({"agreed_ahead": len(self.portions), "spare": self._spare} if live else {})

    def load_state(self, state: dict[str, Any], steps_done: int) -> None:
        self.portions.clear()
        if "spare" in state:
            self._resume, self._spare = state, state["spare"]
        else:
            self._resume = {**state, "strides": state.get("strides", [])[:steps_done]} if steps_done else {}

    def _step(self, batches: Iterator[Any], window: deque[Any]) -> tuple[Portion, Any] | None:
        rounds = self.division.rounds
        width = self._width if self._is_common else 1
        window.extend(itertools.islice(batches, max(0, width - len(window))))
        ahead = list(itertools.islice(window, width))
        self._spare = ahead[:1] or self._spare
        # Later batches of one stream may differ, where augmentation draws from generators that have drifted.
        digest = _digest(ahead) if self._given is None and not self._strides else b""
        mine = _Ahead(list(map(_count, ahead)), digest if self._is_common else None, bool(self._spare))
        entry = rounds.agree("the next batch", encode(mine))
        everyone = [decode(note, _Ahead) for note in entry.notes]
        if not any(theirs.counts for theirs in everyone):
            return None
        if not all(theirs.has_spare for theirs in everyone):
            source = next(rank for rank, theirs in enumerate(everyone) if theirs.has_spare)
            lent = objects.broadcast(rounds, "a spare batch", lambda: self._spare, source)
            self._spare = self._spare or lent

        self._is_common = everyone[0].digest is not None and len({theirs.digest for theirs in everyone}) == 1
        if self._is_common:
            counts = min((theirs.counts for theirs in everyone), key=len)[: len(everyone)]
            if not counts:
                return None
            stride, index = (
                len(counts),
                entry.members.index(rounds.me) if rounds.me in entry.members else width,
            )
        else:
            counts = [sum(theirs.counts[:1]) for theirs in everyone]
            stride, index = 1, 0 if rounds.me in entry.members else width
        self._strides.append(stride)
        taken = [window.popleft() for _ in range(min(stride, len(window)))]
        if index < len(taken):
            return Portion(_count(taken[index]), sum(counts)), taken[index]
        return Portion(0, sum(counts)), self._spare[0]


class SizedStream(Stream):
    """A stream whose number of steps is fixed beforehand, because schedules depend on it."""

    def __init__(self, loader: Any, division: Division, *, is_common: bool | None) -> None:
        first = _digest(list(itertools.islice(loader, 1))) if is_common is None else None
        everyone = objects.gather(division.rounds, "the length of the data", (len(loader), first))
        is_common = is_common is not False and len(set(everyone)) == 1
        super().__init__(loader, division, is_common=is_common)
        self._longest = max(length for length, _ in everyone)
        self._length = -(-len(loader) // division.span) if is_common else self._longest
        self._has_warned = False

    def describe(self, name: str) -> Job:
        """A machine that joins has measured alone, and must have come to the same steps."""
        return {f"the length of {name}": f"{self._longest} batches {'in all' if self._given else 'each'}"}

    def _step(self, batches: Iterator[Any], window: deque[Any]) -> tuple[Portion, Any] | None:
        if self._is_common and self.division.rounds.size < self.division.span and not self._has_warned:
            self._has_warned = True
            log.warning(
                "This data comes in ready-made batches, one for each machine and step. With fewer machines, "
                "the last batches of each pass are left out. A data set with indices has no such limit."
            )
        return super()._step(batches, window)

    def __len__(self) -> int:
        return self._length

    @property
    def _width(self) -> int:
        return self.division.span


def _leaves(batch: Any) -> Iterator[Any]:
    if isinstance(batch, Mapping):
        batch = list(batch.values())
    elif hasattr(batch, "__dataclass_fields__"):
        batch = [getattr(batch, name) for name in batch.__dataclass_fields__]
    if isinstance(batch, list | tuple):
        for item in batch:
            yield from _leaves(item)
    else:
        yield batch


def _count(batch: Any) -> int:
    """How many samples a batch holds, going by its first array."""
    arrays = (leaf for leaf in _leaves(batch) if isinstance(leaf, Tensor | np.ndarray) and leaf.ndim)
    return max(1, len(next(arrays, ())))


def _digest(batches: list[Any]) -> bytes:
    digest = hashlib.sha256()
    for leaf in _leaves(batches):
        if isinstance(leaf, Tensor):
            leaf = to_host(leaf.to_dense())
        digest.update(leaf.tobytes() if isinstance(leaf, np.ndarray) else repr(leaf).encode())
    return digest.digest()[:16]
