"""Where a block's exact zeros are.

Rotation spreads noise over a whole block. Adam divides by a gradient's usual size, so noise alone
would move an unused embedding row, a dead unit or a masked weight at the full learning rate. The
rotated codecs therefore send a map of the zeros, in the shortest of three forms. Its first byte says which:

    n, 1 to 31    n bytes follow: the positions of the zeros
    128 + n       n bytes follow: the edges, at which runs of zeros start and stop in turn;
                  after an odd number, the last run goes to the block's end
    0             16 uint16 follow: value i is kept if bit i // 16 of word i % 16 is set

Positions and edges rise strictly. Of forms of equal length, the one lower in this table is sent.
"""

import numpy as np
from numpy.typing import NDArray

from lightning_fleet.codecs.base import BLOCK, Bytes, Floats
from lightning_fleet.codecs.blocks import block_magnitudes, magnitude_at, pack, unpack
from lightning_fleet.codecs.jit import BOOL, INT, subroutine
from lightning_fleet.codecs.simd import Lanes, Memory, unrolled

_BITMAP, _EDGES = 0, 128
_BITMAP_BYTES = BLOCK // 8
MAX_MAP_BYTES = 1 + _BITMAP_BYTES


def _kept(values: Memory, block: Lanes) -> Lanes:
    return block_magnitudes(values, block).minimum(1)


@unrolled(BOOL)
def has_zeros(values: Memory, block: Lanes) -> Lanes:
    return block_magnitudes(values, block).fold(Lanes.minimum) < 1


@unrolled(INT)
def _count_zeros(values: Memory, block: Lanes) -> Lanes:
    return (_kept(values, block) ^ 1).sum().astype(np.int64)


@unrolled(INT)
def _count_edges(values: Memory, block: Lanes) -> Lanes:
    kept, position = _kept(values, block), np.arange(BLOCK)
    # A block starts outside a run.
    before: Lanes = kept[position - 1] | (position == 0)
    return (kept ^ before).sum().astype(np.int64)


@unrolled()
def _write_bitmap(values: Memory, block: Lanes, payload: Memory, at: Lanes) -> None:
    pack(_kept(values, block).rows(), 1, payload, at)


@unrolled()
def _apply_bitmap(payload: Memory, at: Lanes, sums: Memory) -> None:
    start = at.constant(0)
    sums.store(start, sums.load(start, np.int16, BLOCK) * unpack(payload, at, 1))


@subroutine
def write_map(values: Floats, block: int, payload: Bytes, at: int) -> int:
    """Write the map of a block that has zeros to `payload[at:]`, and return where it ends."""
    zeros, edges = _count_zeros(values, block), _count_edges(values, block)
    if min(zeros, edges) >= _BITMAP_BYTES:
        payload[at] = _BITMAP
        _write_bitmap(values, block, payload, at + 1)
        return at + MAX_MAP_BYTES
    as_edges = edges <= zeros
    payload[at] = _EDGES + edges if as_edges else zeros
    end: int = at + 1 + min(zeros, edges)
    position, in_run = -1, False
    for entry in range(at + 1, end):
        position += 1
        while position < BLOCK - 1 and (magnitude_at(values, block * BLOCK + position) == 0) == in_run:
            position += 1
        payload[entry] = position
        in_run = as_edges and not in_run
    return end


@subroutine
def apply_map(payload: Bytes, at: int, sums: NDArray[np.int16]) -> int:
    """Clear the `sums` that the map at `payload[at:]` names. Return where it ends, or -1 if malformed."""
    if at >= len(payload):
        return -1
    form = int(payload[at])
    listed = form % _EDGES
    end = at + (MAX_MAP_BYTES if form == _BITMAP else 1 + listed)
    if end > len(payload) or form == _EDGES or listed >= _BITMAP_BYTES:
        return -1
    if form == _BITMAP:
        _apply_bitmap(payload, at + 1, sums)
        return end
    for entry in range(at + 2, end):
        if payload[entry] <= payload[entry - 1]:
            return -1
    if form < _EDGES:
        for entry in range(at + 1, end):
            sums[payload[entry]] = 0
    else:
        for entry in range(at + 1, end, 2):
            for position in range(payload[entry], payload[entry + 1] if entry + 1 < end else BLOCK):
                sums[position] = 0
    return end
