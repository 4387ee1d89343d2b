"""The safety rules, checked as things happen by an observer who sees every machine."""

from __future__ import annotations

import hashlib
import zlib
from collections import defaultdict
from collections.abc import Callable, Collection

import numpy as np

from lightning_fleet.errors import PeerError, RendezvousError
from lightning_fleet.membership.messages import View
from lightning_fleet.net import PeerId
from lightning_fleet.training import Manager
from lightning_fleet.training.data.tracker import SampleTracker
from testbed.simulator.model import Model
from testbed.simulator.network import Clock


class Violation(Exception):
    """A promise of the protocol was broken."""


def holds_half(present: Collection[PeerId], electorate: Collection[PeerId], left: Collection[PeerId]) -> bool:
    voters = [peer for peer in electorate if peer in present or peer not in left]
    return bool(electorate) and 2 * sum(peer in present for peer in voters) >= len(voters)


class Referee:
    """Raises `Violation` at the first broken rule."""

    def __init__(self, clock: Clock) -> None:
        self.left: set[PeerId] = set()
        self.has_donor: Callable[[], bool] = lambda: True  # whether any live machine holds a job's state
        self.views: dict[str, View] = {}
        self.steps: dict[tuple[object, ...], object] = {}  # the state after each, by its place in a history
        self.trace = hashlib.blake2b(digest_size=16)
        self._clock = clock
        self._half_merged: set[int] = (
            set()
        )  # samples whose machine was lost when only some fragments had them
        self._electorates: defaultdict[str, list[tuple[PeerId, ...]]] = defaultdict(list)
        self._present: defaultdict[str, set[PeerId]] = defaultdict(set)

    def entered(
        self, me: PeerId, view: View, electorate: tuple[PeerId, ...], waiting: Collection[PeerId]
    ) -> None:
        self._record(me, view.name)
        if self.views.setdefault(view.name, view) != view:
            raise Violation(f"Two different views are both named {view.name}.")
        self._electorates[view.name].append(electorate)
        self._present[view.name].update(view.members, waiting)

    def went_on(self, me: PeerId, view: View) -> None:
        present = self._present[view.name]
        if not any(holds_half(present, each, self.left) for each in self._electorates[view.name]):
            raise Violation(f"{me} went on in view {view.name}, which has under half of any electorate.")

    def stepped(self, me: PeerId, manager: Manager, model: Model, tracker: SampleTracker) -> None:
        """`me` has ended a step, whether it took part, was handed the result, or replayed it."""
        position = manager.rounds.position
        anchors = manager.state([]).sync.anchors
        weights = np.stack([anchors.get(layer.name, layer.values) for layer in model.layers])
        state = zlib.crc32(weights.data), tracker.step, tuple(tracker.returned), manager.plan
        self._record(me, str(state))
        if not position.rounds:
            return
        if self.steps.setdefault((position, manager.step), state) != state:
            raise Violation(f"Machines hold different states after step {manager.step} of one history.")
        trained = set(np.flatnonzero(weights.all(axis=0)).tolist())  # in every fragment
        if len(trained) < position.samples:
            shown = f"{len(trained)} of {position.samples} samples"
            raise Violation(f"The weights show {shown}: one counts twice, or not at all.")
        self._half_merged.update(
            key for key in tracker.returned if key not in trained and weights[:, key].any()
        )
        held = [key for step in tracker.outstanding for keys in step.values() for key in keys]
        waiting = [*tracker.returned, *held]
        if len(set(waiting)) < len(waiting) or trained.intersection(waiting) - self._half_merged:
            raise Violation("A sample that is in the weights will be trained on again, and counts twice.")
        if len(trained.union(waiting)) != tracker.bounds[tracker.step * tracker.span]:
            raise Violation("A sample was dropped.")

    def stopped(self, me: PeerId, error: BaseException, *, may_strand: bool) -> None:
        """Only a loop of one's own may fail to come back, unless there is nothing to come back to."""
        self.left.add(me)
        is_stranded = isinstance(error, PeerError | RendezvousError) and any(
            words in str(error) for words in ("cannot jump", "lost or overtaken")
        )
        is_deserted = "before this one could fetch" in str(error) and not self.has_donor()
        if not (isinstance(error, KeyboardInterrupt) or (may_strand and is_stranded) or is_deserted):
            raise Violation(f"{me} failed: {error!r}") from error

    def _record(self, me: PeerId, what: str) -> None:
        self.trace.update(f"{self._clock.now:.6f} {me} {what}\n".encode())
