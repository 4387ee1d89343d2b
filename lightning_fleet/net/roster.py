"""The links and leads of one mesh: who is known, who is told about whom, and who is dialled next."""

from __future__ import annotations

import ipaddress
import logging
from collections.abc import Iterable
from typing import Protocol

from lightning_fleet.errors import ProtocolError
from lightning_fleet.net import frames
from lightning_fleet.net.channel import Mailroom
from lightning_fleet.net.connection import Traffic
from lightning_fleet.net.identity import Card
from lightning_fleet.net.interfaces import Interfaces, is_loopback
from lightning_fleet.net.leads import Leads
from lightning_fleet.net.link import MAX_ADDRESSES, Link, State
from lightning_fleet.net.loop import LoopThread
from lightning_fleet.net.pairing import Gate
from lightning_fleet.net.pathfinder import Pathfinder
from lightning_fleet.net.paths import Route
from lightning_fleet.net.problems import Problems
from lightning_fleet.net.switchboard import Switchboard
from lightning_fleet.net.types import Address, Lane, PeerId

_HEAD_START_SECONDS = 0.15  # For the lower id, so that two that see each other seldom pair twice.
_SIGHTING_SECONDS = 5.0
_INTRODUCTION_SECONDS = 60.0
logger = logging.getLogger("lightning_fleet")


class MeshListener(Protocol):
    """Called on the mesh's thread, so it must be quick. An exception ends the mesh."""

    def on_linked(self, peer: PeerId) -> None:
        """A link came up, or came back."""

    def on_signal(self, peer: PeerId, payload: bytes) -> None: ...

    def on_gone(self, peer: PeerId) -> None:
        """Its process has evidently ended."""

    def on_tick(self) -> None:
        """Every tenth of a second."""


class Roster:
    """Lives on the mesh's thread. Other threads may read `links`, which is replaced but never changed."""

    def __init__(
        self,
        gate: Gate,
        interfaces: Interfaces,
        thread: LoopThread,
        mailroom: Mailroom,
        problems: Problems,
        listener: MeshListener,
        forget_seconds: float,
    ) -> None:
        self.thread = thread
        self.mailroom = mailroom
        self.forget_seconds = forget_seconds
        self.traffic = Traffic()
        self.links: dict[PeerId, Link] = {}
        self.switchboard = Switchboard(gate, interfaces, thread, problems, self)
        self.pathfinder = Pathfinder(gate.card.peer, interfaces, thread, self.switchboard)
        self._card = gate.card
        self._interfaces = interfaces
        self._problems = problems
        self._listener: MeshListener | None = listener
        self._leads = Leads()

    def linked(self) -> list[Link]:
        return [link for link in self.links.values() if link.state is State.LINKED]

    def is_reachable(self, peer: PeerId) -> bool:
        """Whether there is no point in looking for `peer`."""
        link = self.links.get(peer)
        return peer == self._card.peer or (
            link is not None and link.state is State.LINKED and not link.needs("control")
        )

    def has_ended(self, peer: PeerId) -> bool:
        return peer in self.links and self.links[peer].state is State.ENDED

    def link_for(self, card: Card) -> Link:
        """`card` must have been confirmed by pairing."""
        if card.peer not in self.links:
            if self._listener is None:
                raise ConnectionAbortedError("this mesh is closing")
            self.links = {**self.links, card.peer: Link(card, self)}
        return self.links[card.peer]

    def sight(self, peer: PeerId | None, address: Address, seconds: float = _SIGHTING_SECONDS) -> None:
        """Someone says that `peer` listens at `address`; with no peer, the settings do."""
        now = self.thread.now
        link = self.links.get(peer) if peer else None
        if link is not None and link.state is not State.FORGOTTEN:
            link.hint(address)
        elif peer != self._card.peer:
            delay = _HEAD_START_SECONDS if peer is not None and peer < self._card.peer else 0.0
            self._leads.add(address, peer, now + delay, now + seconds)
            self._follow_leads()

    def tick(self) -> None:
        for link in self.links.values():
            link.tick()
        self._follow_leads()
        if self._listener is not None:
            for link in self.linked():
                self.pathfinder.tick(link)
            self._listener.on_tick()

    def addresses_changed(self) -> None:
        for link in self.linked():
            self._introduce_myself(link)
            link.hurry()

    def say_goodbye(self) -> None:
        self._listener = None
        for link in self.links.values():
            link.say_goodbye()

    def close(self) -> None:
        self._listener = None
        for link in self.links.values():
            link.end()

    # What links ask and report.

    def dial(self, link: Link, lane: Lane) -> None:
        self.switchboard.redial(link, lane)

    def on_linked(self, link: Link) -> None:
        logger.debug("Linked to %s at %s.", link.card.name, link.host)
        for subject in (link.peer, *link.addresses):
            self._problems.resolve(subject)
        self._introduce_myself(link)
        for other in self.linked():
            if other is not link:
                self._introduce(link, other.peer, other.addresses)
        if self._listener is not None:
            self.thread.guard(self._listener.on_linked, link.peer)

    def on_gone(self, link: Link) -> None:
        logger.debug("%s is gone: %s.", link.card.name, link.state.value)
        if self._listener is not None:
            self.thread.guard(self._listener.on_gone, link.peer)

    def on_signal(self, link: Link, payload: bytes) -> None:
        if self._listener is not None and link.state is State.LINKED:
            self.thread.guard(self._listener.on_signal, link.peer, payload)

    def on_whereabouts(self, link: Link, news: frames.Whereabouts) -> None:
        addresses = self._meaningful(link, map(_checked, news.addresses))
        if news.peer != link.peer:
            for address in addresses:
                self.sight(news.peer, address, _INTRODUCTION_SECONDS)
            return
        link.own_addresses = addresses
        for other in self.linked():
            if other is not link:
                self._introduce(other, link.peer, link.addresses)

    def on_choice(self, link: Link, choice: frames.Choice) -> None:
        self.pathfinder.on_choice(link, Route(choice.receiver, choice.sender), choice.bytes_per_second)

    def on_violation(self, link: Link, error: ProtocolError) -> None:
        self._problems.violation(link.card, error)

    def _follow_leads(self) -> None:
        if self._listener is not None:
            for lead in self._leads.take_due(self.thread.now, self.is_reachable):
                self.thread.spawn(self.switchboard.follow(lead, self._leads))

    def _introduce_myself(self, link: Link) -> None:
        addresses = [(interface.host, self._card.port) for interface in self._interfaces.chosen]
        self._introduce(link, self._card.peer, addresses)

    def _introduce(self, link: Link, peer: PeerId, addresses: Iterable[Address]) -> None:
        link.tell(frames.Whereabouts(peer, self._meaningful(link, addresses)))

    def _meaningful(self, link: Link, addresses: Iterable[Address]) -> tuple[Address, ...]:
        """A loopback address means something only on the same host, and an interface's name only here."""
        same_host = self._interfaces.is_mine(link.host or "0.0.0.0")
        unscoped = (each for each in addresses if "%" not in each[0])
        return tuple(each for each in unscoped if same_host or not is_loopback(each[0]))[:MAX_ADDRESSES]


def _checked(address: Address) -> Address:
    try:
        ipaddress.ip_address(address[0])
    except ValueError:
        raise ProtocolError("it sent an address that is not one") from None
    if not 0 < address[1] < 65536:
        raise ProtocolError("it sent a port that is not one")
    return address
