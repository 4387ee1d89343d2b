"""Addresses where an unpaired process may be listening, and when to try each. No I/O here."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

from lightning_fleet.net.types import Address, PeerId

MAX_LEADS = 256
MAX_DIALS = 32
REJECTION_SECONDS = 600.0
_FIRST_RETRY_SECONDS, _LAST_RETRY_SECONDS = 0.2, 1.0


@dataclass
class Lead:
    address: Address
    peer: PeerId | None
    """Who is thought to be there."""
    configured: bool
    due_at: float
    expires_at: float
    retry_seconds: float = _FIRST_RETRY_SECONDS


class Leads:
    def __init__(self) -> None:
        self._leads: dict[Address, Lead] = {}
        self._rejected: dict[tuple[PeerId | None, Address], float] = {}
        self._dialling = 0

    def add(self, address: Address, peer: PeerId | None, due_at: float, expires_at: float) -> None:
        """Without a `peer`, the address comes from the settings."""
        lead = self._leads.setdefault(address, Lead(address, peer, False, due_at, expires_at))
        lead.peer = peer or lead.peer
        lead.configured |= peer is None
        lead.expires_at = max(lead.expires_at, expires_at)
        if len(self._leads) > MAX_LEADS:
            del self._leads[min(self._leads.values(), key=lambda each: each.expires_at).address]

    def take_due(self, now: float, is_linked: Callable[[PeerId], bool]) -> list[Lead]:
        """The leads to dial now. Call `finish` for each when its attempt ends."""
        self._leads = {address: lead for address, lead in self._leads.items() if lead.expires_at > now}
        due = [
            lead
            for lead in self._leads.values()
            if lead.due_at <= now and not (lead.peer and is_linked(lead.peer))
            # A configured address is tried even so, because another process may take its place.
            if lead.configured or not self.is_rejected(lead, now)
        ]
        due = sorted(due, key=lambda lead: lead.due_at)[: MAX_DIALS - self._dialling]
        for lead in due:
            lead.due_at = math.inf
        self._dialling += len(due)
        return due

    def finish(self, lead: Lead, now: float) -> None:
        self._dialling -= 1
        lead.due_at = now + lead.retry_seconds
        lead.retry_seconds = min(2 * lead.retry_seconds, _LAST_RETRY_SECONDS)

    def reject(self, lead: Lead, now: float) -> None:
        """The process there is not one of ours. Its id alone is not barred: anyone can claim an id."""
        self._rejected[lead.peer, lead.address] = now + REJECTION_SECONDS
        if len(self._rejected) > MAX_LEADS:
            del self._rejected[next(iter(self._rejected))]

    def is_rejected(self, lead: Lead, now: float) -> bool:
        return self._rejected.get((lead.peer, lead.address), 0.0) > now
