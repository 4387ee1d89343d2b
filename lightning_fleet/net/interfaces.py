"""Which of this machine's interfaces the mesh may use, and which one leads to an address."""

from __future__ import annotations

import ipaddress
import re
import socket
from collections.abc import Sequence
from dataclasses import dataclass

import psutil

# Tunnels, Apple's peer-to-peer radios, and the private sides of virtual machines and containers.
_NOT_SENSIBLE = re.compile(
    r"(gif|stf|anpi|ap|awdl|llw|p2p|XHC|vmnet|vboxnet|utun|tun|docker|virbr)\d+|bridge\d{3}|br-[0-9a-f]{12}"
    r"|vEthernet \((WSL.*|Default Switch|nat)\)|VMware Network Adapter VMnet\d+"
)
_LOOPBACK_NAMES = ("loopback", "lo", "lo0", "localhost", "127.0.0.1")


@dataclass(frozen=True)
class Interface:
    """One IPv4 address of this machine."""

    name: str
    host: str
    network: ipaddress.IPv4Network

    @property
    def is_loopback(self) -> bool:
        return self.network.is_loopback

    def is_beside(self, host: str) -> bool:
        return ipaddress.ip_address(host) in self.network


LOOPBACK = Interface("loopback", "127.0.0.1", ipaddress.IPv4Network("127.0.0.0/8"))


def is_loopback(host: str) -> bool:
    return ipaddress.ip_address(host).is_loopback


def scan() -> list[Interface]:
    """Every address on a running interface, loopback aside."""
    down = {name for name, status in psutil.net_if_stats().items() if not status.isup}
    return [
        Interface(name, entry.address, ipaddress.IPv4Network((entry.address, entry.netmask or 32), False))
        for name, entries in psutil.net_if_addrs().items()
        for entry in entries
        if name not in down and entry.family == socket.AF_INET
        if not is_loopback(entry.address) and entry.address != "0.0.0.0"  # which stands in during DHCP
    ]


class Interfaces:
    """The `interfaces` setting, applied to the addresses that the machine has now."""

    def __init__(self, choices: Sequence[str]) -> None:
        self._names = [choice for choice in choices if choice.lower() not in _LOOPBACK_NAMES]
        self._loopback = [LOOPBACK] if not choices or len(self._names) < len(choices) else []
        self._present: list[Interface] = []
        self.restricted = bool(choices)
        self.only_loopback = self.restricted and not self._names
        self.chosen = self._loopback

    def refresh(self) -> bool:
        """Look again; True if the chosen addresses have changed."""
        if self.only_loopback:
            return False
        try:
            self._present = scan()
        except (OSError, RuntimeError):  # An interface went away while it was read. The second is Windows'.
            return False
        before, self.chosen = self.chosen, [*filter(self._is_chosen, self._present), *self._loopback]
        return self.chosen != before

    @property
    def external(self) -> list[Interface]:
        return [interface for interface in self.chosen if not interface.is_loopback]

    def is_mine(self, host: str) -> bool:
        return is_loopback(host) or any(host == interface.host for interface in self._present)

    def name_of(self, host: str) -> str:
        """The interface that has this address of ours."""
        known = (each.name for each in (*self._present, LOOPBACK) if each.host == host)
        return next(known, "an unlisted interface")

    def routes(self, host: str) -> Sequence[Interface | None]:
        """The interfaces to try for `host`, if any may be used. `None` leaves it to the system."""
        address = ipaddress.ip_address(host)
        if address.is_multicast or address.is_unspecified:
            return []
        if address.is_loopback:
            return [None] if self._loopback else []
        if self.is_mine(host):
            return [None] if any(host == interface.host for interface in self.chosen) else []
        beside = [interface for interface in self.external if interface.is_beside(host)]
        if address.is_link_local and beside:
            return beside  # Every cable has this same network, and the routing table knows only one.
        if not self.restricted:
            return [None]
        return beside or (self.external if address.version == 4 else [])

    def problems(self) -> list[str]:
        found = {label for interface in self._present for label in (interface.name, interface.host)}
        usable = ", ".join([*(f"{each.name} ({each.host})" for each in self._present), "loopback"])
        if not self.restricted and not self.external:
            return ["This machine has no network address. Connect it to the same network as the others."]
        return [
            f"The interface {name!r} is not there or has no IPv4 address. Connect it, or set "
            f"MACFLEET_INTERFACES to one of: {usable}."
            for name in self._names
            if name not in found
        ]

    def _is_chosen(self, interface: Interface) -> bool:
        if self.restricted:
            return interface.name in self._names or interface.host in self._names
        return not _NOT_SENSIBLE.fullmatch(interface.name)
