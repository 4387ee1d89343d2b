"""What to send and how often: the choice with the most learning for each second. Pure arithmetic.

Every machine makes the same choice from the same numbers, so only exactly rounded operations are used.
That goes for all that machines agree on, hence `math.fsum`: Python 3.12 changed `sum` of floats.
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace

import msgspec
from msgspec import Struct

from lightning_fleet.training.sync.buckets import LARGEST_BUCKET, bucket_size

# Bits on the wire for a value, and seconds of one core to encode and decode it on its way.
_COSTS = {
    "none": (32.0, 2.5e-9),
    "fp16": (16.0, 2.5e-9),
    "bf16": (16.0, 2.5e-9),
    "int8": (8.125, 2.5e-9),
    "4bit": (4.07, 3e-9),
    "2bit": (2.07, 2.5e-9),
    "1bit": (1.07, 2.5e-9),
    "topk": (1.6, 8e-9),
}
# What each further machine adds to a step's learning, where the first adds 1, and the part of that which a
# codec or an interval keeps. From the tables in docs/performance.md; above 20 steps, guesses.
_EXACT_YIELD = 0.6
_CODEC_YIELD = dict.fromkeys(_COSTS, 1.0) | {"4bit": 0.99, "2bit": 0.86, "1bit": 0.38, "topk": 0.73}
_INTERVAL_YIELD = {10: 0.85, 5: 0.85, 3: 0.75, 2: 0.75, 20: 0.7, 50: 0.35, 100: 0.15}  # the best first
AUTOMATIC_CODECS = ("none", "fp16", "int8", "4bit", "2bit", "1bit")
AUTOMATIC_INTERVALS = tuple(_INTERVAL_YIELD)
_BYTE_COST = 3e-9  # seconds of one core to encrypt, send, receive and decrypt a byte
_MERGE_COST = 4e-9  # seconds that a value of a DiLoCo round takes from the thread that computes
_ROUND_COST = 1.5e-3  # seconds for a round's messages and bookkeeping, beside the network's latency
_ROUND_SHARE = 1 / 15  # of the time, the most that the rounds of further fragments may take
_MOST_FRAGMENTS = 16
_SOLO_SECONDS = 1.0  # the shortest interval at which idle members take the soloist's weights
_LAST_BUCKET = 1 / 12  # the part of the traffic that starts only when the backward pass is over
_CLOSE = 0.97  # a more exact plan is preferred while it keeps this much of the best one's gain
_WORTH_A_CHANGE = 1.06
_SLACK = 1.2
_IN_TIME = 0.05  # of a step: traffic that adds no more than this is not what costs the time
_TIMER_NOISE_SECONDS = 0.002


def bits_for(compression: str) -> float:
    """On the wire, for each value."""
    return _COSTS[compression][0]


class Plan(Struct, frozen=True):
    """What is sent, and how often."""

    compression: str = "none"
    sync_every: int = 1
    fragments: int = 1  # of the model, which DiLoCo merges in turn
    delay: int = 0  # steps that the deltas of all fragments may take to arrive
    bucket_size: int = 0  # values; zero until the link is measured
    is_solo: bool = False  # only the leader trains, and the others take its weights as they come

    @property
    def is_exact(self) -> bool:
        return self.compression == "none" and self.sync_every == 1

    def __str__(self) -> str:
        if self.is_solo:
            return f"one machine's weights every {self.sync_every} steps"
        codec = "exact" if self.compression == "none" else self.compression
        if self.sync_every == 1:
            return f"{codec} gradients at every step"
        return f"{codec} deltas every {self.sync_every} steps (DiLoCo)"


class Network(Struct, frozen=True):
    """The network as it was measured."""

    rate: float  # bytes that each machine sends in a second while all send
    latency: float  # seconds for one hop
    is_shared: bool

    def describe(self, members: int) -> str:
        if self.is_shared:
            return f"a shared {self.rate * members * 8e-6:,.0f} Mbit/s channel"
        return f"switched {self.rate * 8e-6:,.0f} Mbit/s links"


@dataclass(frozen=True)
class Situation:
    """A job on a fleet, as far as the cost of a plan depends on it."""

    members: int
    values: int  # trainable
    compute: float  # seconds for a step on the slowest member
    strength: float  # the fleet's compute, in units of its fastest member
    network: Network
    overlap: float = 0.55  # the part of a step in which gradients can already travel
    steps_in_a_row: float = math.inf  # after which local steps are merged at once, as for a validation

    def sent_bytes(self, compression: str) -> float:
        return 2 * (self.members - 1) / self.members * self.values * bits_for(compression) / 8

    def transfer_seconds(self, compression: str) -> float:
        return self.sent_bytes(compression) / self.network.rate

    @property
    def carries_exact_gradients(self) -> bool:
        """Whether their bytes add next to nothing to a step, however long the round trips take."""
        exposed = self.transfer_seconds("none") - self.overlap * self.compute
        return exposed <= max(_IN_TIME * (self.compute + 2 * self.network.latency), _TIMER_NOISE_SECONDS)

    @property
    def round_seconds(self) -> float:
        return self.network.latency + _ROUND_COST

    def plan(self, compression: str, sync_every: int) -> Plan:
        """As many fragments as are worth their rounds, and the shortest delay that hides their traffic."""
        if sync_every == 1:
            bucket = bucket_size(self.values, self.network.rate * 8 / bits_for(compression))
            return Plan(compression, bucket_size=bucket)
        affordable = int(_ROUND_SHARE * sync_every * self.compute / self.round_seconds)
        fragments = max(1, min(affordable, sync_every, _MOST_FRAGMENTS))
        needed = (
            1.1 * self.transfer_seconds(compression) + 2 * fragments * self.network.latency
        ) / self.compute
        delay = min(math.ceil(needed), sync_every if fragments > 1 else sync_every // 2)
        return Plan(compression, sync_every, fragments, delay, LARGEST_BUCKET)

    def overhead(self, plan: Plan) -> float:
        """Seconds that synchronising adds to a step."""
        transfer = self.transfer_seconds(plan.compression)
        if plan.sync_every == 1:
            exposed = max(transfer - self.overlap * self.compute, transfer * _LAST_BUCKET)
            # One thread moves the bytes, so a faster link proves that they cost less.
            moving = min(self.sent_bytes(plan.compression) * _BYTE_COST, transfer)
            work = self.values * _COSTS[plan.compression][1] + moving
            return exposed + self.network.latency + self.round_seconds + work / 2
        exposed = max(transfer - plan.delay * self.compute, 0.0)
        return (exposed + plan.fragments * self.round_seconds + self.values * _MERGE_COST) / plan.sync_every

    def solo_plan(self, step_seconds: float) -> Plan:
        """For machines that cannot be suspended. Its merges change nothing on the soloist, so may be rare."""
        interval = math.ceil(max(4 * self.transfer_seconds("none"), _SOLO_SECONDS) / step_seconds)
        plan = replace(self, compute=step_seconds).plan("none", max(2, interval))
        return msgspec.structs.replace(plan, delay=plan.sync_every, is_solo=True)

    def settling_seconds(self, plan: Plan) -> float:
        """What the merges that cannot be hidden add to a step."""
        if plan.sync_every == 1:
            return 0.0
        return (
            self.transfer_seconds(plan.compression) + 2 * plan.fragments * self.round_seconds
        ) / self.steps_in_a_row

    def repays(self, current: Plan, plan: Plan, steps: float) -> bool:
        """Whether a change is worth the merge that it waits for, with so many `steps` to go."""
        price = self.transfer_seconds(current.compression) if current.sync_every > 1 else 0.0
        saving = max(self.cost(current) - self.cost(plan), (1 - _CLOSE) * self.compute)
        return price <= saving * steps

    def step_seconds(self, plan: Plan, measured: float | None = None) -> float:
        """A time that was `measured` covers the batches alone."""
        return (measured or self.compute + self.overhead(plan)) + self.settling_seconds(plan)

    def worth(self, plan: Plan) -> float:
        """How much a step learns, where the fastest member learns 1 in the time that the step computes."""
        if plan.sync_every > 1:  # a delta's own noise hides that of its codec
            nearest = min((steps for steps in _INTERVAL_YIELD if steps >= plan.sync_every), default=0)
            return _worth(self.strength, _INTERVAL_YIELD.get(nearest, 0.05))
        # Rounding blurs the fastest member's gradients too, however little the others add.
        return (
            _worth(self.strength)
            * _worth(self.members, _CODEC_YIELD[plan.compression])
            / _worth(self.members)
        )

    def gain(self, plan: Plan, measured: float | None = None) -> float:
        """How many times sooner than its fastest member the fleet should reach a given loss."""
        return self.worth(plan) * self.compute / self.step_seconds(plan, measured)

    def cost(self, plan: Plan, measured: float | None = None) -> float:
        """Seconds in which the plan learns as much as one exact step does."""
        return self.step_seconds(plan, measured) * _worth(self.strength) / self.worth(plan)


def _worth(machines: float, kept: float = 1.0) -> float:
    return 1 + (machines - 1) * _EXACT_YIELD * kept


def choose(situation: Situation, options: Iterable[tuple[str, int]], current: Plan | None = None) -> Plan:
    """`options` are (compression, sync_every), the most exact first."""
    plans = [situation.plan(*option) for option in options]
    if plans[0].is_exact and situation.carries_exact_gradients:
        return current if current and current.is_exact else plans[0]
    best = max(map(situation.gain, plans))
    choice = next(plan for plan in plans if situation.gain(plan) >= _CLOSE * best)
    if current is None or (current.compression, current.sync_every) not in [
        (p.compression, p.sync_every) for p in plans
    ]:
        return choice
    # The margins differ from those above, so that noise at a boundary cannot move the plan to and fro.
    if current.is_exact and replace(situation, compute=_SLACK * situation.compute).carries_exact_gradients:
        return current
    if situation.gain(choice) > _WORTH_A_CHANGE * situation.gain(current):
        return choice
    safest = next(plan for plan in plans if situation.gain(plan) >= (1 + _CLOSE) / 2 * best)
    rank = [(plan.compression, plan.sync_every) for plan in plans].index
    return safest if plans.index(safest) < rank((current.compression, current.sync_every)) else current


def explain(situation: Situation, plan: Plan, measured: float | None = None) -> str:
    """The plan's step may have been `measured` already."""
    gain, exact = situation.gain(plan, measured), situation.transfer_seconds("none")
    taken = f"{exact:.2g}" if exact >= 0.001 else "under 0.001"
    rate = situation.strength * situation.compute / situation.step_seconds(plan, measured)
    line = (
        f"Plan: {plan}. A step computes for {situation.compute:.2g} s, and exact gradients take "
        f"{taken} s on {situation.network.describe(situation.members)}. Expect to learn {_times(gain)}x as "
        f"fast as the fastest machine alone, on {_times(rate)}x its samples a second."
    )
    return line if gain >= 1 else f"{line} Pooling will not pay: {advice(situation)}"


def _times(ratio: float) -> str:
    return f"{ratio:.{1 if ratio >= 0.95 else 2}f}"


def advice(situation: Situation) -> str:
    cable = "a cable between the machines, " if situation.network.is_shared else ""
    return f"try {cable}a larger batch, or fewer trainable parameters (LoRA)."
