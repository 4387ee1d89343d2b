"""The probe for macOS's Local Network permission, which only a packet from this process can test."""

from __future__ import annotations

import errno
import socket
from collections.abc import Collection

from lightning_fleet.net.interfaces import Interface

_MDNS_PORT = 5353
_EMPTY_QUERY = bytes(12)


def probe(interface: Interface) -> OSError | None:
    """Send one multicast datagram through `interface`. Returns the system's refusal, if any."""
    try:
        with socket.socket(interface.family, socket.SOCK_DGRAM) as sock:
            sock.setblocking(False)
            if interface.is_ipv6:
                sock.sendto(_EMPTY_QUERY, ("ff02::fb", _MDNS_PORT, 0, interface.scope))
            else:
                sock.setsockopt(socket.IPPROTO_IP, socket.IP_MULTICAST_IF, socket.inet_aton(interface.host))
                sock.sendto(_EMPTY_QUERY, ("224.0.0.251", _MDNS_PORT))
    except OSError as error:
        return error
    return None


def is_denied(probes: Collection[OSError | None]) -> bool:
    """The permission is the whole process's, so one datagram that left clears it of blame."""
    return None not in probes and any(map(may_be_denial, filter(None, probes)))


def may_be_denial(error: OSError) -> bool:
    """A denial gives this error, but so do a sleeping peer and a network that has no IPv6."""
    return error.errno == errno.EHOSTUNREACH
