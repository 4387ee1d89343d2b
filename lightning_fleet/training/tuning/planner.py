"""Keeping the plan right as a run goes on: when to measure the network again, and when to change."""

from __future__ import annotations

import math
import statistics
from dataclasses import dataclass, replace

from msgspec import Struct, field

from lightning_fleet.config.settings import Settings
from lightning_fleet.training.tuning.plan import (
    AUTOMATIC_CODECS,
    AUTOMATIC_INTERVALS,
    Network,
    Plan,
    Situation,
    choose,
)

_WINDOW = 7  # rounds whose waits are judged together
_SURPRISE = 0.25  # of a step's time
_PROBE_EVERY_SECONDS = 120.0
_DELTA_CODECS = ("4bit", "2bit")
_INTERVALS_IN_A_RUN = 20
_SHORT_INTERVAL, _SHORT_INTERVALS_IN_A_RUN = 5, 3  # it loses less than the coarse gradients that it spares
_ASSUMED_STEPS = 200
_BACKWARD_SHARE = 2 / 3
_USUAL_STEP_SECONDS, _USUAL_NETWORK = 0.25, Network(rate=12.5e6, latency=0.005, is_shared=False)


@dataclass(frozen=True)
class Limits:
    """What the job allows."""

    longest_interval: float = math.inf
    exact_only: bool = False
    must_repeat: bool = False  # so nothing may depend on measured times
    steps: float = math.inf  # in all, if that is known
    steps_in_a_row: float = math.inf  # between two validations, or ends of an epoch

    @classmethod
    def of_run(cls, steps: float | None, steps_in_a_row: float) -> Limits:
        """Every validation and every epoch's end merges too, so a longer interval would never be reached."""
        run = steps or _ASSUMED_STEPS
        longest = max(run / _INTERVALS_IN_A_RUN, min(run / _SHORT_INTERVALS_IN_A_RUN, _SHORT_INTERVAL))
        in_all = steps or math.inf
        return cls(min(longest, steps_in_a_row), steps=in_all, steps_in_a_row=min(steps_in_a_row, in_all))


def options(settings: Settings, limits: Limits) -> list[tuple[str, int]]:
    if limits.exact_only:
        return [("none", 1)]
    is_named = settings.compression != "auto"
    codecs = (settings.compression,) if is_named else AUTOMATIC_CODECS
    if limits.must_repeat:
        return [(codecs[0], settings.sync_every if isinstance(settings.sync_every, int) else 1)]
    if isinstance(settings.sync_every, int):
        return [(codec, settings.sync_every) for codec in codecs]
    longest = 1 if is_named and settings.sync_every is None else limits.longest_interval
    intervals = [steps for steps in AUTOMATIC_INTERVALS if steps <= longest]
    delta_codecs = codecs if is_named else _DELTA_CODECS
    return [
        *((codec, 1) for codec in codecs),
        *((codec, steps) for steps in intervals for codec in delta_codecs),
    ]


def allows_solo(settings: Settings, limits: Limits) -> bool:
    """A setting that the user has named is obeyed."""
    is_automatic = settings.compression == "auto" and settings.sync_every in (None, "auto")
    return settings.solo and is_automatic and not limits.must_repeat


class Planner(Struct):
    """Chooses the plan. It is fed the same numbers on every machine, so that all decide alike."""

    choices: list[tuple[str, int]] = field(default_factory=lambda: [("none", 1)])
    must_repeat: bool = False
    plan: Plan = Plan()
    network: Network | None = None
    is_announced: bool = False
    measured_members: int = 0
    waits: list[float] = []
    head_starts: list[float] = []
    usual_wait: float | None = None
    seconds_since_probe: float = 0.0

    @classmethod
    def of(cls, choices: list[tuple[str, int]], *, must_repeat: bool = False) -> Planner:
        return cls(choices, must_repeat, Plan(*choices[0]))

    def observe(self, wait: float, seconds: float) -> None:
        """A round's wait for the network, and the time since the round before."""
        self.seconds_since_probe += seconds
        self.waits = [*self.waits, wait / seconds if seconds else 0.0][-_WINDOW:]
        if self.usual_wait is None and len(self.waits) == _WINDOW:
            self.usual_wait = statistics.median(self.waits)

    def observe_head_start(self, seconds: float) -> None:
        self.head_starts = [*self.head_starts, seconds][-_WINDOW:]

    def overlap(self, compute: float) -> float:
        """The part of a step in which gradients can travel: they leave over twice their head start."""
        return min(2 * statistics.median(self.head_starts or [0.0]) / compute, _BACKWARD_SHARE)

    def wants_probe(self, members: int) -> bool:
        if self.network is None or members != self.measured_members:
            return True
        # A faster network hides behind traffic that is hidden already, so look now and then.
        is_surprised = (
            self.usual_wait is not None and abs(statistics.median(self.waits) - self.usual_wait) > _SURPRISE
        )
        return len(self.choices) > 1 and (is_surprised or self.seconds_since_probe > _PROBE_EVERY_SECONDS)

    def measured(self, network: Network, members: int) -> None:
        self.network, self.measured_members, self.seconds_since_probe = network, members, 0.0
        self._forget_waits()

    def reconsider(self, situation: Situation, *, is_timed: bool, steps_to_go: float = math.inf) -> None:
        """Until steps have been timed, keep to a plan that reports after each."""
        is_new = self.is_announced and self.usual_wait is None and self.seconds_since_probe > 0
        if is_new and self.plan.sync_every > 1:  # each change stops to merge, so noise must not cause one
            return
        if self.must_repeat:  # the delay of a merge and the size of a bucket change the result too
            situation = replace(situation, compute=_USUAL_STEP_SECONDS, network=_USUAL_NETWORK)
        prompt = [choice for choice in self.choices if choice[1] == self.choices[0][1]]
        plan = choose(
            situation, self.choices if is_timed else prompt, self.plan if self.is_announced else None
        )
        if plan != self.plan and (not self.is_announced or situation.repays(self.plan, plan, steps_to_go)):
            self.plan = plan
            self._forget_waits()

    def _forget_waits(self) -> None:
        self.waits.clear()
        self.usual_wait = None
