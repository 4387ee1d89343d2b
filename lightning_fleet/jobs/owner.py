"""Running a job here, as rank 0, and on every lent machine; or in several processes of this one."""

from __future__ import annotations

import dataclasses
import math
import os
import time
from collections.abc import Collection, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field

from lightning_fleet.errors import FleetError, RendezvousError
from lightning_fleet.invitation import Code
from lightning_fleet.jobs import packages
from lightning_fleet.jobs.errand import Errand, OnSent
from lightning_fleet.jobs.lobby import Lobby
from lightning_fleet.jobs.messages import Offer
from lightning_fleet.jobs.process import SHARED_VARIABLES, Process, environment_for, labelled
from lightning_fleet.jobs.project import Project
from lightning_fleet.net import PeerId
from lightning_fleet.settings import Settings
from lightning_fleet.startup import fresh_seeds
from lightning_fleet.terminal import count, listing, log

_POLL_SECONDS = 0.25
_LOOK_SECONDS, _JOIN_SECONDS = 3.0, 120.0
_AT_WORK = ("training", "serving")
_FINISH_SECONDS, _STOP_SECONDS = 20.0, 10.0


@dataclass(frozen=True)
class Job:
    arguments: list[str]  # Python's, from the project's root
    project: Project
    modules: Collection[str]  # that it imports
    variables: Mapping[str, str] = field(default_factory=dict)
    own_variables: Mapping[str, str] = field(default_factory=dict)  # never sent to a lender
    least: int = 1  # machines, where `nodes` is not given


class Owner:
    def __init__(self, lobby: Lobby, job: Job, on_sent: OnSent) -> None:
        self._lobby = lobby
        self._job = job
        self._on_sent = on_sent
        self._seeds = fresh_seeds()
        self._errands: dict[PeerId, Errand] = {}
        shared = {name: os.environ[name] for name in SHARED_VARIABLES if name in os.environ}
        versions = packages.versions_for(job.modules)
        self._offer = Offer(
            "", lobby.settings.name, job.arguments, job.project.files, versions, {**shared, **job.variables}
        )

    def run(self) -> int:
        """The exit code: that of the process here, or 1 if it failed elsewhere."""
        try:
            nodes = self._gather()
            first = self._at("ready")  # a latecomer may fail for being late, which spoils nothing
            for errand in first:  # now, because a short script may end before we look again
                errand.start(nodes, self._seeds)
            variables = {
                **self._job.variables,
                **self._job.own_variables,
                **environment_for(self._lobby.settings, self._lobby.code, nodes, self._seeds, lead=True),
            }
            with Process(self._job.arguments, self._job.project.root, variables, is_shown=True) as process:
                exit_code = self._attend(process, nodes)
            if not exit_code:
                self._await_ends(_FINISH_SECONDS)
            return exit_code or int(any(errand.stage == "failed" for errand in first))
        finally:
            for errand in self._errands.values():
                errand.stop()
            self._await_ends(_STOP_SECONDS)

    def _gather(self) -> int:
        lobby, began, said = self._lobby, time.monotonic(), ""
        wanted = lobby.settings.nodes or self._job.least
        while True:
            if rivals := [
                each.name for each in lobby.presences().values() if each.role in ("owner", *_AT_WORK)
            ]:
                raise RendezvousError(
                    f"A job is already running on this fleet ({listing(sorted(set(rivals)))}). "
                    "Let it end first."
                )
            self._invite()
            here, waited = 1 + len(self._at("ready")), time.monotonic() - began
            has_looked = waited > _LOOK_SECONDS and not self._at("asked")
            if here >= wanted and (lobby.settings.nodes or has_looked or waited > lobby.settings.timeout):
                return here
            status = self._status(wanted - here)
            if waited > lobby.settings.timeout:
                raise RendezvousError(
                    f"Too few machines were lent within {lobby.settings.timeout:g} s. {status}"
                )
            if status != said and waited > _LOOK_SECONDS:
                log.info(said := status)
            time.sleep(_POLL_SECONDS)

    def _status(self, missing: int) -> str:
        sentences = (
            [f"Waiting for {count(missing, 'more machine')} to run `macfleet join`."] if missing > 0 else []
        )
        if asked := self._at("asked"):
            sentences.append(
                f"Waiting for {listing(errand.name for errand in asked)} to agree and receive the project."
            )
        return " ".join([*sentences, *self._lobby.mesh.problems()])

    def _attend(self, process: Process, nodes: int) -> int:
        heard, warn_at = self._lobby.roles_heard, time.monotonic() + _JOIN_SECONDS
        while (exit_code := process.poll()) is None:
            self._invite()
            for errand in self._at("ready"):
                errand.start(nodes, self._seeds)
            has_formed = not heard.isdisjoint(_AT_WORK)
            if not has_formed and self._at("failed") and 1 + len(self._at("running")) < nodes:
                raise FleetError("The job failed on another machine before the fleet had formed.")
            if time.monotonic() > warn_at:
                warn_at = math.inf
                self._warn_if_apart(nodes, "has not asked for a fleet yet")
            time.sleep(4 * _POLL_SECONDS if has_formed else _POLL_SECONDS)
        if not exit_code:
            self._warn_if_apart(nodes, "never asked for a fleet")
        return exit_code

    def _warn_if_apart(self, nodes: int, news: str) -> None:
        if nodes > 1 and self._lobby.roles_heard.isdisjoint(("waiting", *_AT_WORK)):
            log.warning(
                f'The script {news}, so each machine runs it alone. A Trainer needs strategy="macfleet".'
            )

    def _invite(self) -> None:
        self._lobby.ask()
        for peer, presence in self._lobby.presences().items():
            if presence.role == "lent" and peer not in self._errands:
                self._errands[peer] = Errand(self._lobby, peer, self._offer, self._job.project, self._on_sent)

    def _at(self, stage: str) -> list[Errand]:
        return [errand for errand in self._errands.values() if errand.stage == stage]

    def _await_ends(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while self._at("running") and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)


def run_locally(job: Job, settings: Settings, processes: int) -> int:
    """A fleet of its own on loopback. The first process has the terminal; the others show only failures."""
    code, seeds = Code.generate(), fresh_seeds()
    threads = os.environ.get("OMP_NUM_THREADS") or max(1, (os.cpu_count() or 1) // processes)
    with ExitStack() as stack:
        running = {}
        for index in range(processes):
            own = dataclasses.replace(
                settings, name=f"local{index}", interfaces=("loopback",), peers=(), port=0
            )
            variables = {
                **job.variables,
                **({} if index else job.own_variables),
                **environment_for(own, code, processes, seeds, lead=not index),
                "OMP_NUM_THREADS": str(threads),
            }
            running[own.name] = stack.enter_context(
                Process(job.arguments, job.project.root, variables, is_shown=not index)
            )
        while running:
            time.sleep(_POLL_SECONDS)
            for name, process in list(running.items()):
                if exit_code := process.poll():
                    log.error(f"The job failed on {name} with exit code {exit_code}.")
                    if output := process.tail():
                        log.error(labelled(name, output))
                    return exit_code
                if exit_code == 0:
                    del running[name]
    return 0
