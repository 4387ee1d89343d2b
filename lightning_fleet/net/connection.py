"""Moves frames over one TLS socket, straight between the socket and the callers' buffers."""

from __future__ import annotations

import ssl
from collections import deque
from dataclasses import dataclass
from typing import Protocol

from lightning_fleet.errors import ProtocolError
from lightning_fleet.net import frames
from lightning_fleet.net.frames import RECORD_BYTES
from lightning_fleet.net.loop import LoopThread
from lightning_fleet.net.types import Bytes

_RECORD_OVERHEAD = 22  # TLS 1.3: header, content type and authentication tag.
_TURN_RECORDS = 32  # After this many, other connections get their turn.
_BLOCKED = (ssl.SSLWantReadError, ssl.SSLWantWriteError, BlockingIOError)


@dataclass
class Traffic:
    sent: int = 0
    received: int = 0


class Owner(Protocol):
    def on_frame(self, header: frames.Header, payload: Bytes) -> None: ...
    def on_broken(self, connection: Connection, error: OSError | ProtocolError) -> None: ...


class Connection:
    def __init__(self, sock: ssl.SSLSocket, owner: Owner, thread: LoopThread, traffic: Traffic) -> None:
        self.heard_at = self.spoke_at = thread.now
        self.backlog_bytes = 0
        self.reading = False
        self._sock = sock
        self._owner = owner
        self._thread = thread
        self._traffic = traffic
        self._parser = frames.Parser()
        self._pieces: deque[memoryview] = deque()
        self._current = memoryview(b"")  # TLS must be offered the same bytes again after it blocks.
        self._awaiting_space = False
        self._closed = False
        self.set_reading(True)

    def send(self, pieces: frames.Frame) -> None:
        if pieces and not self._closed:
            self.spoke_at = self._thread.now
            self.backlog_bytes += sum(map(len, pieces))
            self._pieces.extend(pieces)
            if not self._awaiting_space:
                self._write()

    def set_reading(self, reading: bool) -> None:
        if reading == self.reading or self._closed:
            return
        self.reading = reading
        if reading:
            self.heard_at = self._thread.now
            self._thread.loop.add_reader(self._sock.fileno(), self._thread.guard, self._read)
            self._thread.call_soon(self._read)  # The selector cannot see what TLS has already buffered.
        else:
            self._thread.loop.remove_reader(self._sock.fileno())

    def close(self) -> None:
        if not self._closed:
            self.set_reading(False)
            self._await_space(False)
            self._closed = True
            self._pieces.clear()
            self._sock.close()

    def _read(self) -> None:
        for _ in range(_TURN_RECORDS):
            if not self.reading:
                return
            space = self._parser.space()
            try:
                if not (count := self._sock.recv_into(space)):
                    raise ConnectionResetError("the connection was closed")
            except _BLOCKED:
                return
            except OSError as error:
                self._break(error)
                return
            self.heard_at = self._thread.now
            ends_record = count < len(space) or not self._sock.pending()
            self._traffic.received += count + _RECORD_OVERHEAD * ends_record
            try:
                for header, payload in self._parser.advance(count):
                    if not self._closed:
                        self._owner.on_frame(header, payload)
            except ProtocolError as error:
                self._break(error)
        if self.reading and self._sock.pending():
            self._thread.call_soon(self._read)

    def _write(self) -> None:
        for _ in range(_TURN_RECORDS):
            if not self._current:
                if not self._pieces:
                    break
                self._current = self._next_write()
            try:
                count = self._sock.send(self._current)
            except _BLOCKED:
                break
            except OSError as error:
                self._thread.call_soon(self._break_after_reading, error)
                self._await_space(False)
                return
            self._current = self._current[count:]
            self.backlog_bytes -= count
            self._traffic.sent += count + _RECORD_OVERHEAD * -(-count // RECORD_BYTES)
        self._await_space(self.backlog_bytes > 0)

    def _next_write(self) -> memoryview:
        """A large piece as it is, or small ones joined into one record."""
        if len(self._pieces[0]) >= RECORD_BYTES or len(self._pieces) == 1:
            return self._pieces.popleft()
        record = bytearray()
        while self._pieces and (room := RECORD_BYTES - len(record)):
            piece = self._pieces.popleft()
            record += piece[:room]
            if len(piece) > room:
                self._pieces.appendleft(piece[room:])
        return memoryview(record)

    def _await_space(self, awaiting: bool) -> None:
        if awaiting and not self._awaiting_space:
            self._thread.loop.add_writer(self._sock.fileno(), self._thread.guard, self._write)
        elif self._awaiting_space and not awaiting:
            self._thread.loop.remove_writer(self._sock.fileno())
        self._awaiting_space = awaiting

    def _break_after_reading(self, error: OSError) -> None:
        """A peer's last words may still be waiting when a write to it fails."""
        self._read()
        self._break(error)

    def _break(self, error: OSError | ProtocolError) -> None:
        if not self._closed:
            self.close()
            self._owner.on_broken(self, error)
