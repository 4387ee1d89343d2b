"""What the compiled codecs share: whole blocks, the bits of a float32, and packed codes."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lightning_fleet.codecs.base import BLOCK, Floats
from lightning_fleet.codecs.jit import INT, subroutine
from lightning_fleet.codecs.simd import ROW, Lanes, Memory, unrolled

SIGN = -(2**31)
INFINITY = 0x7F80_0000


def block_count(length: int) -> int:
    return -(-length // BLOCK)


def padded(array: NDArray[Any], length: int | None = None) -> NDArray[Any]:
    """The array with zeros up to `length`, by default whole blocks. Copies only if it must."""
    missing = (block_count(len(array)) * BLOCK if length is None else length) - len(array)
    return np.concatenate([array, np.zeros(missing, array.dtype)]) if missing else array


@contextmanager
def whole_blocks(out: Floats) -> Iterator[Floats]:
    """A stand-in for `out` that kernels can write in whole blocks."""
    blocks = padded(out)
    yield blocks
    if blocks is not out:
        out[:] = blocks[: len(out)]


def magnitude(values: Lanes) -> Lanes:
    """The bits of each absolute value. They sort as the values do, with NaN above infinity."""
    return values.view(np.int32) & ~SIGN


def block_magnitudes(values: Memory, block: Lanes) -> Lanes:
    return magnitude(values.load(block * BLOCK, np.float32, BLOCK))


@unrolled(INT)
def greatest_magnitude(values: Memory, block: Lanes) -> Lanes:
    return block_magnitudes(values, block).fold(Lanes.maximum).astype(np.int64)


@subroutine
def magnitude_at(values: Floats, index: int) -> int:
    """`magnitude` of one value."""
    return int(np.float32(values[index]).view(np.int32)) & ~SIGN


def deliver(decoded: Iterable[Lanes], out: Memory, start: Lanes, weight: Lanes, add: Lanes) -> None:
    """Write `weight` times the `decoded` rows to `out`, or add them to what is there."""
    for number, row in enumerate(decoded):
        at, weighted = start + number * ROW, row * weight
        with add.branch() as (adding, setting):
            with adding:
                out.store(at, out.load(at, np.float32, ROW) + weighted)
            with setting:
                out.store(at, weighted)


def pack(rows: Iterable[Lanes], bits: int, payload: Memory, at: Lanes) -> None:
    """Store a block's codes as W = 16 * `bits` uint16: code i is field i // W of word i % W, lowest first."""
    words = [at.constant(0, np.int32)] * bits
    for number, codes in enumerate(rows):
        words[number % bits] |= codes << number // bits * bits
    for number, row in enumerate(words):
        payload.store(at + 2 * ROW * number, row.astype(np.uint16))


def unpack(payload: Memory, at: Lanes, bits: int) -> Lanes:
    """The inverse of `pack`."""
    words = payload.load(at, np.int16, ROW * bits)
    return words.spread(BLOCK) >> np.arange(BLOCK) // len(words) * bits & (1 << bits) - 1
