"""Splitting a batch by weight."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence

from lightning_fleet.net import PeerId

Shares = Mapping[PeerId, float]


def apportion(total: int, weights: Sequence[float], least: int = 1) -> list[int]:
    """Whole numbers in proportion to `weights` that add up to `total`: each `least` or more, or else zero.

    As many as can get something; where that is not all, the heaviest do.
    """
    heaviest = sorted((i for i, weight in enumerate(weights) if weight > 0), key=lambda i: -weights[i])
    takers = heaviest[: max(1, total // least)]
    scale = total / math.fsum(weights[i] for i in takers)
    counts = [0] * len(weights)
    for i in takers:
        counts[i] = max(int(weights[i] * scale), min(least, total))

    def surplus(i: int) -> float:
        return counts[i] - weights[i] * scale

    for _ in range(total - sum(counts)):
        counts[min(takers, key=surplus)] += 1
    for _ in range(sum(counts) - total):
        counts[max((i for i in takers if counts[i] > least), key=surplus)] -= 1
    return counts


def apportion_within(
    total: int, weights: Sequence[float], limits: Sequence[float], least: int = 1
) -> list[int]:
    """`apportion`, with none above its limit. If the limits add up to less than `total`, so does this."""
    if len(weights) == 1:
        return [int(min(total, limits[0]))]
    counts = apportion(total, weights, least)
    full = {i: int(limit) for i, limit in enumerate(limits) if counts[i] > limit}
    rest = [0.0 if i in full else weight for i, weight in enumerate(weights)]
    if full and any(rest):
        counts = apportion_within(total - sum(full.values()), rest, limits, least)
    return [full.get(i, count) for i, count in enumerate(counts)]


def for_members(shares: Shares, members: Iterable[PeerId]) -> dict[PeerId, float]:
    """`shares` among `members`, where a new one starts with the average."""
    usual = math.fsum(shares.values()) / len(shares) if shares else 1.0
    return {member: shares.get(member, usual) for member in members}
