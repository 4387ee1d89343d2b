"""Bringing a newcomer or a returner up to date while the others keep training.

A donor sends a starting point, which is a snapshot or its backlog, and then every entry that it commits. The
follower runs the ordinary loop, taking each round's result from that stream. It computes next to nothing, so
it gains on the fleet, and it asks for a place in the view when it is close.
"""

from __future__ import annotations

import contextlib
import functools
import math
import threading
import time
from collections import deque
from collections.abc import Callable, Collection

from msgspec import Struct

from lightning_fleet.elastic.backlog import MAX_BYTES, Start
from lightning_fleet.elastic.job_check import Job, differences, require_same
from lightning_fleet.errors import FleetError, PeerError, RendezvousError
from lightning_fleet.membership import Entry, Fleet, Heading, Journal, Phase, Position
from lightning_fleet.net import Buffer, Bytes, PeerId
from lightning_fleet.net.rpc import Call, Service
from lightning_fleet.utils.terminal import log, size

_REQUESTS = "state transfer"
OWN_LOOP: Job = {"the training loop": "the script's own"}
_CLOSE_SECONDS = 0.3  # the replay that the fleet may be asked to wait for
_GAIN_SECONDS = 5.0  # a follower that has not gained on the fleet for this long never will
_DESERTED_SECONDS = 15.0  # to hear of other members, once all that we knew of have gone
_POLL_SECONDS = 0.05

Held = frozenset[bytes]  # digests of the frozen weights that a follower has, and need not be sent


class Request(Struct, frozen=True):
    """A follower's request for a starting point."""

    job: Job
    held: Held = frozenset()
    position: Position | None = None  # where it stands, if it can only replay from there
    records: int | None = None  # of the history that it has, if it is fast-forwarding
    story: bytes = b""  # of the last of those
    wants_snapshot: bool = False  # as well as the records since

    @property
    def is_for_records(self) -> bool:
        """A newcomer makes many such requests, which are no news."""
        return self.records is not None and not self.wants_snapshot


class _Offer(Struct, frozen=True):
    """What opens a stream."""

    job: Job
    position: Position
    electorate: tuple[PeerId, ...]


class _Stream:
    """One follower's stream, sent from a thread of its own.

    Its channel stays open when the follower goes quiet: one that only slept must find the end marked.
    """

    def __init__(self, fleet: Fleet, call: Call, offer: _Offer, snapshot: Buffer) -> None:
        self._call = call
        self._is_in_reach = functools.partial(fleet.reaches, call.peer)
        self._limit = max(MAX_BYTES, 2 * len(snapshot))  # past this, the fleet waits for the follower
        self._entries: deque[Entry] = deque()
        self._bytes = 0
        self._changed = threading.Condition()
        self.ended = False
        self._thread = threading.Thread(target=self._run, args=(offer, [snapshot]), daemon=True)
        self._thread.start()

    def put(self, entry: Entry) -> None:
        with self._changed:
            self._entries.append(entry)
            self._bytes += entry.size
            self._changed.notify_all()
            while self._bytes > self._limit and self._is_in_reach() and not self.ended:
                self._changed.wait(_POLL_SECONDS)
            if not self._is_in_reach():
                self._entries.clear()
                self.end()

    def end(self) -> None:
        with self._changed:
            self.ended = True
            self._changed.notify_all()

    def await_receipt(self) -> None:
        while self._thread.is_alive() and self._is_in_reach():
            self._thread.join(_POLL_SECONDS)

    def _run(self, offer: _Offer, snapshot: list[Buffer]) -> None:
        with self._call as call, contextlib.suppress(FleetError):  # a follower that goes tells nobody
            call.send(offer)
            call.send_blob(snapshot.pop())
            while entry := self._next():
                call.send((entry.heading, len(entry.results)))
                for part in (*entry.notes, *entry.results):
                    call.send_blob(part)
            call.send(None)
            call.receive_blob()  # the receipt
        self.end()

    def _next(self) -> Entry | None:
        with self._changed:
            self._changed.wait_for(lambda: self._entries or self.ended)
            if not self._entries:
                return None
            entry = self._entries.popleft()
            self._bytes -= entry.size
            self._changed.notify_all()
            return entry


