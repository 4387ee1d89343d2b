"""Proof that replicas are equal, and the cure when they are not.

All machines apply the same gradients, but optimizers round differently on MPS, CUDA and CPUs.
"""

from __future__ import annotations

import hashlib
import zlib
from collections.abc import Sequence

import numpy as np
from msgspec import Struct

from lightning_fleet.collectives.group import Group
from lightning_fleet.net import Bytes
from lightning_fleet.training.job import Job, require_same
from lightning_fleet.training.replica import Variable
from lightning_fleet.training.rounds import Rounds, share
from lightning_fleet.training.transfer import decode, encode

SWEEP_STEPS = 64  # every value is compared at least this often
_LEAST_WINDOW = 1 << 16
_ROUNDING = 1e-4


class Fingerprint(Struct, frozen=True, array_like=True):
    checksum: int
    magnitude: float


def fingerprint(variables: Sequence[Variable], step: int) -> Fingerprint:
    """Of a window that moves on with each step."""
    total = sum(variable.size for variable in variables)
    window = max(_LEAST_WINDOW, -(-total // SWEEP_STEPS))
    start = step % max(1, -(-total // window)) * window
    checksum, magnitude = 0, 0.0
    for variable in variables:
        if -window < start < variable.size:
            values = variable.read(max(start, 0), start + window)
            checksum = zlib.crc32(values.view(np.uint8).data, checksum)
            magnitude += float(np.abs(values.astype(np.float32, copy=False)).sum())
        start -= variable.size
    return Fingerprint(checksum, magnitude)


def is_beyond_rounding(prints: Sequence[Fingerprint]) -> bool:
    magnitudes = [item.magnitude for item in prints]
    return max(magnitudes) - min(magnitudes) > _ROUNDING * max(magnitudes)


class _Inventory(Struct, frozen=True):
    sizes: Job
    digests: list[bytes]


def align(rounds: Rounds, variables: Sequence[Variable], *, to_leader: bool = False) -> int:
    """Make the variables equal to the majority's, or the leader's. Returns how many bytes differed."""

    def note(group: Group) -> bytes:
        if group.size == 1 and not rounds.donor.has_followers:
            return encode(_Inventory({}, []))
        digests = [hashlib.sha256(item.read().view(np.uint8).data).digest()[:16] for item in variables]
        return encode(_Inventory({item.name: f"{item.size} values" for item in variables}, digests))

    def differing(members: Sequence[str], notes: Sequence[Bytes]) -> tuple[int, list[Variable]]:
        inventories = [decode(item, _Inventory) for item in notes]
        require_same(rounds.fleet, members, [inventory.sizes for inventory in inventories])
        digests = [inventory.digests for inventory in inventories]
        source = 0 if to_leader else digests.index(max(digests, key=digests.count))
        columns = zip(variables, zip(*digests, strict=True), strict=False)
        return source, [variable for variable, column in columns if len(set(column)) > 1]

    def work(group: Group, tag: str, notes: Sequence[Bytes]) -> list[Bytes]:
        source, apart = differing(group.members, notes)
        return [share(group, tag, source, variable.read().tobytes if group.rank == source else bytes) for variable in apart]

    entry = rounds.agree("align", note, work)
    for variable, data in zip(differing(entry.members, entry.notes)[1], entry.results, strict=True):
        variable.write(data.view(variable.read(0, 0).dtype))
    return sum(map(len, entry.results))
