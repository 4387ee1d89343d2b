"""Joining a running job by way of a snapshot.

A Trainer's loop is entered in the middle. A script's own loop is fast-forwarded to the snapshot's place.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Collection
from typing import Protocol

from lightning_fleet.elastic import Job, Rounds
from lightning_fleet.elastic.backlog import Start
from lightning_fleet.elastic.history import START_TOGETHER, Excerpt
from lightning_fleet.elastic.participant import Superseded
from lightning_fleet.elastic.recovery import Fallback, State
from lightning_fleet.elastic.state_transfer import OWN_LOOP, Follower, Held, Request
from lightning_fleet.elastic.stragglers import gather_stragglers
from lightning_fleet.errors import PeerError, RendezvousError
from lightning_fleet.host.awake import stay_awake
from lightning_fleet.membership import describe
from lightning_fleet.net import Buffer, Bytes
from lightning_fleet.training.replica import Replica
from lightning_fleet.training.sync.equalising import digests
from lightning_fleet.training.tuning.auto_tuner import AutoTuner
from lightning_fleet.training.tuning.solo import Mode


class Snapshots(Protocol):
    """A framework's side of joining."""

    def describe_data(self) -> Job:
        """What a newcomer's training data must have in common with the members'."""

    def take_snapshot(self, omitted: Collection[str], *, is_final: bool) -> Buffer:
        """All that the loop needs to go on from here, but the `omitted` parameters."""


class LoopSnapshots(Protocol):
    """The side of joining that knows a script's own loop."""

    def held(self) -> Held:
        """Marks of what a newcomer has, and need not be sent."""

    def is_complete(self) -> bool:
        """Whether a snapshot here would hold all that a newcomer needs."""

    def take(self, held: Held) -> Buffer: ...

    def restore(self, snapshot: Bytes) -> None: ...


class Joining:
    """Both ends of a join: a member serves snapshots, and a machine outside the view fetches one."""

    def __init__(self, rounds: Rounds, replica: Replica, tuner: AutoTuner) -> None:
        self.job: Job = {}  # that this machine was admitted with
        self._rounds = rounds
        self._participant = rounds.participant
        self._replica = replica
        self._tuner = tuner
        self._follower: Follower

    def run(
        self, train: Callable[[], None], snapshots: Snapshots, rescue: Callable[[BaseException], None]
    ) -> None:
        """Until `train` has ended with this machine in the fleet, and all that lag behind are in too."""
        participant, serve = self._participant, functools.partial(self.serve, snapshots, is_final=True)
        try:
            with stay_awake(), participant.falling_back_on(Fallback.SNAPSHOT):
                while True:
                    with contextlib.suppress(Superseded):
                        train()
                        waiting = self._tuner.waiting()
                        self._tuner.end_solo()
                        return gather_stragglers(self._rounds, serve, waiting)
        except (PeerError, RendezvousError, KeyboardInterrupt) as error:
            if participant.state is State.RECONFIGURING or not isinstance(error, KeyboardInterrupt):
                self._rounds.leave(error)
                rescue(error)
            raise
        finally:
            participant.donor.release()

    def serve(self, snapshots: Snapshots, *, is_final: bool = False) -> None:
        @functools.cache
        def start(held: Held) -> Start:
            omitted = {name for name, mark in self._frozen().items() if mark in held}
            with self._rounds.alone():
                return Start(self._rounds.position, snapshots.take_snapshot(omitted, is_final=is_final))

        participant = self._participant
        if not participant.is_behind:
            participant.donor.serve(
                participant.journal,
                lambda: self.job | snapshots.describe_data(),
                lambda request: start(request.held),
            )

    def serve_or_recall(self, snapshots: Snapshots) -> None:
        """A soloist waits for those it serves, since their link could not carry a replay of its steps."""
        self.serve(snapshots)
        mode = self._tuner.solo_mode
        if mode is Mode.RECALL or (mode is Mode.SOLO and self._participant.donor.is_streaming):
            self._end_solo(functools.partial(self.serve, snapshots))

    def fetch(self, snapshots: Snapshots) -> Bytes:
        fleet = self._participant.fleet
        job, held = self.job | snapshots.describe_data(), frozenset(self._frozen().values())
        self._follower, snapshot = Follower.start(
            fleet, Request(job, held), is_newcomer=self._rounds.is_newcomer
        )
        return snapshot

    def follow(self) -> None:
        self._rounds.follow(self._follower)
        if self._tuner.solo_mode in (Mode.SOLO, Mode.RECALL):
            self._end_solo(lambda: None)

    def begin_training(self) -> None:
        if self._participant.history is not None:
            self._participant.history.is_training = True

    def stop(self, snapshots: LoopSnapshots, *, may_serve: bool) -> None:
        """A place in a script's own loop at which members serve snapshots, and a newcomer loads its own."""
        rounds, participant, history = self._rounds, self._participant, self._participant.history
        if history is None or rounds.is_local:
            return
        history.add_stop()

        def is_due(request: Request) -> bool:
            return history.has_news(request) and (not request.wants_snapshot or snapshots.is_complete())

        def start(request: Request) -> Start:
            try:
                with rounds.alone():
                    snapshot = snapshots.take(request.held) if request.wants_snapshot else None
                excerpt = history.answer(request, snapshot)
            except Exception as error:  # it runs the script's own code, and must not end the job
                excerpt = Excerpt(
                    refusal=f"its state could not be saved ({describe(error)}). {START_TOGETHER}"
                )
            return excerpt.as_start(rounds.position)

        if rounds.fast_forward is not None:
            if arrival := rounds.fast_forward.reach(history.stops, snapshots.held):
                follower, snapshot = arrival
                snapshots.restore(snapshot)
                rounds.follow(follower)
        elif may_serve and not participant.is_behind:
            participant.donor.serve(participant.journal, lambda: OWN_LOOP, start, is_due)

    def _end_solo(self, serve: Callable[[], None]) -> None:
        gather_stragglers(self._rounds, serve, self._tuner.waiting())
        self._tuner.end_solo()

    def _frozen(self) -> dict[str, bytes]:
        frozen = [each for each in self._replica.parameters() if not each.is_trainable]
        return dict(zip((each.name for each in frozen), digests(self._replica.staging, frozen), strict=True))
