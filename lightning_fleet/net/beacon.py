"""Discovery by UDP, for loopback and for networks that drop multicast.

Every process on a host shares `PORT`, which receives broadcasts. A datagram sent to one address reaches
only one socket, and macOS cannot broadcast on loopback, so each process also takes one of `SEATS` on
each of its addresses. It sends from there and is answered there. IPv6 has no broadcast, but a group that
every machine on a link is in.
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
_ALL_NODES = "ff02::1"
_ANY_IPV4, _ANY_IPV6 = "0.0.0.0", "::"


class Beacon:
    def __init__(self, card: Card, interfaces: Interfaces, roster: Roster, problems: Problems) -> None:
        self._card = card
        self._interfaces = interfaces
        self._roster = roster
        self._thread = roster.thread
        self._problems = problems
        self._shared: dict[str, socket.socket] = {}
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
            elif interface.is_ipv6:
                self._send(sock, _CALL, [(interface.scoped(_ALL_NODES), PORT)])
            elif interface.network.prefixlen < 31:
                self._send(sock, _CALL, [(str(interface.network.broadcast_address), PORT)])

    def ask(self, host: str) -> None:
        """Ask the processes on `host` for their ports."""
        for route in self._interfaces.routes(host):
            target = route.scoped(host) if route else host
            if (sock := self._seats[route] if route in self._seats else self._socket_for(target)) is not None:
                self._send(sock, _CALL, [(target, port) for port in (PORT, *SEATS[:_SEATS_ASKED])])

    def close(self) -> None:
        for sock in [*self._shared.values(), *self._seats.values()]:
            self._close(sock)
        self._shared, self._seats = {}, {}

    def _open_sockets(self) -> None:
        for interface in self._seats.keys() - self._interfaces.chosen:
            self._close(self._seats.pop(interface))
        for interface in self._interfaces.chosen:
            if interface not in self._seats and (sock := self._open(interface.host, interface)):
                self._seats[interface] = sock
        wanted = {
            _ANY_IPV4: not self._interfaces.only_loopback,
            _ANY_IPV6: bool(self._interfaces.ipv6_scopes),
        }
        for host, is_wanted in wanted.items():
            if is_wanted and host not in self._shared and (sock := self._open(host)):
                self._shared[host] = sock

    def _open(self, host: str, interface: Interface | None = None) -> socket.socket | None:
        with contextlib.ExitStack() as cleanup:
            try:
                sock = cleanup.enter_context(sockets.create(socket.SOCK_DGRAM, host))
                if interface is None:
                    _share_port(sock, host)
                else:
                    _take_seat(sock, interface)
            except OSError as error:
                self._problems.cannot_listen((host if interface else "UDP", PORT), error)
                return None
            cleanup.pop_all()
        self._thread.loop.add_reader(sock.fileno(), self._thread.guard, self._receive, sock)
        return sock

    def _close(self, sock: socket.socket) -> None:
        self._thread.loop.remove_reader(sock.fileno())
        sock.close()

    def _socket_for(self, host: str) -> socket.socket | None:
        """The seat on the network of `host`, if there is one."""
        scope = host.partition("%")[2]
        beside = (
            sock
            for each, sock in self._seats.items()
            if each.is_beside(host) and scope in ("", each.name, str(each.scope))
        )
        return next(beside, self._shared.get(_ANY_IPV6 if ":" in host else _ANY_IPV4))

    def _send(self, sock: socket.socket, kind: bytes, addresses: Iterable[Address]) -> None:
        datagram = kind + self._card.encode()
        for address in addresses:
            try:
                sock.sendto(datagram, sockets.with_scope(address))
            except OSError as error:  # The next announcement is the retry.
                self._problems.cannot_send(error, self._interfaces.external)

    def _receive(self, sock: socket.socket) -> None:
        try:
            datagram, (host, port, *ipv6) = sock.recvfrom(2048)
            card = Card.decode(datagram[1:])
        except (OSError, ProtocolError):  # Windows reports here that an earlier datagram found no listener.
            return
        scope = ipv6[1] if ipv6 else 0
        if card.number != self._card.number or not card.port or not self._may_hear(host, scope):
            return
        if datagram.startswith(_CALL) and not self._roster.is_reachable(card.peer):
            caller = f"{host}%{scope}" if scope else host
            seat = self._socket_for(caller) if sock in self._shared.values() else None
            self._send(seat or sock, _REPLY, [(caller, port)])
        self._roster.sight(card.peer, (host, card.port))

    def _may_hear(self, host: str, scope: int) -> bool:
        """The shared sockets hear every interface, chosen or not."""
        if scope:
            return scope in self._interfaces.ipv6_scopes
        return not self._interfaces.restricted or any(each.is_beside(host) for each in self._seats)


def _share_port(sock: socket.socket, host: str) -> None:
    if sock.family == socket.AF_INET6:
        sock.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 1)
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    if hasattr(socket, "SO_REUSEPORT"):
        sockets.try_option(sock, socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
    sock.bind((host, PORT))


def _take_seat(sock: socket.socket, interface: Interface) -> None:
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_BROADCAST, 1)
    if interface.network.is_link_local:
        sockets.pin(sock, interface)
    host = interface.scoped(interface.host)
    for port in SEATS:
        with contextlib.suppress(OSError):
            sock.bind(sockets.with_scope((host, port)))
            return
    sock.bind(sockets.with_scope((host, 0)))  # With no seat left we can still call the others.