class Donor:
    """The sending end of state transfers: it answers requests between steps, and forwards commits."""

    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet
        self._service = Service(fleet.mesh.channel(_REQUESTS), fleet.mesh.channel, fleet.settings.patience)
        self._streams: dict[PeerId, _Stream] = {}
        self._waiting: dict[PeerId, tuple[Call, Request]] = {}

    @property
    def is_streaming(self) -> bool:
        return bool(self._streams)

    def serve(
        self,
        journal: Journal,
        job: Callable[[], Job],
        provide: Callable[[Request], Start | None],
        is_due: Callable[[Request], bool] = lambda request: True,
    ) -> None:
        """Answer whoever has asked. One that cannot be helped learns only our job and position."""
        for peer in self._fleet.peers(Phase.STANDBY):
            if peer in journal.electorate:  # a member by now, whose heartbeat and request are old
                continue
            if (call := self._service.latest(peer)) is not None:
                self._waiting[peer] = call, call.request(Request)
            if peer not in self._waiting or not is_due(self._waiting[peer][1]):
                continue
            call, request = self._waiting.pop(peer)
            self.release([peer])
            ours, name = job(), self._fleet.mesh.name_of(peer)
            if found := differences(ours, request.job, "this machine", name):
                log.warning(f"{name} cannot join, because its job is another: {found}.")
            start = None if found else provide(request)
            position, snapshot, entries, is_followed = start or Start(journal.position, is_followed=False)
            if len(snapshot) and is_followed:
                log.info(f"Sending {size(len(snapshot))} of state to {name}.")
            offer = _Offer(ours, position, journal.electorate)
            self._streams[peer] = stream = _Stream(self._fleet, call, offer, snapshot)
            for entry in entries:
                stream.put(entry)
            if not is_followed:
                self.release([peer])

    def forward(self, entry: Entry) -> None:
        for peer, stream in list(self._streams.items()):
            if stream.ended:
                del self._streams[peer]
            else:
                stream.put(entry)

    def release(self, peers: Collection[PeerId] | None = None) -> None:
        """End the streams to `peers` (default: to all), which then speak for themselves."""
        for peer in [peer for peer in self._streams if peers is None or peer in peers]:
            self._streams.pop(peer).end()

    def finish(self) -> None:
        """End all streams, and wait until they have arrived."""
        streams = list(self._streams.values())
        self.release()
        for stream in streams:
            stream.await_receipt()


def _find_donor(fleet: Fleet, deadline: float) -> PeerId | None:
    def is_decided() -> bool:
        return bool(fleet.peers(Phase.READY)) or fleet.has_job_ended()

    fleet.wait_for(lambda: is_decided() or fleet.is_deserted(), deadline - time.monotonic())
    fleet.wait_for(is_decided, min(_DESERTED_SECONDS, deadline - time.monotonic()))
    return next(iter(fleet.peers(Phase.READY)), None)


class Follower:
    """The receiving end of a state transfer, on the machine that catches up."""

    def __init__(self, fleet: Fleet, call: Call, offer: _Offer) -> None:
        self.position = offer.position
        self.electorate = offer.electorate
        self._fleet = fleet
        self._call = call
        self._replayed = 0
        self._started = 0.0
        self._least_lag, self._last_gain = math.inf, 0.0

    @classmethod
    def start(cls, fleet: Fleet, request: Request, *, is_newcomer: bool = False) -> tuple[Follower, Bytes]:
        """Fetch a snapshot from the most senior member, or from the next when that one goes.

        If the job ends first, a newcomer's script exits, unless it leads and so owes its user the result.
        """
        deadline, patience = time.monotonic() + fleet.settings.timeout, fleet.settings.patience
        while donor := _find_donor(fleet, deadline):
            if not request.is_for_records:
                log.info(f"Fetching the state of the running job from {fleet.mesh.name_of(donor)}.")
            watched = functools.partial(fleet.channel, members=[donor])
            service = Service(fleet.mesh.channel(_REQUESTS), watched, patience)
            call = service.call(donor, request)
            try:
                offer = call.receive(_Offer)
                require_same(fleet.mesh.name_of, [donor, fleet.me], [offer.job, request.job])
                return cls(fleet, call, offer), call.receive_blob()
            except PeerError:
                if not call.channel.closed:
                    raise
        if is_newcomer and fleet.has_job_ended() and not fleet.settings.lead:
            log.info("The job ended before this machine could join it. Its results are on the others.")
            fleet.close("it came after the end")
            raise SystemExit(0)
        raise RendezvousError(
            "The fleet's job ended, or its machines went out of reach, before this one could fetch its "
            "state. Look at their terminals; to go on from here, resume from one of their checkpoints."
        )

    def close(self) -> None:
        with contextlib.suppress(PeerError):
            self._call.send(None)  # the receipt
        self._call.close()

    def next_entry(self) -> Entry | None:
        """The next round's result, or None once we must agree on it ourselves."""
        if self._fleet.is_standing_by and self._is_as_close_as_it_gets(time.monotonic()):
            self._fleet.get_ready()
        with contextlib.suppress(PeerError):  # without its donor, it stands where it has got to
            if head := self._call.receive(tuple[Heading, int] | None):  # type: ignore[arg-type]
                heading, results = head
                notes = tuple(self._call.receive_blob() for _ in heading.members)
                entry = Entry(heading, notes, tuple(self._call.receive_blob() for _ in range(results)))
                self._replayed += 1
                return entry
        self.close()
        self._fleet.get_ready()
        return None

    def _is_as_close_as_it_gets(self, now: float) -> bool:
        if not self._replayed:  # the first step pays for loader workers and compilation
            self._started = now
            return False
        lag = self._fleet.progress_of(self._call.peer) - self.position.rounds - self._replayed
        if lag < self._least_lag:
            self._least_lag, self._last_gain = lag, now
        replay_seconds = lag * (now - self._started) / self._replayed
        return lag <= 0 or replay_seconds < _CLOSE_SECONDS or now - self._last_gain > _GAIN_SECONDS
