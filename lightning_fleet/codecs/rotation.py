"""The arithmetic of the rotated codecs on one block, after the DRIVE and EDEN mean estimators.

Encoding flips signs at random and applies a Walsh-Hadamard transform, which leaves a block y that is
close to Gaussian whatever went in. Each value is rounded to a Lloyd-Max level q, and one scale,
|y|^2 / <y, q>, makes the result unbiased rather than nearest. The levels are small integers, so the
inverse transform is exact: 256 * 127 fits in an int16.

Random word j of block b is mix(mix(seed) + (5b + j + 1) * 0x9E3779B97F4A7C15), where mix is the output
function of SplitMix64. Words 0 to 3, read as eight uint32, flip value i if bit i // 8 of number
i % 8 is set. The low 16 bits of word 4 round the scale.
"""

import itertools

import numpy as np

from lightning_fleet.codecs.base import BLOCK
from lightning_fleet.codecs.blocks import INFINITY, SIGN, deliver, magnitude, pack, unpack
from lightning_fleet.codecs.jit import INT
from lightning_fleet.codecs.simd import Lanes, Memory, unrolled

# By bits per value: the positive levels, and the thresholds between them in units of the block's RMS.
_LEVELS = {1: (1,), 2: (3, 10), 4: (6, 18, 31, 44, 58, 75, 96, 127)}
_THRESHOLDS = {1: (), 2: (0.982,), 4: (0.258, 0.522, 0.800, 1.099, 1.437, 1.844, 2.401)}
_NAN_SCALE = 0x7FC0
_REGISTER_BYTES = 32


@unrolled(INT)
def quantise(values: Memory, block: Lanes, seed: Lanes, bits: int, payload: Memory, at: Lanes) -> Lanes:
    """Write a block's codes to `payload[at:]`, and return its scale as the bits of a bfloat16."""
    floats = values.load(block * BLOCK, np.float32, BLOCK)
    peak = magnitude(floats).fold(Lanes.maximum)
    # Work near 1, where squares neither overflow nor vanish. Scaling by a power of two is exact.
    unit = (peak & INFINITY).maximum(1 << 23).minimum(253 << 23)
    inverse_unit = unit.constant(254 << 23) - unit
    rotated = _hadamard(floats * _with_random_signs(inverse_unit.view(np.float32), seed, block))

    size = magnitude(rotated).view(np.float32)
    mean_square = (size * size).sum() / BLOCK
    rms = mean_square.sqrt()
    exceeds = [size > rms * threshold for threshold in _THRESHOLDS[bits]]
    codes = (rotated.view(np.uint32) >> 31).view(np.int32)
    for above in exceeds:
        codes = above.choose(codes + 2, codes)
    payload.store(at, pack(codes, bits))

    level = _level(size.constant(_LEVELS[bits][0]), exceeds, bits)
    scale = mean_square / (size * level).sum() * unit.view(np.float32)
    # Rounding up with the right probability keeps the 16-bit scale unbiased too.
    dither = _random_words(seed, block, np.array([4])).astype(np.int32) & 0xFFFF
    return (peak < INFINITY).choose((scale.view(np.int32) + dither) >> 16, _NAN_SCALE).astype(np.int64)


@unrolled()
def unrotate(payload: Memory, at: Lanes, bits: int, sums: Memory) -> None:
    """Transform the levels of the codes at `payload[at:]` back, into the int16 array `sums`."""
    codes = unpack(payload.load(at, np.int16, BLOCK * bits // 16), bits)
    exceeds = [codes > 2 * rank + 1 for rank in range(len(_THRESHOLDS[bits]))]
    level = _level(codes.constant(_LEVELS[bits][0]), exceeds, bits)
    negative = codes << 15 >> 15
    sums.store(at.constant(0), _hadamard((negative ^ level) - negative))


@unrolled()
def rescale(
    sums: Memory, scale: Lanes, seed: Lanes, block: Lanes, out: Memory, weight: Lanes, add: Lanes
) -> None:
    """Give `sums` their scale and their signs, and deliver them to the block's place in `out`."""
    factor = _with_random_signs((scale.astype(np.int32) << 16).view(np.float32), seed, block)
    decoded = sums.load(block.constant(0), np.int16, BLOCK).astype(np.float32) * factor
    deliver(decoded, out, block * BLOCK, weight, add)


def _level(level: Lanes, exceeds: list[Lanes], bits: int) -> Lanes:
    for above, (lower, higher) in zip(exceeds, itertools.pairwise(_LEVELS[bits]), strict=True):
        level = level + above.choose(level.constant(higher - lower), 0)
    return level


def _hadamard(lanes: Lanes) -> Lanes:
    """The unnormalised transform: butterflies at distances 1, 2, 4 and so on."""
    if len(lanes) * lanes.dtype.itemsize > _REGISTER_BYTES:
        low, high = map(_hadamard, lanes.halves())
        return (low + high).join(low - high)
    index = np.arange(len(lanes))
    for stage in range(len(lanes).bit_length() - 1):
        lanes = lanes[index ^ 1 << stage] + lanes * np.where(index >> stage & 1, -1, 1)
    return lanes


def _with_random_signs(factor: Lanes, seed: Lanes, block: Lanes) -> Lanes:
    words = _random_words(seed, block, np.arange(4)).view(np.int32)
    signs = words.spread(BLOCK) << 31 - np.arange(BLOCK) // len(words) & SIGN
    return (signs ^ factor.view(np.int32)).view(np.float32)


def _random_words(seed: Lanes, block: Lanes, which: np.ndarray) -> Lanes:
    return _mix(_mix(seed.view(np.uint64)) + (block.view(np.uint64) * 5 + which + 1) * 0x9E37_79B9_7F4A_7C15)


def _mix(word: Lanes) -> Lanes:
    word = (word ^ word >> 30) * 0xBF58_476D_1CE4_E5B9
    word = (word ^ word >> 27) * 0x94D0_49BB_1331_11EB
    return word ^ word >> 31
