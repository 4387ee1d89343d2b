"""Where the callers' threads meet the mesh's: queues in both directions, under one lock."""

from __future__ import annotations

import threading
import time
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Sequence

import numpy as np

from lightning_fleet.net.frames import Frame, Message
from lightning_fleet.net.sequencing import Outbox, footprint, window_for
from lightning_fleet.net.types import MAX_MESSAGE_BYTES, Buffer, Bytes, PeerId

INBOX_BYTES = 64 << 20


class Channel:
    """Reliable messages under one name. Any thread may use it."""

    def __init__(self, name: str, mailroom: Mailroom) -> None:
        self.name = name
        self.me = mailroom.me
        self._mailroom = mailroom
        self._queues: dict[tuple[PeerId, str], deque[Bytes]] = {}
        self._error: Exception | None = None

    @property
    def closed(self) -> bool:
        return (self._error or self._mailroom.error) is not None

    def name_of(self, peer: PeerId) -> str:
        return self._mailroom.name_of(peer)

    def send(self, peer: PeerId, tag: str, *parts: Buffer, timeout: float, urgent: bool = False) -> None:
        """Queue one message, the `parts` joined. They are not copied, so they must not change.

        Blocks only while the peer's window is full. What does not fit for a gone peer is dropped.
        The peer takes an `urgent` message, and all before it, even if its inbox is full.
        """
        views = [view.cast("B") for view in map(_view, parts) if view.nbytes]
        if (size := sum(map(len, views))) > MAX_MESSAGE_BYTES:
            raise ValueError(f"A message of {size} bytes is over the limit of {MAX_MESSAGE_BYTES}. Split it.")
        deadline = time.monotonic() + timeout
        with self._mailroom.lock:
            self._raise_if_closed()
            if peer == self.me:
                self._put(peer, tag, np.concatenate([np.empty(0, np.uint8), *map(np.asarray, views)]))
                return
            while not self._mailroom.post(peer, self.name, tag, views, urgent):
                if (remaining := deadline - time.monotonic()) <= 0:
                    raise TimeoutError(f"{self.name_of(peer)} took no more data for {timeout:g} s.")
                self._mailroom.wait_for_room(remaining)
                self._raise_if_closed()

    def receive(
        self, wanted: Sequence[tuple[PeerId, str]], timeout: float, *, standby: bool = False
    ) -> tuple[PeerId, str, Bytes]:
        """The oldest message of the first `(peer, tag)` in `wanted` that has one.

        Waiting lifts the cap on unread bytes from those peers. A thread that always waits, as a server
        does, should be on `standby`, which does not; its clients then send `urgent` messages.
        """
        deadline = time.monotonic() + timeout
        with self._mailroom.lock:
            while True:
                self._raise_if_closed()
                for key in wanted:
                    if key in self._queues:
                        return *key, self._pop(key)
                remaining = deadline - time.monotonic()
                self._mailroom.wait_for_message(self.name, wanted, remaining, standby)
                if remaining <= 0:
                    raise TimeoutError(f"No message arrived within {timeout:g} s.")

    def close(self, error: Exception) -> None:
        """Make every call raise `error`, and drop what was received. What was sent still goes out."""
        with self._mailroom.lock:
            self._error = self._error or error
            while self._queues:
                self._pop(next(iter(self._queues)))
            self._mailroom.wake_callers()

    def _put(self, peer: PeerId, tag: str, payload: Bytes) -> None:
        if not self.closed:
            self._queues.setdefault((peer, tag), deque()).append(payload)
            self._mailroom.note_arrival(self.name, peer, tag, len(payload))

    def _pop(self, key: tuple[PeerId, str]) -> Bytes:
        payload = self._queues[key].popleft()
        if not self._queues[key]:
            del self._queues[key]
        self._mailroom.note_removal(key[0], len(payload))
        return payload

    def _raise_if_closed(self) -> None:
        if (error := self._error or self._mailroom.error) is not None:
            raise fresh(error)


def _view(part: Buffer) -> memoryview:
    return part.data if isinstance(part, np.ndarray) else memoryview(part)


def fresh(error: Exception) -> Exception:
    """A copy to raise: threads that raise one exception object tangle its traceback."""
    twin = type(error).__new__(type(error))
    twin.args, twin.__cause__ = error.args, error.__cause__
    vars(twin).update(vars(error))
    return twin


class _Reader:
    """A thread that is blocked in `receive`."""

    def __init__(
        self, lock: threading.RLock, channel: str, wanted: Sequence[tuple[PeerId, str]], standby: bool
    ) -> None:
        self.channel = channel
        self.awaited = frozenset(() if standby else (peer for peer, _ in wanted))
        self.wanted = frozenset(wanted)
        self.woken = threading.Condition(lock)


