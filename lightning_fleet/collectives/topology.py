"""The order of the ring, from the rates between its members."""

from __future__ import annotations

import itertools
import struct
from collections.abc import Mapping, Sequence

from lightning_fleet.collectives.group import Group
from lightning_fleet.errors import ProtocolError

Rates = Mapping[tuple[int, int], float]
"""Bytes per second between two ranks, lower rank first. Pairs that were not measured are left out."""


def share_rates(group: Group, mine: Sequence[float | None]) -> Rates:
    """Every member gives its rate to each rank, and all get the same table."""
    row = struct.Struct(f"<{group.size}Q")
    rates: dict[tuple[int, int], float] = {}
    for rank, blob in enumerate(group.exchange("rates", row.pack(*(int(rate or 0) for rate in mine)))):
        if len(blob) != row.size:
            raise ProtocolError(f"{group.name(rank)} sent link rates for a fleet of another size.")
        for other, rate in enumerate(row.unpack(blob.data)):
            if rate and other != rank:
                rates.setdefault(_pair(rank, other), rate)
    return rates


def order_ring(ranks: Sequence[int], rates: Rates) -> tuple[int, ...]:
    """Indices into `ranks`, in an order whose links take little time in sum. A heuristic.

    A pair that was not measured has only the network that all share, so it counts as the slowest.
    """
    size = len(ranks)
    known = {
        (a, b): rates[pair]
        for a, b in itertools.combinations(range(size), 2)
        if (pair := _pair(ranks[a], ranks[b])) in rates
    }
    if size <= 3 or not known:
        return tuple(range(size))
    unmeasured = min(known.values()) / 2

    def cost(a: int, b: int) -> int:
        return int(1e15 / known.get(_pair(a, b), unmeasured))

    # Join chains by their fastest links first, then undo the crossings that greed has left.
    chains = {index: [index] for index in range(size)}  # By each of their ends.
    ring = [0]
    for a, b in sorted(itertools.combinations(range(size), 2), key=lambda pair: cost(*pair)):
        if a in chains and b in chains and chains[a] is not chains[b]:
            left, right = chains.pop(a), chains.pop(b)
            ring = (left if left[-1] == a else left[::-1]) + (right if right[0] == b else right[::-1])
            chains[ring[0]] = chains[ring[-1]] = ring
    improved = True
    while improved:
        improved = False
        for start, stop in itertools.combinations(range(1, size), 2):
            before, first, last, after = ring[start - 1], ring[start], ring[stop], ring[(stop + 1) % size]
            if cost(before, last) + cost(first, after) < cost(before, first) + cost(last, after):
                ring[start : stop + 1] = reversed(ring[start : stop + 1])
                improved = True
    return tuple(ring)


def _pair(a: int, b: int) -> tuple[int, int]:
    return min(a, b), max(a, b)
