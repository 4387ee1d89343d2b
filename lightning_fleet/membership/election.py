"""Who leads, and which members form the next view. Messages in, messages out, time as an argument.

The most senior member in reach leads, and declares a view of those that all hear each other. Views need
no vote, because nothing rests on their being right: a collective completes only among members that hold
the same view, and the journal decides whose state counts.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Collection
from itertools import combinations

from msgspec.structs import replace

from lightning_fleet.config.settings import MAX_NODES
from lightning_fleet.membership.gossip import HEARTBEAT_SECONDS, Liveness
from lightning_fleet.membership.journal import Journal
from lightning_fleet.membership.messages import (
    Goodbye,
    Heartbeat,
    Message,
    Phase,
    Probe,
    Profile,
    View,
    Vouch,
)
from lightning_fleet.net import PeerId

QUIET_SECONDS = 2.5  # without `nodes`, the fleet starts when nobody new has come for this long
_ASTRAY_AFTER = 2.0
_MERGE_SECONDS = 1.5

Outgoing = list[tuple[PeerId, Message]]


class Membership:
    """One process's opinion of the fleet."""

    def __init__(self, me: PeerId, profile: Profile, now: float) -> None:
        self.me = me
        self.profile = profile
        self.phase = Phase.FORMING
        self.view: View | None = None
        self.first_view: View | None = None
        self.progress = 0
        self.late = 0  # machines that the first view does not wait for
        self.journal: Journal | None = None
        self.peers: dict[PeerId, Heartbeat] = {}
        self.heard_of: set[PeerId] = set()  # as members, though perhaps never in reach
        self.departed: dict[PeerId, Goodbye] = {}
        self.launchers: set[PeerId] = set()  # whose leaving is no news
        self.reachable: frozenset[PeerId] = frozenset()
        self.liveness = Liveness()
        self._arrival = 0 if profile.founder else 1
        self._follows = me
        self._view_number = 0
        self._departures_in_view = 0
        self._shortfall: tuple[View, frozenset[PeerId]] | None = None
        self._astray_since: dict[PeerId, float] = {}
        self._early_since: dict[PeerId, float] = {}
        self._left_behind_at = -math.inf
        self._last_newcomer = now
        self._next_heartbeat = now
        self._announced: object = None

    def receive(self, peer: PeerId, message: Message, now: float) -> Outgoing:
        """Take in a message. Its consequences follow at the next `tick`."""
        self.liveness.advance(now)
        if peer in self.departed:
            return []
        match message:
            case Heartbeat():
                if peer not in self.peers:
                    self._last_newcomer = now
                if message.profile.launcher:
                    self.launchers.add(peer)
                self.peers[peer] = message
                self.heard_of.update(message.view.members if message.view else ())
                self.liveness.heard(peer, now)
            case Probe():
                vouch = self.liveness.answer(message, now)
                return [(peer, vouch)] if vouch else []
            case Vouch():
                self.liveness.vouched(message, now)
            case Goodbye():
                self.departed[peer] = message
                self.lost(peer)
        return []

    def is_news(self, peer: PeerId, message: Message) -> bool:
        """Whether it is worth a `tick` at once. Most heartbeats only say that the peer has got on."""
        if not isinstance(message, Heartbeat) or peer not in self.reachable or peer not in self.peers:
            return True
        return replace(message, progress=self.peers[peer].progress) != self.peers[peer]

    def lost(self, peer: PeerId) -> None:
        """The peer's process has ended, so there is no silence to wait out."""
        self.liveness.forget(peer)
        self.peers.pop(peer, None)
        self._astray_since.pop(peer, None)
        self._early_since.pop(peer, None)

    def start_looking(self, now: float) -> None:
        """Until now nobody could have answered, so that was not quiet."""
        self._last_newcomer = now

    def stand_by(self) -> None:
        self.phase, self.view = Phase.STANDBY, None

    def get_ready(self) -> None:
        """Ask for a place in the view, behind those already there, so that ranks stay as they are.

        Only the founder takes its old place, because scripts save on rank 0 and its user expects the result.
        """
        if self.phase is Phase.STANDBY:
            if not self.profile.founder:
                self._arrival = 1 + max([self._arrival, *(peer.arrival for peer in self.peers.values())])
            self.phase = Phase.READY

    def outsiders(self) -> tuple[list[PeerId], list[PeerId]]:
        return list(self.departed), self.in_phase(Phase.STANDBY)

    def note_shortfall(self, view: View, waiting: Collection[PeerId]) -> None:
        """`view` has no quorum, although those in `waiting` were counted."""
        self._shortfall = view, frozenset(waiting)

    def note_journal(self, journal: Journal) -> None:
        self.journal = journal

    def tick(self, now: float) -> Outgoing:
        self.liveness.advance(now)
        self.reachable = self.liveness.reachable(now)
        if self.phase is Phase.FORMING:
            self._form(now)
        if self.phase is Phase.READY and not self.profile.fixed:
            self._keep_view(now)
        return self._announce(now)

    def in_phase(self, phase: Phase) -> list[PeerId]:
        """Reachable peers of our kind of fleet in `phase`, the most senior first."""
        found = (
            peer
            for peer, heartbeat in self.peers.items()
            if peer in self.reachable
            and heartbeat.phase is phase
            and heartbeat.profile.kind == self.profile.kind
        )
        return sorted(found, key=self._seniority)

    def scripts(self) -> list[Profile]:
        """Of the reachable peers that are not launchers, the most senior first."""
        peers = sorted(self.reachable & self.peers.keys(), key=self._seniority)
        return [self.peers[peer].profile for peer in peers if not self.peers[peer].profile.launcher]

    @property
    def wanted(self) -> int | None:
        """How many machines the first view needs: the most that any of them asks for, but the late."""
        profiles = [self.profile, *(self.peers[peer].profile for peer in self.in_phase(Phase.FORMING))]
        nodes = max((profile.nodes for profile in profiles if profile.nodes), default=None)
        return nodes and max(1, nodes - self.late)

    def _form(self, now: float) -> None:
        running = self.in_phase(Phase.READY)
        for view in (self.peers[peer].first_view for peer in running):
            if view is not None and self.me in view.members:
                return self._start(view)
        if (running and not self.profile.fixed) or (self.profile.launcher and self.scripts()):
            return self.stand_by()

        waiting = self.in_phase(Phase.FORMING)
        self._follows = min([self.me, *waiting], key=self._seniority)
        members = self._connected([peer for peer in waiting if self.peers[peer].follows == self.me])
        quiet = not running and now - self._last_newcomer >= QUIET_SECONDS
        is_enough = len(members) >= (self.wanted or self.profile.least)
        if self._follows == self.me and is_enough and (self.wanted or quiet) and not self.profile.guest:
            self._start(View(1, members))
        return None

    def _start(self, view: View) -> None:
        self.first_view = view
        self._install(view)

    def _keep_view(self, now: float) -> None:
        if self.view and self.view.leader in self.in_phase(Phase.FORMING):
            return  # we heard of the first view from another member, and its leader's word is on its way
        candidates = [peer for peer in self.in_phase(Phase.READY) if not self._is_astray(peer, now)]
        self._follows = min([self.me, *candidates], key=self._seniority)
        if self._follows == self.me:
            self._lead(candidates, now)
            return
        declared = self.peers[self._follows].view
        if declared is not None and declared.leader == self._follows and declared.number > self._view_number:
            if self.me in declared.members:
                self._install(declared)
            elif self.view and not set(self.view.members).isdisjoint(declared.members):
                self.view = None  # one that is still whole is kept, so that the leader takes it in whole

    def _lead(self, candidates: list[PeerId], now: float) -> None:
        current = self.view.members if self.view else ()
        # A member may not yet have heard of its first view, or of the old leader's death.
        unaware = [peer for peer in self.in_phase(Phase.FORMING) if peer in current]
        moved = self._moved_on()
        ours = set(current).difference(moved)
        willing = [
            peer
            for peer in candidates
            if peer in ours
            or (self.peers[peer].follows == self.me and self.peers[peer].view_number >= moved.get(peer, 0))
        ]
        members = self._connected(willing + unaware)
        members = tuple(peer for peer in members if peer in ours or not self._is_early(peer, members, now))
        if any(moved[peer] >= self._view_number for peer in current if peer in moved):
            self.view, self._left_behind_at = None, now
        if now - self._left_behind_at < _ASTRAY_AFTER and set(moved).intersection(candidates) - set(members):
            return  # they are on their way back, and a view without them would start a second history
        heartbeats = [self.peers[peer] for peer in members[1:]]
        outbid = any(
            beat.follows == self.me and beat.view != self.view and beat.view_number >= self._view_number
            for beat in heartbeats
        )
        if members != current or outbid or self._may_have_gained_a_quorum():
            highest = max([self._view_number, *(beat.view_number for beat in self.peers.values())])
            self._install(View(highest + 1, members))

    def _may_have_gained_a_quorum(self) -> bool:
        """From outside the view, by a goodbye or a machine that stands by. Only a new view would find out."""
        if self._shortfall is None or self._shortfall[0] != self.view:
            return False
        return len(self.departed) > self._departures_in_view or not self._shortfall[1].issuperset(
            self.outsiders()[1]
        )

    def _moved_on(self) -> dict[PeerId, int]:
        """Those last known to be in a view without us, as our members are when we wake up, and its number.

        Word of it may come from another member first, while the peer's own heartbeat is still the old one.
        """
        views = filter(None, {self.peers[peer].view for peer in self.reachable})
        return {
            peer: view.number
            for view in sorted(views, key=lambda view: view.number)
            if self.me not in view.members
            for peer in view.members
            if peer in self.peers and view.number >= self.peers[peer].view_number
        }

    def _is_early(self, peer: PeerId, members: tuple[PeerId, ...], now: float) -> bool:
        """Whether taking the peer now would break up its own view, whose other members are on their way."""
        beat = self.peers.get(peer)
        if beat and beat.view and beat.hears.intersection(beat.view.members).difference(members):
            return now - self._early_since.setdefault(peer, now) < _MERGE_SECONDS
        self._early_since.pop(peer, None)
        return False

    def _is_astray(self, peer: PeerId, now: float) -> bool:
        """Whether the peer keeps not hearing us, or following a leader that we cannot talk with."""
        leader = self.peers[peer].follows
        if self._talks_with(peer) and (leader == self.me or self._talks_with(leader)):
            self._astray_since.pop(peer, None)
            return False
        return now - self._astray_since.setdefault(peer, now) > _ASTRAY_AFTER

    def _talks_with(self, peer: PeerId) -> bool:
        return peer in self.reachable and self.me in self.peers[peer].hears

    def _connected(self, peers: list[PeerId]) -> tuple[PeerId, ...]:
        """Us and as many of `peers` as all hear each other. The worst connected go, and newcomers first."""
        hears = {peer: self.peers[peer].hears for peer in peers if self._talks_with(peer)}
        current = self.view.members if self.view else ()
        while broken := Counter(
            peer
            for a, b in combinations(hears, 2)
            if a not in hears[b] or b not in hears[a]
            for peer in (a, b)
        ):
            del hears[
                max(broken, key=lambda peer: (broken[peer], peer not in current, self._seniority(peer)))
            ]
        return (self.me, *sorted(hears, key=self._seniority))[:MAX_NODES]

    def _seniority(self, peer: PeerId) -> tuple[int, str, PeerId]:
        if peer == self.me:
            return self._arrival, self.profile.name, peer
        return self.peers[peer].arrival, self.peers[peer].profile.name, peer

    def _install(self, view: View) -> None:
        self.phase, self.view, self._view_number, self._follows = Phase.READY, view, view.number, view.leader
        self._departures_in_view = len(self.departed)

    def _announce(self, now: float) -> Outgoing:
        """Heartbeats when they are due, and at once when there is news."""
        news = (self.phase, self._follows, self.reachable, self.view)
        due = now >= self._next_heartbeat
        if not due and news == self._announced:
            return []
        self._announced, self._next_heartbeat = news, now + HEARTBEAT_SECONDS
        heartbeat = self.heartbeat()
        return [*((peer, heartbeat) for peer in self.peers), *self.liveness.probes(now)]

    def heartbeat(self) -> Heartbeat:
        return Heartbeat(
            profile=self.profile,
            phase=self.phase,
            arrival=self._arrival,
            follows=self._follows,
            hears=self.reachable,
            view=self.view,
            view_number=self._view_number,
            progress=self.progress,
            first_view=None if self.progress else self.first_view,
        )
