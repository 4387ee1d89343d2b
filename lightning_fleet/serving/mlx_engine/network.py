"""MLX's hostfile and environment, from what the fleet knows about its machines."""

from __future__ import annotations

import json
import socket
from collections.abc import Mapping, Sequence

from lightning_fleet import host
from lightning_fleet.errors import UnsupportedError
from lightning_fleet.net import Mesh, PeerId
from lightning_fleet.serving.messages import Network, Sockets


def own_sockets(mesh: Mesh) -> Sockets:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    addresses = {peer: path.local_address for peer in mesh.peers() if (path := mesh.path_to(peer))}
    rdma = host.read_rdma()
    return Sockets(addresses, port, rdma, (host.read_thunderbolt() or []) if rdma.ready else [])


def networks(members: Sequence[PeerId], sockets: Mapping[PeerId, Sockets]) -> list[Network]:
    """By rank. JACCL if every pair has a cable between two ports that are ready for RDMA, else the ring."""
    if len(members) == 1:
        return [Network("none", {}, {})]
    machines = [sockets[peer] for peer in members]
    # Each rank is dialled by the one before it.
    endpoints = [_endpoint(machine, members[rank - 1]) for rank, machine in enumerate(machines)]
    devices = [[None if near is far else _device(near, far) for far in machines] for near in machines]
    if all(row.count(None) == 1 for row in devices):
        backend, variables, files = (
            "jaccl",
            {"MLX_JACCL_COORDINATOR": endpoints[0]},
            {"MLX_IBV_DEVICES": json.dumps(devices)},
        )
    else:
        backend, variables, files = "ring", {}, {"MLX_HOSTFILE": json.dumps([[each] for each in endpoints])}
    contents = {name: text.encode() for name, text in files.items()}
    return [Network(backend, variables | {"MLX_RANK": str(rank)}, contents) for rank in range(len(members))]


def _endpoint(machine: Sockets, caller: PeerId) -> str:
    address = machine.addresses.get(caller, "")
    if not address or ":" in address:
        raise UnsupportedError(
            "MLX's links need an IPv4 path between neighbouring machines. Give each an address, or use "
            "--engine torch."
        )
    return f"{address}:{machine.port}"


def _device(near: Sockets, far: Sockets) -> str | None:
    far_ends = {cable.own_id for cable in far.cables}
    devices = (f"rdma_{cable.interface}" for cable in near.cables if cable.peer_id in far_ends)
    return next((device for device in devices if near.rdma.ready and device in near.rdma.devices), None)
