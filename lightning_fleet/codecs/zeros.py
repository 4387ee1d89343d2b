"""Where a block's exact zeros are.

Rotation spreads noise over a whole block. Adam divides by a gradient's usual size, so noise alone
would move an unused embedding row, a dead unit or a masked weight at the full learning rate. The
rotated codecs therefore send a map of the zeros, in the shortest of three forms. Its first byte says which:

    n, 1 to 31    n bytes follow: the positions of the zeros
    128 + n       n bytes follow: the edges, at which runs of zeros start and stop in turn;
                  after an odd number, the last run goes to the block's end
    0             16 uint16 follow: value i is kept if bit i // 16 of word i % 16 is set

Positions and edges rise strictly. Between forms of equal length, the one lower in this table wins.
"""

import numpy as np
from numpy.typing import NDArray

from lightning_fleet.codecs.base import BLOCK, Bytes, Floats
from lightning_fleet.codecs.blocks import magnitude, pack, unpack
from lightning_fleet.codecs.jit import INT, subroutine
from lightning_fleet.codecs.simd import Lanes, Memory, unrolled

_BITMAP, _EDGES = 0, 128
_BITMAP_BYTES = BLOCK // 8
MAX_MAP_BYTES = 1 + _BITMAP_BYTES


def _kept(values: Memory, block: Lanes) -> Lanes:
    return magnitude(values.load(block * BLOCK, np.float32, BLOCK)).minimum(1)


@unrolled(INT)
def count_zeros(values: Memory, block: Lanes) -> Lanes:
    return block.constant(BLOCK) - _kept(values, block).sum().astype(np.int64)


@unrolled()
def _write_bitmap(values: Memory, block: Lanes, payload: Memory, at: Lanes) -> None:
    payload.store(at, pack(_kept(values, block), 1))


@unrolled()
def _apply_bitmap(payload: Memory, at: Lanes, sums: Memory) -> None:
    kept, start = unpack(payload.load(at, np.int16, BLOCK // 16), 1), at.constant(0)
    sums.store(start, sums.load(start, np.int16, BLOCK) * kept)


@subroutine
def write_map(values: Floats, block: int, zeros: int, payload: Bytes, at: int) -> int:
    """Write the map of a block that has `zeros` zeros to `payload[at:]`, and return where it ends."""
    start, edges, in_run = block * BLOCK, 0, False
    for position in range(BLOCK):
        if (values[start + position] == 0) != in_run:
            in_run, edges = not in_run, edges + 1
            if edges == _BITMAP_BYTES or edges > zeros:
                break
            payload[at + edges] = position
    if edges < _BITMAP_BYTES and edges <= zeros:
        payload[at] = _EDGES + edges
        return at + 1 + edges
    if zeros >= _BITMAP_BYTES:
        payload[at] = _BITMAP
        _write_bitmap(values, block, payload, at + 1)
        return at + MAX_MAP_BYTES
    listed = 0
    for position in range(BLOCK):
        # Overwritten unless it is a zero: cheaper than a branch that cannot be predicted.
        payload[at + 1 + listed] = position
        listed += listed < zeros and values[start + position] == 0
    payload[at] = listed
    return at + 1 + listed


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
