"""Machines that sit out of a job: how they wait, how their link is watched, and how they are called back."""

from __future__ import annotations

import contextlib
import math
import time
from collections import deque
from collections.abc import Collection

from lightning_fleet.membership import Fleet, Phase
from lightning_fleet.net import PeerId
from lightning_fleet.net.rpc import decode, encode

_CHANNEL = "suspension"
_RECALL, _PROBE, _RATE = "recall", "probe", "rate"
_DESERTED_SECONDS = 15.0  # of silence, before those who wait take the job over
_GLANCE_SECONDS = 0.5
_PROBE_EVERY_SECONDS, _PROBE_SECONDS = 5.0, 0.05
_PROBE_BYTES = 16 << 10, 1 << 20


def sit_out(fleet: Fleet, seconds: float, since_round: int) -> bool:
    """Wait so long, or for a `recall`. False if meanwhile every machine that was training has gone."""
    channel, seen_at = fleet.mesh.channel(_CHANNEL), time.monotonic()
    deadline, running = seen_at + seconds, fleet.peers(Phase.READY)
    probe_began: float | None = None
    while time.monotonic() < deadline and not fleet.has_job_ended():
        if found := fleet.peers(Phase.READY):
            running, seen_at = found, time.monotonic()
        is_certain = not found and fleet.ended().union(fleet.peers(Phase.STANDBY)).issuperset(running)
        if is_certain or time.monotonic() - seen_at > _DESERTED_SECONDS:
            return False
        with contextlib.suppress(TimeoutError):
            wanted = [(peer, tag) for peer in running for tag in (_RECALL, _PROBE)]
            peer, tag, payload = channel.receive(wanted, timeout=_GLANCE_SECONDS)
            if tag == _RECALL and decode(payload, int) >= since_round:
                break
            if tag == _PROBE and len(payload) and probe_began is not None:
                rate = len(payload) / max(time.perf_counter() - probe_began, 1e-4)
                channel.send(peer, _RATE, encode(rate), timeout=0)
            probe_began = None if len(payload) else time.perf_counter()
    return True


def recall(fleet: Fleet, peers: Collection[PeerId], in_round: int) -> None:
    """The round tells a call from one that an earlier suspension has left unread."""
    for peer in peers:
        fleet.mesh.channel(_CHANNEL).send(peer, _RECALL, encode(in_round), timeout=fleet.settings.patience)


class LinkWatch:
    """Measures the links to those who sit out, in turn and without waiting.

    It sends an empty message and then a large one, and they answer how far apart the two arrived.
    """

    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet
        self._rates = deque[float](maxlen=3)  # a receiver that wakes late finds one far too high
        self._probes = 0
        self._probed_at = time.monotonic()

    def poll(self) -> float | None:
        """Bytes a second that one sender gets, whenever there is news of it."""
        if time.monotonic() - self._probed_at < _PROBE_EVERY_SECONDS:
            return None
        self._probed_at, self._probes = time.monotonic(), self._probes + 1
        channel, waiting = self._fleet.mesh.channel(_CHANNEL), self._fleet.peers(Phase.STANDBY)
        if not waiting:
            return None
        with contextlib.suppress(TimeoutError):
            _, _, answer = channel.receive([(peer, _RATE) for peer in waiting], timeout=0)
            self._rates.append(decode(answer, float))
        least, most = _PROBE_BYTES
        size = min(max(math.ceil(max(self._rates, default=0) * _PROBE_SECONDS), least), most)
        with contextlib.suppress(TimeoutError):
            for payload in (b"", bytes(size)):
                channel.send(waiting[self._probes % len(waiting)], _PROBE, payload, timeout=0)
        return min(self._rates) if len(self._rates) == self._rates.maxlen else None
