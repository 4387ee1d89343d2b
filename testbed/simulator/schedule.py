"""What goes wrong in one run, and when. A seed decides all of it."""

from __future__ import annotations

import enum
from dataclasses import dataclass
from itertools import permutations
from random import Random
from typing import Literal

from lightning_fleet.config.settings import MAX_NODES
from lightning_fleet.membership.election import QUIET_SECONDS

# The cost of a run grows with the square of its size, and most faults show among a few machines.
_SIZES = {
    (2, 2): 2500,
    (3, 3): 3700,
    (4, 4): 2600,
    (5, 6): 1050,
    (7, 10): 135,
    (11, 24): 14,
    (25, MAX_NODES): 1,
}
_INTERVALS: tuple[int | Literal["auto"], ...] = (1, 1, 2, 4, "auto")
LONGEST_INTERVAL = 5
_FAULT_SECONDS = 6.0  # faults begin within this window, so that they overlap


class Kind(enum.Enum):
    """What can go wrong."""

    DELAY = "delay"
    LOSS = "loss"
    PARTITION = "partition"
    ONE_WAY_CUT = "one-way cut"
    PARTIAL_CUT = "non-transitive cut"
    CRASH = "crash, noticed"
    SILENT_CRASH = "crash, silent"
    DEPARTURE = "clean departure"
    FREEZE = "freeze"
    SLEEP = "freeze that the clock misses"
    LATE_JOIN = "late join"
    START_APART = "fleets that start apart"
    SIMULTANEOUS_START = "simultaneous start"


_OF_LINKS = (Kind.DELAY, Kind.LOSS, Kind.PARTITION, Kind.ONE_WAY_CUT, Kind.PARTIAL_CUT)
_FOR_GOOD = (Kind.CRASH, Kind.SILENT_CRASH, Kind.DEPARTURE)
_IN_MID_RUN = (*_OF_LINKS, *_FOR_GOOD, Kind.PARTITION, Kind.FREEZE, Kind.SLEEP, Kind.LATE_JOIN)


@dataclass(frozen=True)
class Fault:
    """One thing that goes wrong. Machines are numbered in the order of their names."""

    kind: Kind
    start: float
    seconds: float = 0.0
    machines: tuple[int, ...] = ()
    links: tuple[tuple[int, int], ...] = ()  # from, to
    strength: float = 1.0  # the longest delay in seconds, or the share of signals lost


@dataclass(frozen=True)
class Schedule:
    """A fleet, its job and its faults."""

    seed: int
    size: int  # late joiners included
    faults: tuple[Fault, ...] = ()
    nodes: int | None = None
    founder: int | None = None
    sync_every: int | Literal["auto"] = 1
    is_own_loop: bool = False  # so a machine comes back by a replay, and a new one fast-forwards
    may_suspend: bool = False
    may_go_solo: bool = False

    @property
    def quiet_from(self) -> float:
        """When the last fault is over, and what it has delayed has arrived."""
        ends = (each.start + each.seconds + each.strength * (each.kind is Kind.DELAY) for each in self.faults)
        return max(ends, default=0.0)

    @classmethod
    def draw(cls, seed: int, size: int | None = None) -> Schedule:
        random = Random(f"schedule {seed}")
        size = size or random.randint(*random.choices(list(_SIZES), list(_SIZES.values()))[0])
        apart, counted = random.random() < 0.1, random.random() < 0.8
        formed = 0.5 if counted and not apart else 0.5 + QUIET_SECONDS
        earliest = 0.0 if random.random() < 0.2 else formed
        kinds = random.choices(_IN_MID_RUN, k=random.randint(1, 6))
        faults = [_fault(kind, earliest + random.uniform(0, _FAULT_SECONDS), size, random) for kind in kinds]
        if apart:
            faults.append(
                Fault(Kind.START_APART, 0.0, formed + random.uniform(0, 3), links=_split(size, random))
            )
        if random.random() < 0.3:
            faults.append(Fault(Kind.SIMULTANEOUS_START, 0.0))
        late = {machine for fault in faults if fault.kind is Kind.LATE_JOIN for machine in fault.machines}
        nodes = max(1, size - len(late)) if counted and not apart else None
        founder, is_own_loop = random.choice([None, random.randrange(size)]), random.random() < 0.3
        return cls(seed, size, tuple(faults), nodes, founder, random.choice(_INTERVALS), is_own_loop)


def _fault(kind: Kind, start: float, size: int, random: Random) -> Fault:
    # Lengths lie on both sides of the time after which a silent machine is given up.
    seconds = 0.0 if kind in (*_FOR_GOOD, Kind.LATE_JOIN) else random.uniform(0.2, 7.0)
    if kind not in _OF_LINKS:
        several = random.randint(1, size // 2) if random.random() < 0.2 else 1
        return Fault(kind, start, seconds, machines=tuple(random.sample(range(size), several)))
    if kind in (Kind.DELAY, Kind.LOSS):
        links = random.choice([tuple(permutations(range(size), 2)), _split(size, random)])
        strength = random.uniform(0.1, 4.0) if kind is Kind.DELAY else random.uniform(0.05, 0.95)
        return Fault(kind, start, seconds, links=links, strength=strength)
    links = _split(size, random)
    if kind is Kind.ONE_WAY_CUT:
        links = links[: len(links) // 2]
    elif kind is Kind.PARTIAL_CUT:
        pairs = [random.sample(range(size), 2) for _ in range(random.randint(1, size - 1))]
        links = tuple(link for a, b in pairs for link in ((a, b), (b, a)))
    return Fault(kind, start, seconds, links=links)


def _split(size: int, random: Random) -> tuple[tuple[int, int], ...]:
    """The links between two sides: first all that lead one way, then all that lead back."""
    machines, cut = random.sample(range(size), size), random.randint(1, size - 1)
    there = [(a, b) for a in machines[:cut] for b in machines[cut:]]
    return (*there, *((b, a) for a, b in there))
