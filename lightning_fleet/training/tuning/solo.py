"""Whether pooling pays, or one machine should take the whole global batch. Pure arithmetic.

The two are compared by their cost: the seconds in which they learn as much as one exact step does.
"""

from __future__ import annotations

import enum
import math
import statistics
from dataclasses import replace

from msgspec import Struct

from lightning_fleet.net import PeerId
from lightning_fleet.training.tuning.plan import Plan, Situation, choose
from lightning_fleet.training.tuning.planner import Planner

_LEAST_ROUNDS, _WINDOW = 3, 9
_LOSES, _PAYS_AGAIN = (
    1.05,
    1.25,
)  # ratios of costs. The gap between them keeps machines from going to and fro.
_LEAST_SAVING_SECONDS = 2.0
# A small model's step takes hardly longer on a larger batch. Only a trial shows that, if it is cheap enough.
_SUSPECT, _TRIAL_STEP_SECONDS = 1.25, 0.2
_FIRST_RETRY = 100  # prices of a change, after which pooling is tried again in any case. Then twice as many.
_COPIES_TO_RETURN = 3  # of the weights, with Adam's state


class Mode(enum.Enum):
    """Who computes."""

    POOLED = "all, each its share"
    TRIAL = "the soloist, for a few steps, to time it"
    SOLO = "the soloist"
    RECALL = "the soloist, until the others are back"


class Solo(Struct):
    """The measurements behind that choice. They are the same on every machine."""

    is_allowed: bool = False
    may_suspend: bool = True
    mode: Mode = Mode.POOLED
    recent: list[float] = []  # seconds for a step, in the last rounds of this mode, plan and shares
    guess: float = math.inf  # the soloist's seconds for the global batch, if they grow with the samples
    corrections: dict[PeerId, float] = {}  # of that guess, for machines that have been timed
    expected: float = math.inf  # the guess, corrected
    pooled: float = math.inf  # the fleet's cost, when it was last measured
    situation: Situation | None = None  # at that time
    unexplained: float = 0.0  # by how much that cost was above what the situation suggests
    solos: int = 0
    began: tuple[int, float] | None = None  # this solo's first step that was timed, and its seconds

    @property
    def step_seconds(self) -> float | None:
        return statistics.median(self.recent) if len(self.recent) >= _LEAST_ROUNDS else None

    def observe(self, step_seconds: float) -> None:
        self.recent = [*self.recent, step_seconds][-_WINDOW:]

    def enter(self, mode: Mode) -> None:
        self.mode, self.recent, self.began = mode, [], None
        self.solos += mode is Mode.SOLO

    def judge_pooling(
        self, situation: Situation, plan: Plan, soloist: PeerId, guess: float, steps: float
    ) -> Mode:
        """With so many `steps` to go."""
        self.pooled, self.situation = situation.cost(plan, self.step_seconds), situation
        self.unexplained = max(0.0, self.pooled - situation.cost(plan))
        self.guess, self.expected = guess, guess * self.corrections.get(soloist, 1.0)
        if self._would_gain(self.expected, steps):
            return Mode.SOLO
        is_cheap = soloist not in self.corrections and guess <= _TRIAL_STEP_SECONDS
        return (
            Mode.TRIAL if is_cheap and self._would_gain(_SUSPECT * situation.compute, steps) else Mode.POOLED
        )

    def judge_trial(self, soloist: PeerId, steps: float) -> Mode:
        if self.step_seconds is None:
            return Mode.TRIAL
        self.expected, self.corrections[soloist] = self.step_seconds, self.step_seconds / self.guess
        return Mode.SOLO if self._would_gain(self.expected, steps) else Mode.POOLED

    def judge_solo(self, soloist: PeerId, planner: Planner, values: int, step: int, steps: float) -> Mode:
        """The network may have become faster, or the steps longer."""
        if len(self.recent) < _WINDOW or self.situation is None or planner.network is None:
            return Mode.SOLO
        seconds = statistics.median(self.recent)
        self.recent, self.began = [], self.began or (step, seconds)
        self.corrections = {soloist: self.began[1] / self.guess} if self.began[1] > self.guess else {}
        compute = self.situation.compute + max(0.0, seconds - self.began[1]) / self.situation.strength
        situation = replace(self.situation, network=planner.network, values=values, compute=compute)
        pooled, price = (
            situation.cost(choose(situation, planner.choices)) + self.unexplained,
            _price(situation),
        )
        pays = seconds > _PAYS_AGAIN * pooled and (seconds - pooled) * steps > price
        is_due = min(step - self.began[0], steps) * seconds > _FIRST_RETRY * 2 ** (self.solos - 1) * price
        return Mode.RECALL if pays or is_due else Mode.SOLO

    def _would_gain(self, alone: float, steps: float) -> bool:
        assert self.situation is not None
        if not self.may_suspend:  # idle members need the weights for each validation
            alone += self.situation.settling_seconds(self.situation.solo_plan(alone))
        return self.pooled > _LOSES * alone and (self.pooled - alone) * steps > _price(self.situation)


def _price(situation: Situation) -> float:
    """Seconds that a change must save, since those who have waited need the state afterwards."""
    return _LEAST_SAVING_SECONDS + _COPIES_TO_RETURN / 2 * situation.transfer_seconds("none")
