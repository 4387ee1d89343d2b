"""Discovery by UDP, for loopback and for networks that drop multicast.

Every process on a host shares `PORT`, which receives broadcasts. A datagram sent to one address reaches
only one socket, and macOS cannot broadcast on loopback, so each process also takes one of `SEATS` on
each of its addresses. It sends from there and is answered there.
"""

from __future__ import annotations

import contextlib
import socket
from collections.abc import Iterable

from lightning_fleet.errors import ProtocolError
from lightning_fleet.net import sockets
from lightning_fleet.net.identity import Card
from lightning_fleet.net.interfaces import Interface, Interfaces
from lightning_fleet.net.problems import Problems
from lightning_fleet.net.roster import Roster
from lightning_fleet.net.types import Address

PORT = 27460
SEATS = range(PORT + 1, PORT + 129)
_SEATS_ASKED = 4
_CALL, _REPLY = b"?", b"!"


class Beacon:
    def __init__(self, card: Card, interfaces: Interfaces, roster: Roster, problems: Problems) -> None:
        self._card = card
        self._interfaces = interfaces
        self._roster = roster
        self._thread = roster.thread
        self._problems = problems
        self._shared: socket.socket | None = None
        self._seats: dict[Interface, socket.socket] = {}
        self._swept_loopback = False

    def announce(self) -> None:
        self._open_sockets()
        for interface, sock in self._seats.items():
            if interface.is_loopback:
                # Of any two processes one has the higher seat, so after one sweep the lower seats suffice.
                mine = sock.getsockname()[1]
                ports = [port for port in SEATS if port < mine or (port > mine and not self._swept_loopback)]
                self._swept_loopback = True
                self._send(sock, _CALL, [(interface.host, port) for port in ports])
            elif interface.network.prefixlen < 31:
                self._send(sock, _CALL, [(str(interface.network.broadcast_address), PORT)])

    def ask(self, host: str) -> None:
        """Ask the processes on `host` for their ports."""
        for route in self._interfaces.routes(host):
            beside = (sock for each, sock in self._seats.items() if each.is_beside(host))
            if (sock := self._seats.get(route) if route else next(beside, self._shared)) is not None:
                self._send(sock, _CALL, [(host, port) for port in (PORT, *SEATS[:_SEATS_ASKED])])

    def close(self) -> None:
        for sock in filter(None, [self._shared, *self._seats.values()]):
            self._close(sock)
        self._shared, self._seats = None, {}

    def _open_sockets(self) -> None:
        for interface in self._seats.keys() - self._interfaces.chosen:
            self._close(self._seats.pop(interface))
        for interface in self._interfaces.chosen:
            if interface not in self._seats and (sock := self._open(interface)):
                self._seats[interface] = sock
        if self._shared is None and not self._interfaces.only_loopback:
            self._shared = self._open(None)

    def _open(self, interface: Interface | None) -> socket.socket | None:
        with contextlib.ExitStack() as cleanup:
            try:
                sock = cleanup.enter_context(sockets.create(socket.SOCK_DGRAM))
                if interface is None:
                    _share_port(sock)
                else:
                    _take_seat(sock, interface)
            except OSError as error:
                self._problems.cannot_listen((interface.host if interface else "UDP", PORT), error)
                return None
            cleanup.pop_all()
        self._thread.loop.add_reader(sock.fileno(), self._thread.guard, self._receive, sock)
        return sock

    def _close(self, sock: socket.socket) -> None:
        self._thread.loop.remove_reader(sock.fileno())
        sock.close()

    def _send(self, sock: socket.socket, kind: bytes, addresses: Iterable[Address]) -> None:
        datagram = kind + self._card.encode()
        for address in addresses:
            try:
                sock.sendto(datagram, address)
            except OSError as error:  # The next announcement is the retry.
                if sockets.is_denial(error, address[0]):
                    self._problems.denied()

    def _receive(self, sock: socket.socket) -> None:
        try:
            datagram, (host, port) = sock.recvfrom(2048)
            card = Card.decode(datagram[1:])
        except (OSError, ProtocolError):  # Windows reports here that an earlier datagram found no listener.
            return
        if card.number != self._card.number or not card.port or not self._may_hear(host):
            return
        if datagram.startswith(_CALL) and not self._roster.is_reachable(card.peer):
            seat = (seat for each, seat in self._seats.items() if each.is_beside(host))
            self._send(next(seat, sock) if sock is self._shared else sock, _REPLY, [(host, port)])
        self._roster.sight(card.peer, (host, card.port))

    def _may_hear(self, host: str) -> bool:
        """The shared socket hears every interface, chosen or not."""
        return not self._interfaces.restricted or any(each.is_beside(host) for each in self._seats)


def _share_port(sock: socket.socket) -> None:
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    if hasattr(socket, "SO_REUSEPORT"):
        sockets.try_option(sock, socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
    sock.bind(("", PORT))


def _take_seat(sock: socket.socket, interface: Interface) -> None:
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_BROADCAST, 1)
    if interface.network.is_link_local:
        sockets.pin(sock, interface)
    for port in SEATS:
        with contextlib.suppress(OSError):
            sock.bind((interface.host, port))
            return
    sock.bind((interface.host, 0))  # With no seat left we can still call the others.
