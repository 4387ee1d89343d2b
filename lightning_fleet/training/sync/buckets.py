"""How tensors are packed into buckets, and buckets cut into one part for each member."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, pairwise

import numpy as np
from numpy.typing import DTypeLike

from lightning_fleet.codecs import BLOCK
from lightning_fleet.training.replica import Array

SMALL_TENSOR = 1024  # smaller ones cannot fill a block of their own, so they travel with 16 bits or more
SMALLEST_BUCKET, LARGEST_BUCKET = 1 << 16, 1 << 20  # values
_BUCKETS = 16
_BUCKET_SECONDS = 0.005, 0.05


@dataclass(frozen=True)
class Segment:
    """Values `start` to `stop` of a tensor, at `offset` in their bucket."""

    tensor: int
    start: int
    stop: int
    offset: int

    @property
    def in_tensor(self) -> slice:
        return slice(self.start, self.stop)

    @property
    def in_bucket(self) -> slice:
        return slice(self.offset, self.offset + self.stop - self.start)


@dataclass(frozen=True)
class Bucket:
    """Pieces of tensors that travel together."""

    segments: tuple[Segment, ...]
    size: int
    holds_small_tensors: bool

    @cached_property
    def tensors(self) -> frozenset[int]:
        return frozenset(segment.tensor for segment in self.segments)

    def within(self, part: slice) -> Iterator[Segment]:
        """What of the segments lies in `part`, with offsets from its start."""
        for each in self.segments:
            first, last = max(each.offset, part.start), min(each.in_bucket.stop, part.stop)
            if first < last:
                shift = each.start - each.offset
                yield Segment(each.tensor, first + shift, last + shift, first - part.start)

    def parts(self, members: int) -> list[slice]:
        """Nearly equal runs of whole blocks. In a tiny bucket some are empty."""
        blocks = -(-self.size // BLOCK)
        cuts = [min(self.size, blocks * rank // members * BLOCK) for rank in range(members + 1)]
        return [slice(cuts[rank], cuts[rank + 1]) for rank in range(members)]


def bucket_size(values: int, values_per_second: float | None = None) -> int:
    """A sixteenth of the model, unless the link makes that too brief for its messages, or too long."""
    size = float(values // _BUCKETS)
    if values_per_second is not None:
        brief, long = (seconds * values_per_second for seconds in _BUCKET_SECONDS)
        size = min(max(size, min(brief, values // 4)), long)
    return _round_up(int(min(max(size, SMALLEST_BUCKET), LARGEST_BUCKET)), BLOCK)


def one_block(sizes: Sequence[int], dtype: DTypeLike) -> list[Array]:
    """Arrays of zeros in one allocation, which goes back to the system whole."""
    block = np.zeros(sum(sizes), dtype)
    return [block[start:stop] for start, stop in pairwise(accumulate(sizes, initial=0))]


def lay_out(sizes: Sequence[int], capacity: int = 0, *, is_exact: bool = False) -> list[Bucket]:
    """Last tensor first, which is roughly the order in which a backward pass finishes them.

    Where the sum `is_exact`, small tensors need no buckets and messages of their own.
    """
    capacity = capacity or bucket_size(sum(sizes))
    tensors = list(enumerate(sizes))[::-1]
    if is_exact:
        return _pack(tensors, capacity, small=True)
    large = _pack((item for item in tensors if item[1] >= SMALL_TENSOR), capacity, small=False)
    return large + _pack((item for item in tensors if item[1] < SMALL_TENSOR), capacity, small=True)


def _pack(tensors: Iterable[tuple[int, int]], capacity: int, *, small: bool) -> list[Bucket]:
    buckets: list[Bucket] = []
    segments: list[Segment] = []
    used = 0
    for tensor, size in tensors:
        start = 0
        while start < size:
            stop = min(size, start + capacity - used)
            segments.append(Segment(tensor, start, stop, used))
            # A block has one scale, so tensors of different magnitude must not share one.
            used = _round_up(used + stop - start, 1 if small else BLOCK)
            start = stop
            if used == capacity:
                buckets.append(Bucket(tuple(segments), used, small))
                segments, used = [], 0
    return [*buckets, Bucket(tuple(segments), used, small)] if segments else buckets


def _round_up(number: int, multiple: int) -> int:
    return -(-number // multiple) * multiple
