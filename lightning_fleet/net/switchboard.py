"""Dialling and answering, up to the point where a link adopts the connection."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import AsyncIterator, Iterator
from typing import Protocol

from lightning_fleet.errors import ProtocolError
from lightning_fleet.net import frames, probe, sockets
from lightning_fleet.net.identity import Card
from lightning_fleet.net.interfaces import Interface, Interfaces
from lightning_fleet.net.leads import Lead, Leads
from lightning_fleet.net.link import Link, State
from lightning_fleet.net.loop import LoopThread
from lightning_fleet.net.pairing import Gate, TooManyGuesses, WrongWords, read_card
from lightning_fleet.net.paths import Route
from lightning_fleet.net.problems import Problems
from lightning_fleet.net.sockets import Stream
from lightning_fleet.net.types import Address, Lane, PeerId

GREETING_SECONDS = 3.0
HANDSHAKE_SECONDS = 10.0
MAX_REDIALS = 192  # With links and handshakes, within the 512 sockets that Windows can watch.
_KNOCK_SECONDS = 1.5
_UNFINISHED = "it did not finish its handshake"
_FAILURES = (OSError, ProtocolError, WrongWords, TooManyGuesses)


class Directory(Protocol):
    def link_for(self, card: Card) -> Link: ...
    def is_reachable(self, peer: PeerId) -> bool: ...
    def has_ended(self, peer: PeerId) -> bool: ...


class Switchboard:
    """A failed attempt is normal here: it is noted if it says something, and tried again later."""

    def __init__(
        self,
        gate: Gate,
        interfaces: Interfaces,
        thread: LoopThread,
        problems: Problems,
        directory: Directory,
    ) -> None:
        self._gate = gate
        self._card = gate.card
        self._interfaces = interfaces
        self._thread = thread
        self._problems = problems
        self._directory = directory
        self._redials: dict[asyncio.Task[None], tuple[Address, Interface | None]] = {}

    async def answer(self, stream: Stream) -> None:
        with contextlib.suppress(*_FAILURES):
            async with asyncio.timeout(HANDSHAKE_SECONDS):
                theirs = await read_card(stream)
                await stream.write(self._card.encode())
                if self._is_compatible(theirs, stream.host):
                    with self._noting_refusals(theirs, stream.host):
                        link = self._directory.link_for(await self._gate.admit(stream, theirs))
                    await self._settle(stream, link, None)

    def redial(self, link: Link, lane: Lane) -> None:
        """Try every address at once; the first to get through wins."""
        for address in link.addresses:
            for route in self._interfaces.routes(address[0]):
                # Attempts at a dead address pile up, so repeats get only half of the room.
                is_repeat = (address, route) in self._redials.values()
                if len(self._redials) < (MAX_REDIALS // 2 if is_repeat else MAX_REDIALS):
                    task = self._thread.spawn(self._redial(link, lane, address, route))
                    self._redials[task] = address, route
                    task.add_done_callback(self._redials.pop)

    async def follow(self, lead: Lead, leads: Leads) -> None:
        """Find out who is at an address, and link to it if it is one of ours."""
        routes = self._interfaces.routes(lead.address[0])
        await asyncio.gather(*(self._follow(lead, leads, route) for route in routes))
        leads.finish(lead, self._thread.now)

    async def knock(self, link: Link, host: str, route: Interface) -> bool:
        """Whether the peer seems to answer on one path."""
        with contextlib.suppress(*_FAILURES):
            async with (
                asyncio.timeout(_KNOCK_SECONDS),
                self._call((host, link.card.port), route) as (_, card),
            ):
                return card.peer == link.peer
        return False

    async def measure(self, link: Link, host: str, route: Interface) -> float | None:
        """One path's bytes per second. For the lower id."""
        with contextlib.suppress(*_FAILURES):
            async with self._call_again(link, host, route) as stream:
                return await probe.measure(stream)
        return None

    async def move(self, link: Link, host: str, route: Interface) -> bool:
        """Put the data lane on one path. For the lower id."""
        with contextlib.suppress(*_FAILURES):
            async with self._call_again(link, host, route) as stream:
                await self._settle(stream, link, "data")
                return True
        return False

    @contextlib.asynccontextmanager
    async def _call_again(self, link: Link, host: str, route: Interface) -> AsyncIterator[Stream]:
        async with self._call((host, link.card.port), route) as (stream, theirs):
            if theirs.peer != link.peer:
                raise ConnectionRefusedError("another process answered")
            await self._gate.enter(stream, theirs)
            yield stream

    async def _redial(self, link: Link, lane: Lane, address: Address, route: Interface | None) -> None:
        try:
            async with self._call(address, route) as (stream, theirs):
                if theirs.peer != link.peer:
                    link.note_refused(address[0])
                elif link.needs(lane):
                    await self._enter(stream, theirs, address, lane)
        except ConnectionRefusedError:
            link.note_refused(address[0])
        except _FAILURES:
            pass

    async def _follow(self, lead: Lead, leads: Leads, route: Interface | None) -> None:
        try:
            async with self._call(lead.address, route) as (stream, theirs):
                lead.peer = theirs.peer
                self._problems.resolve(lead.address)
                if theirs.number != self._card.number and lead.configured:
                    self._problems.wrong_number(theirs, lead.address)
                if not self._is_compatible(theirs, stream.host):
                    leads.reject(lead, self._thread.now)
                elif not leads.is_rejected(lead, self._thread.now):
                    await self._enter(stream, theirs, lead.address, "control")
        except WrongWords:
            leads.reject(lead, self._thread.now)
        except TooManyGuesses:
            pass
        except (OSError, ProtocolError) as error:
            # An announcement outlives a killed process, so a refusal there is not worth a report.
            telling = lead.configured or isinstance(error, TimeoutError)
            if telling and not (lead.peer and self._directory.is_reachable(lead.peer)):
                self._problems.unreachable(lead.address, error)

    @contextlib.asynccontextmanager
    async def _call(self, address: Address, route: Interface | None) -> AsyncIterator[tuple[Stream, Card]]:
        """Connect and swap cards. The deadline covers the caller's block too."""
        async with asyncio.timeout(GREETING_SECONDS) as deadline:
            try:
                sock = await sockets.connect(address, route)
            except OSError as error:
                self._problems.cannot_send(error, self._interfaces.external)
                raise
            with contextlib.closing(Stream(sock, address[0])) as stream:
                await stream.write(self._card.encode())
                theirs = await read_card(stream)
                if not deadline.expired():
                    deadline.reschedule(self._thread.loop.time() + HANDSHAKE_SECONDS)
                yield stream, theirs

    async def _enter(self, stream: Stream, theirs: Card, address: Address, lane: Lane) -> None:
        with self._noting_refusals(theirs, stream.host):
            link = self._directory.link_for(await self._gate.enter(stream, theirs))
        link.note_reached(address)
        if link.needs(lane):
            await self._settle(stream, link, lane)

    def _is_compatible(self, theirs: Card, host: str) -> bool:
        if theirs.number != self._card.number or theirs.peer == self._card.peer:
            return False
        if self._directory.has_ended(theirs.peer):
            return False
        if theirs.version != self._card.version:
            self._problems.wrong_version(theirs, host, self._card.version)
        return theirs.version == self._card.version

    @contextlib.contextmanager
    def _noting_refusals(self, theirs: Card, host: str) -> Iterator[None]:
        try:
            yield
        except WrongWords:
            self._problems.wrong_words(theirs, host)
            raise
        except TooManyGuesses:
            self._problems.too_many_guesses(host)
            raise

    async def _settle(self, stream: Stream, link: Link, dialled_for: Lane | None) -> None:
        """Both sides may have dialled, on several addresses. The lower id picks, and numbers its picks."""
        deciding = self._card.peer < link.peer
        decision = await (_decide if deciding else _hear_decision)(stream, link, dialled_for)
        if (
            decision
            and decision.generation > link.generation(decision.lane)
            and link.state is not State.ENDED
        ):
            route = Route(stream.local_host, stream.host)
            self._thread.guard(link.adopt, stream.detach(), route, decision, deciding)


async def _decide(stream: Stream, link: Link, lane: Lane | None) -> frames.Adopt | None:
    if lane is None:
        if not isinstance(request := await _read_header(stream), frames.Request):
            raise ProtocolError(_UNFINISHED)
        lane = request.lane
        if request.generation != link.generation(lane) and not link.needs(lane):
            return None  # The connection that it wants replaced has been replaced already.
    return frames.Adopt(lane, link.generation(lane) + 1)


async def _hear_decision(stream: Stream, link: Link, lane: Lane | None) -> frames.Adopt | None:
    if lane is not None:
        await stream.write(b"".join(frames.encode(frames.Request(lane, link.generation(lane)))))
    match await _read_header(stream):
        case frames.Adopt() as decision:
            return decision
        case frames.Probe():
            await probe.absorb(stream)
            return None
    raise ProtocolError(_UNFINISHED)


async def _read_header(stream: Stream) -> frames.Header:
    size, _ = frames.decode_prefix(await stream.read(frames.PREFIX.size))
    return frames.decode_header(await stream.read(size))
