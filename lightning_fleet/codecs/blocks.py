"""What the compiled codecs share: whole blocks, the bits of a float32, and packed codes."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lightning_fleet.codecs.base import BLOCK, Floats
from lightning_fleet.codecs.simd import Lanes, Memory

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


def deliver(decoded: Lanes, out: Memory, start: Lanes, weight: Lanes, add: Lanes) -> None:
    """Write `weight * decoded` to `out`, or add it to what is there."""
    weighted = decoded * weight
    with add.branch() as (adding, setting):
        with adding:
            out.store(start, out.load(start, np.float32, len(decoded)) + weighted)
        with setting:
            out.store(start, weighted)


def pack(codes: Lanes, bits: int) -> Lanes:
    """A block's codes as 16-bit words: with W words, code i is field i // W of word i % W."""
    shift = 8
    while shift >= bits:
        low, high = codes.halves()
        codes, shift = low | high << shift, shift // 2
    return codes.astype(np.uint16)


def unpack(words: Lanes, bits: int) -> Lanes:
    """The inverse of `pack`, for words of any width."""
    return words.spread(BLOCK) >> np.arange(BLOCK) // len(words) * bits & 2**bits - 1
