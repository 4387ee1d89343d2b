"""Simulated parts under the real code, put there as gevent does: in the place of what it has imported."""

from __future__ import annotations

import atexit
import contextlib
import functools
import logging
import sys
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from random import Random
from types import SimpleNamespace
from typing import Any

from lightning_fleet import host
from lightning_fleet.elastic import Rounds
from lightning_fleet.elastic.handover import Conversation, hand_over
from lightning_fleet.host.awake import stay_awake
from lightning_fleet.membership import Fleet, Journal, Phase, View
from lightning_fleet.membership.journal import Verdict
from lightning_fleet.net import Mesh
from lightning_fleet.net.rpc import decode, encode
from lightning_fleet.training.sync.equalising import Comparison
from lightning_fleet.training.sync.replica_checker import ReplicaChecker
from lightning_fleet.training.tuning import probe
from lightning_fleet.training.tuning.plan import Network
from lightning_fleet.training.tuning.planner import allows_solo
from lightning_fleet.utils.seams import replaced
from lightning_fleet.utils.terminal import show_messages
from testbed.simulator import process
from testbed.simulator.referee import Referee, Violation

_SIMULATED = tuple(
    f"lightning_fleet.{name}" for name in ("collectives.", "elastic.", "membership.", "net.rpc", "training.")
)
_RATES = (
    3e3,
    3e4,
    1e7,
)  # bytes a second: for this model, slow enough for DiLoCo and fast enough for exact steps
_LATENCIES = (0.02, 0.02, 0.15)  # seconds: short enough for many fragments, and too long
_HOST = SimpleNamespace(hardware=host.Hardware(), condition=host.Condition())


@contextlib.contextmanager
def substituted(make_mesh: Callable[..., object], referee: Referee, random: Random) -> Iterator[None]:
    def watched_handover(fleet: Fleet, view: View, journal: Journal) -> Conversation:
        referee.entered(fleet.me, view, journal.electorate, fleet.peers(Phase.STANDBY))
        outcome = yield from hand_over(fleet, view, journal)
        if isinstance(outcome.decision, Verdict):
            referee.went_on(fleet.me, view)
        return outcome

    def measure(rounds: Rounds, step_bytes: int) -> Network:
        """The simulated links have no rate, so the leader makes one up."""
        entry = rounds.broadcast(
            "measuring the network",
            lambda: encode(Network(random.choice(_RATES), random.choice(_LATENCIES), False)),
        )
        return decode(entry.results[0], Network)

    def tell_drift(checker: ReplicaChecker, step: int, found: Comparison, **_: object) -> None:
        if found.mended or found.rounded:
            raise Violation("The replicas had drifted apart.")

    stand_ins: dict[int, Any] = {
        id(time): process.time,
        id(threading): process.threading,
        id(Future): process.Future,
        id(Mesh): make_mesh,
        id(atexit): SimpleNamespace(register=id, unregister=id),
        id(stay_awake): contextlib.nullcontext,
        id(show_messages): list,
        id(hand_over): watched_handover,
        id(probe.measure): measure,
        id(allows_solo): lambda settings, limits: settings.solo,  # although the codec is named
    }
    with contextlib.ExitStack() as undo:
        for module, name in _places(frozenset(stand_ins)):
            undo.enter_context(replaced(module, name, stand_ins[id(getattr(module, name))]))
        undo.enter_context(replaced(host, "Monitor", lambda read_condition: contextlib.nullcontext(_HOST)))
        undo.enter_context(replaced(ReplicaChecker, "tell_drift", tell_drift))
        undo.enter_context(replaced(logging.getLogger("lightning_fleet"), "disabled", True))
        yield


@functools.cache
def _places(objects: frozenset[int]) -> list[tuple[object, str]]:
    modules = [module for name, module in sys.modules.items() if name.startswith(_SIMULATED)]
    return [
        (module, name) for module in modules for name, value in vars(module).items() if id(value) in objects
    ]