class Mailroom:
    """Every peer's outbox and unread bytes. `attend(peer)` asks the mesh's thread to look at a link."""

    def __init__(
        self, me: PeerId, name_of: Callable[[PeerId], str], attend: Callable[[PeerId], None]
    ) -> None:
        self.me = me
        self.name_of = name_of
        self.error: Exception | None = None
        self.lock = threading.RLock()  # A signal handler may close a channel while its thread is in one.
        self._attend = attend
        self._room = threading.Condition(self.lock)
        self._channels: dict[str, Channel] = {}
        self._outboxes: defaultdict[PeerId, Outbox] = defaultdict(Outbox)
        self._unread: Counter[PeerId] = Counter()
        self._urgent_counts: Counter[PeerId] = Counter()
        self._readers: set[_Reader] = set()
        self._blocked_senders = 0
        self._polled: set[PeerId] = set()
        self._paused: set[PeerId] = set()
        self._flagged: set[PeerId] = set()
        self._gone: set[PeerId] = set()

    def channel(self, name: str) -> Channel:
        with self.lock:
            return self._channel(name)

    def close(self, error: Exception) -> None:
        with self.lock:
            self.error = self.error or error
        for channel in list(self._channels.values()):
            channel.close(self.error)

    def size_window(self, peer: PeerId, bytes_per_second: float) -> None:
        with self.lock:
            self._outboxes[peer].window = window_for(bytes_per_second)
            self._room.notify_all()

    def disown(self, error: Exception) -> None:
        """In a forked child, where the lock may belong to a thread that was not copied."""
        self.lock = threading.RLock()
        self._room = threading.Condition(self.lock)
        self._readers, self._paused, self.error = set(), set(), error

    # For channels, which hold the lock.

    def post(self, peer: PeerId, channel: str, tag: str, parts: Sequence[memoryview], urgent: bool) -> bool:
        """False if the caller must wait for room."""
        outbox = self._outboxes[peer]
        if fits := not outbox.full:
            outbox.add(channel, tag, parts)
        if urgent:
            self._urgent_counts[peer] = outbox.count
        if (fits or urgent) and peer not in self._flagged:
            self._flagged.add(peer)
            self._attend(peer)
        return fits or peer in self._gone

    def wait_for_room(self, seconds: float) -> None:
        self._blocked_senders += 1
        try:
            self._resume_reading()
            self._room.wait(min(seconds, threading.TIMEOUT_MAX))
        finally:
            self._blocked_senders -= 1

    def wait_for_message(
        self, channel: str, wanted: Sequence[tuple[PeerId, str]], seconds: float, standby: bool
    ) -> None:
        if seconds <= 0:
            self._polled.update(peer for peer, _ in wanted if not standby)
            self._resume_reading()
            return
        reader = _Reader(self.lock, channel, wanted, standby)
        self._readers.add(reader)
        try:
            self._resume_reading()
            reader.woken.wait(min(seconds, threading.TIMEOUT_MAX))
        finally:
            self._readers.discard(reader)

    def note_arrival(self, channel: str, peer: PeerId, tag: str, size: int) -> None:
        self._unread[peer] += footprint(size)
        for reader in [r for r in self._readers if r.channel == channel and (peer, tag) in r.wanted]:
            self._readers.remove(reader)
            reader.woken.notify()

    def note_removal(self, peer: PeerId, size: int) -> None:
        self._unread[peer] -= footprint(size)
        self._resume_reading()

    def wake_callers(self) -> None:
        self._room.notify_all()
        for reader in self._readers:
            reader.woken.notify()

    # For links, on the mesh's thread.

    def deliver(self, peer: PeerId, message: Message, payload: Bytes) -> None:
        with self.lock:
            self._polled.discard(peer)
            self._channel(message.channel)._put(peer, message.tag, payload)

    def may_read(self, peer: PeerId) -> bool:
        """After a False, `attend` is called once the answer may have changed."""
        with self.lock:
            if not (allowed := self._has_appetite(peer)):
                self._paused.add(peer)
            return allowed

    def take(self, peer: PeerId, *, rewind: bool = False) -> Frame:
        with self.lock:
            self._flagged.discard(peer)
            if rewind:
                self._outboxes[peer].rewind()
            return self._outboxes[peer].take()

    def acknowledge(self, peer: PeerId, count: int) -> None:
        with self.lock:
            self._outboxes[peer].acknowledge(count)
            self._room.notify_all()

    def total_sent_count(self) -> int:
        with self.lock:
            return sum(outbox.count for outbox in self._outboxes.values())

    def sent_count(self, peer: PeerId) -> int:
        with self.lock:
            return self._outboxes[peer].count

    def urgent_count(self, peer: PeerId) -> int:
        with self.lock:
            return self._urgent_counts[peer]

    def owes(self, peer: PeerId) -> bool:
        with self.lock:
            return self._outboxes[peer].held_bytes > 0

    def set_gone(self, peer: PeerId, gone: bool) -> None:
        with self.lock:
            (self._gone.add if gone else self._gone.discard)(peer)
            self._room.notify_all()

    def discard_outbox(self, peer: PeerId) -> None:
        self.acknowledge(peer, self.sent_count(peer))

    def _channel(self, name: str) -> Channel:
        if name not in self._channels:
            self._channels[name] = Channel(name, self)
        return self._channels[name]

    def _has_appetite(self, peer: PeerId) -> bool:
        """The cap gives way to a waiting thread, or machines that all send before reading would deadlock."""
        return (
            self._unread[peer] < INBOX_BYTES
            or self._blocked_senders > 0
            or peer in self._polled
            or any(peer in reader.awaited for reader in self._readers)
        )

    def _resume_reading(self) -> None:
        for peer in [peer for peer in self._paused if self._has_appetite(peer)]:
            self._paused.remove(peer)
            self._attend(peer)
