"""Collective operations on numpy arrays, over one Group.

Every member makes the same calls in the same order, one at a time; `send` and `receive` stand outside
that order. Arrays that receive a result must be C-contiguous. Any array may change once the call returns.
"""

from lightning_fleet.collectives.direct import (
    all_gather,
    all_to_all,
    barrier,
    gather,
    reduce_scatter,
    scatter,
)
from lightning_fleet.collectives.group import Group
from lightning_fleet.collectives.point_to_point import receive, send
from lightning_fleet.collectives.reduction import OPS, combine
from lightning_fleet.collectives.ring import all_reduce, broadcast, reduce
from lightning_fleet.collectives.topology import order_ring, share_rates

__all__ = [
    "OPS",
    "Group",
    "all_gather",
    "all_reduce",
    "all_to_all",
    "barrier",
    "broadcast",
    "combine",
    "gather",
    "order_ring",
    "receive",
    "reduce",
    "reduce_scatter",
    "scatter",
    "send",
    "share_rates",
]
