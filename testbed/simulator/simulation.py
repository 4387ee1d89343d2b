"""Runs one schedule, and checks that the fleet recovers from it and ends with one model."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from dataclasses import dataclass
from random import Random
from typing import Self

import numpy as np

from lightning_fleet.config.invitation import Code
from lightning_fleet.config.settings import Settings
from lightning_fleet.membership.messages import Phase
from lightning_fleet.net import MeshListener, PeerId
from testbed.simulator.mesh import MemoryMesh
from testbed.simulator.network import Clock, Network, Trouble
from testbed.simulator.process import Process, Thread
from testbed.simulator.referee import Referee, Violation, holds_half
from testbed.simulator.schedule import LONGEST_INTERVAL, Fault, Kind, Schedule
from testbed.simulator.script import Script
from testbed.simulator.substitutes import substituted

RECOVERY_SECONDS = 12.0  # from the end of the last fault until every live machine commits in one view
_SECONDS_FOR_A_LOCAL_STEP = 5.0  # more: a return takes three rounds, each after an interval of slow steps
_START_SECONDS = 0.4
_STEADY_SECONDS = 1.0
_FINISH_SECONDS = 30.0


@dataclass(frozen=True)
class Report:
    """How one schedule went."""

    schedule: Schedule
    views: int
    steps: int
    recovery_seconds: float | None  # None if no quorum was left, or a rule was broken
    violation: str | None
    trace: str  # a digest of who entered which view and held what, and when


def simulate(schedule: Schedule) -> Report:
    with Simulation(schedule) as simulation:
        return simulation.run()


class Simulation:
    """A room of machines under one schedule. While it is open, the core runs on simulated parts."""

    def __init__(self, schedule: Schedule) -> None:
        self.schedule = schedule
        self.clock = Clock()
        self.referee = Referee(self.clock)
        self.scripts: dict[int, Script] = {}  # of the machines that have started
        self.referee.has_donor = lambda: any(
            hasattr(each, "rounds") and not each.fleet.is_standing_by for each in self.live
        )
        self._random = Random(f"run {schedule.seed}")
        self._network = Network(self.clock, self._random)
        self._meshes: dict[PeerId, MemoryMesh] = {}
        self._threads: dict[int, Thread] = {}
        self._undo = contextlib.ExitStack()
        self.peers = [f"{self._random.getrandbits(32):08x}-{index}" for index in range(schedule.size)]

        together = any(fault.kind is Kind.SIMULTANEOUS_START for fault in schedule.faults)
        starts = [0.0 if together else self._random.uniform(0, _START_SECONDS) for _ in self.peers]
        for fault in schedule.faults:
            self.clock.at(fault.start, self.inject, fault)
            for index in fault.machines if fault.kind is Kind.LATE_JOIN else ():
                starts[index] = fault.start
        for index, start in enumerate(starts):
            self.clock.at(start, self.start, index)

    def __enter__(self) -> Self:
        self._undo.enter_context(substituted(self._make_mesh, self.referee, self._random))
        return self

    def __exit__(self, *_: object) -> None:
        with self._undo:
            for thread in self._threads.values():
                thread.process.unwind()

    @property
    def live(self) -> list[Script]:
        """Of the machines that are running, and not on their way out."""
        return [
            script
            for index, script in self.scripts.items()
            if self._threads[index].process.is_alive and script.error is None
        ]

    def run(self) -> Report:
        recovery = violation = None
        try:
            self.clock.run_until(max(self.schedule.quiet_from, _START_SECONDS))
            if (recovery := self.recover()) is not None:
                self.finish()
        except Violation as error:
            recovery, violation = None, f"At {self.clock.now:.2f} s: {error}"
        referee = self.referee
        return Report(
            self.schedule,
            len(referee.views),
            len(referee.steps),
            recovery,
            violation,
            referee.trace.hexdigest(),
        )

    def run_until(self, condition: Callable[[], object], seconds: float, glance: float = 0.1) -> bool:
        deadline = self.clock.now + seconds
        while not condition():
            if self.clock.now >= deadline:
                return False
            self.clock.run_until(self.clock.now + glance)
        return True

    def recover(self) -> float | None:
        """Seconds until the live machines train together and keep to it, or None if they need not."""
        quiet_from, interval = self.clock.now, self.schedule.sync_every
        bound = RECOVERY_SECONDS + _SECONDS_FOR_A_LOCAL_STEP * (
            LONGEST_INTERVAL if interval == "auto" else interval
        )
        while (seconds := self.clock.now - quiet_from) < bound:
            view = self._common_view()
            self.clock.run_until(self.clock.now + (_STEADY_SECONDS if view else 0.1))
            if view and self._common_view() == view:
                return seconds
            if seconds > RECOVERY_SECONDS and not self._has_quorum():
                return None
        raise Violation(f"No recovery within {bound:g} s of quiet. {self._describe()}.")

    def finish(self) -> None:
        """Ask the machines to stop. All must end with the same weights."""
        live = self.live
        for script in live:
            script.wants_stop = True
        if not self.run_until(lambda: all(script.has_finished for script in live), _FINISH_SECONDS):
            raise Violation(f"The job did not end. {self._describe()}.")
        if not all(np.array_equal(each.model.weights, live[0].model.weights) for each in live):
            raise Violation("The machines ended with different states.")

    def inject(self, fault: Fault) -> None:
        if fault.links:
            links = frozenset((self.peers[a], self.peers[b]) for a, b in fault.links)
            trouble = Trouble(links, **{"delay" if fault.kind is Kind.DELAY else "loss": fault.strength})
            self._network.begin(trouble)
            self.clock.at(self.clock.now + fault.seconds, self._network.end, trouble)
        for index in fault.machines:
            if (mesh := self._meshes.get(self.peers[index])) is None or not mesh.process.is_alive:
                continue
            if fault.kind in (Kind.CRASH, Kind.SILENT_CRASH):
                self._network.crash(mesh.me)
                mesh.end(is_noticed=fault.kind is Kind.CRASH)
            elif fault.kind in (Kind.FREEZE, Kind.SLEEP):
                mesh.process.freeze(fault.seconds, asleep=fault.kind is Kind.SLEEP)
            elif fault.kind is Kind.DEPARTURE:
                self.referee.left.add(mesh.me)
                mesh.process.run(self._interrupt, index)

    def _interrupt(self, index: int) -> None:
        if self.scripts[index].error is None and not self.scripts[index].fleet.closed:
            self._threads[index].throw(KeyboardInterrupt)

    def start(self, index: int) -> None:
        schedule, Process.current = self.schedule, Process(self.clock)
        settings = Settings(
            code=_code(),
            name=f"m{index:02}",
            nodes=schedule.nodes,
            lead=index == schedule.founder or None,
            compression="none",  # or the referee could not read the samples off the weights
            sync_every=schedule.sync_every,
            solo=schedule.may_go_solo,
        )
        self.scripts[index] = Script(schedule, settings, self.referee, self._random)
        self._threads[index] = Thread(self.scripts[index].main)
        self._threads[index].start()

    def _make_mesh(self, code: Code, settings: Settings, listener: MeshListener) -> MemoryMesh:
        return MemoryMesh(
            self.peers[int(settings.name[1:])], settings.name, listener, self._network, self._meshes
        )

    def _common_view(self) -> str | None:
        """That in which all live machines, and no others, have committed a round."""
        live = self.live
        if not (live and all(script.is_training for script in live)):
            return None
        groups = [script.rounds.participant.group for script in live]
        is_whole = all(
            group and group.size == len(live) and script.rounds.members == group.members
            for script, group in zip(live, groups, strict=True)
        )
        names = {group.channel.name for group in groups if group}
        return names.pop() if is_whole and len(names) == 1 else None

    def _has_quorum(self) -> bool:
        """Whether the fleet owes progress. It always does while nobody has gone for good."""
        live = self.live
        if len(live) == len(self.peers):
            return True
        formed = [script for script in live if hasattr(script, "rounds")]
        if live and not formed:
            return len(live) >= (self.schedule.nodes or 1)
        present = {script.fleet.me for script in live}
        left = [peer for peer in self.peers if all(peer in script.fleet.departed() for script in live)]
        electorates = [
            each.rounds.participant.journal.electorate for each in formed if not each.fleet.is_standing_by
        ]
        return any(holds_half(present, electorate, left) for electorate in electorates)

    def _describe(self) -> str:
        return "; ".join(map(_describe, self.live))


def _describe(script: Script) -> str:
    if not hasattr(script, "rounds"):
        return f"{script.fleet.me} is {Phase.FORMING.name}"
    rounds, view = script.rounds, script.fleet.view
    where = f"view {view.name} of {len(view.members)}" if view else "no view"
    return f"{rounds.me} is {rounds.participant.state.name} in {where} at round {rounds.position.rounds}"


_code = functools.cache(Code.generate)
