"""The batches of a common stream that a lost machine took with it.

Every machine reads them all, so each keeps them until they have been trained on.
"""

from __future__ import annotations

import itertools
import math
from collections import deque
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any

from lightning_fleet.net import PeerId
from lightning_fleet.pytorch.data.batch import count_bytes

_MOST_BYTES = 1 << 30  # which only the many steps between two merges reach
_STEPS_AHEAD = 2  # that may be dealt before it is known that they are for training


@dataclass
class _Step:
    """One step's batches."""

    dealt: dict[PeerId, Mapping[int, Any]]  # by member and position
    size: int  # in bytes
    seal: float = math.inf  # the number of the one that has ended it


class OwedBatches:
    """A stream's batches that were dealt and not committed, kept for dealing again."""

    def __init__(self, steps_ahead: Callable[[], int]) -> None:
        self.batches: dict[int, Any] = {}  # by position
        self.is_training = False
        self._steps_ahead = steps_ahead  # dealt, and not yet begun
        self._steps = deque[_Step]()
        self._seals = 0

    def note(self, dealt: dict[PeerId, Mapping[int, Any]]) -> None:
        self._steps.append(_Step(dealt, count_bytes(list(dealt.values()))))
        while len(self._steps) > _STEPS_AHEAD and (
            not self.is_training or sum(step.size for step in self._steps) > _MOST_BYTES
        ):
            self._steps.popleft()

    def seal(self) -> None:
        self._seals += 1
        begun = max(0, len(self._steps) - self._steps_ahead()) if self.is_training else 0
        for step in itertools.islice(self._steps, begun):
            step.seal = min(step.seal, self._seals)

    def commit(self, contributors: Collection[PeerId], pending: int) -> None:
        for step in (step for step in self._steps if step.seal <= self._seals):
            for member in step.dealt.keys() - set(contributors):
                self.batches.update(step.dealt.pop(member))
        while self._steps and self._steps[0].seal <= self._seals - pending:
            self._steps.popleft()
