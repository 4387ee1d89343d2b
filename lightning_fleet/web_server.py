"""What the dashboard's server and the API's share."""

from __future__ import annotations

import ipaddress
import socket
from typing import TYPE_CHECKING

from lightning_fleet.errors import SettingsError
from lightning_fleet.settings import Endpoint

if TYPE_CHECKING:
    from aiohttp import web


def is_loopback(host: str) -> bool:
    try:
        return host.lower() == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


def listen(host: str, port: int) -> socket.socket:
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        raise SettingsError(
            f"Cannot listen on {Endpoint(host, port)}: {error.strerror}. Choose another --port or address."
        ) from None


def url(listener: socket.socket) -> str:
    return f"http://{Endpoint(*listener.getsockname()[:2])}"


def is_from_this_machine(request: web.Request) -> bool:
    """False for another site's page in a browser here, also when that site's name resolves to 127.0.0.1."""
    host = request.headers.get("Host", "")
    name = host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0]
    return is_loopback(name) and request.headers.get("Origin", f"http://{host}") == f"http://{host}"
