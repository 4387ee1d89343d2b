"""The compressed sum of many tensors across a group.

Each part of a bucket goes straight to the member that owns it, who sums, encodes once and shares. That
is a ring's byte count in two hops, and no value is quantised more than twice. Every member, the owner
too, applies the same encoded bytes. Inputs are never changed, so a sum can be retried.
"""

from __future__ import annotations

import threading
import zlib
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import TypeVar

import numpy as np

from lightning_fleet import codecs
from lightning_fleet.codecs import Codec
from lightning_fleet.collectives.group import Group
from lightning_fleet.net import Bytes
from lightning_fleet.training.replica import Array
from lightning_fleet.training.sync.buckets import Bucket, Segment, lay_out, one_block

T = TypeVar("T")
_NOTHING: Bytes = np.empty(0, np.uint8)  # the payload of a part that is all zeros


@dataclass
class Contribution:
    """What one member adds: `factor` times its flat tensors. A missing tensor counts as zeros."""

    codec: Codec
    factor: float
    tensors: dict[int, Array] = field(default_factory=dict)
    feedback: bool = False  # carry what the codec loses over to the next sum
    origins: Sequence[Array] = ()  # if given, it adds these minus its tensors


class Averager:
    """The buckets of one list of tensors, and what a codec has lost of them so far."""

    def __init__(
        self, sizes: Sequence[int], *, double: bool = False, bucket_size: int = 0, is_exact: bool = False
    ) -> None:
        self.buckets = lay_out(sizes, bucket_size, is_exact=is_exact)
        self.buckets_of: defaultdict[int, list[int]] = defaultdict(list)
        for index, bucket in enumerate(self.buckets):
            for tensor in bucket.tensors:
                self.buckets_of[tensor].append(index)
        self._double = double
        self._residuals: dict[int, Array] = {}

    def codec_for(self, bucket: Bucket, codec: Codec) -> Codec:
        return codecs.codec("bf16") if bucket.holds_small_tensors and codec.bits < 16 else codec

    def allocate(self, size: int, codec: Codec) -> Array:
        return np.empty(size, np.float64 if self._double and codec.name == "none" else np.float32)

    def gather(self, index: int, part: slice, mine: Contribution) -> Array | None:
        """Our values for a part of a bucket, or None if we have none."""
        residual = self._residuals.get(index) if mine.feedback else None
        segments = [
            each for each in self.buckets[index].within(part) if mine.factor and each.tensor in mine.tensors
        ]
        if residual is None and not segments:
            return None
        values, filled = self.allocate(part.stop - part.start, mine.codec), 0
        for segment in segments:
            values[filled : segment.offset] = 0
            source, target = mine.tensors[segment.tensor][segment.in_tensor], values[segment.in_bucket]
            if mine.origins:
                source = np.subtract(mine.origins[segment.tensor][segment.in_tensor], source, out=target)
            np.multiply(source, mine.factor, out=target, dtype=values.dtype)
            filled = segment.in_bucket.stop
        values[filled:] = 0
        if residual is not None:
            values += residual[part]
        return values

    def gather_or_zeros(self, index: int, part: slice, mine: Contribution) -> Array:
        values = self.gather(index, part, mine)
        return np.zeros_like(self.allocate(part.stop - part.start, mine.codec)) if values is None else values

    def keep_residual(self, index: int, lost: Array) -> None:
        if not np.isfinite(lost).all():  # an overflowed step is skipped, and must leave no trace
            return
        if not self._residuals:  # one block: small ones that last would keep the heap from shrinking
            sizes = [bucket.size for bucket in self.buckets]
            self._residuals = dict(enumerate(one_block(sizes, lost.dtype)))
        self._residuals[index][:] = lost

    def unpack(
        self, results: Sequence[Bytes], indices: Collection[int], codec: Codec, weight: float
    ) -> Iterator[tuple[Segment, Array]]:
        """`weight` times the sums that `Reduction.finish` gave for these buckets, piece by piece."""
        members = len(results) // max(1, len(indices))
        payloads = iter(results)
        for bucket in (self.buckets[index] for index in sorted(indices)):
            values = self.allocate(bucket.size, codec)
            for part in bucket.parts(members):
                _decode(self.codec_for(bucket, codec), next(payloads), values[part], weight, add=False)
            for segment in bucket.segments:
                yield segment, values[segment.in_bucket]


class Reduction:
    """One attempt at a sum. Buckets may be offered in any order."""

    def __init__(
        self,
        averager: Averager,
        group: Group,
        tag: str,
        mine: Contribution,
        on_everyone_here: Callable[[], None] = lambda: None,
    ) -> None:
        self.group = group
        self.offered: set[int] = set()
        self._averager = averager
        self._tag = f"sum/{tag}"
        self._mine = mine
        self._on_everyone_here = on_everyone_here
        self._sent: dict[int, dict[int, Bytes]] = {}
        self._received: dict[int, dict[int, Bytes]] = {}
        self._sums: dict[int, Bytes] = {}
        self._worker: Future[None] | None = None

    def start(self) -> None:
        """From now on buckets travel while the caller computes. Without this, `finish` does all the work."""
        self._worker = in_background(self._serve)

    def offer(self, index: int) -> None:
        """Send a bucket whose tensors are in the contribution and will not change."""
        if index not in self.offered:
            self.group.send(self.group.rank, self._tag, index.to_bytes(4, "little"))
            self.offered.add(index)

    def finish(self, indices: Collection[int]) -> list[Bytes]:
        """The encoded sums of these buckets, which must include all that any member has offered."""
        for index in sorted(indices):
            self.offer(index)
        self.group.send(self.group.rank, self._tag, _NOTHING)
        self._worker.result() if self._worker else self._serve()  # bounded by the group's patience
        group = self.group
        return [
            self._sums[index] if rank == group.rank else group.receive(rank, f"{self._tag}/{index}/total")
            for index in sorted(indices)
            for rank in range(group.size)
        ]

    def feed_back(self) -> None:
        """After the commit, and before the tensors change: remember what the codec lost."""
        for index, received in self._received.items():
            bucket, codec = self._averager.buckets[index], self._codec(index)
            lost = self._averager.gather_or_zeros(index, slice(0, bucket.size), self._mine)
            parts = bucket.parts(self.group.size)
            for rank, payload in {**self._sent[index], self.group.rank: self._sums[index]}.items():
                _decode(codec, payload, lost[parts[rank]], -1.0, add=True)
            for payload in received.values():
                _decode(codec, payload, lost[parts[self.group.rank]], 1.0, add=True)
            self._averager.keep_residual(index, lost)

    def _serve(self) -> None:
        offers = self.group.rank, self._tag
        awaited: dict[tuple[int, str], int | None] = {offers: None}
        while awaited:
            # Newest first, so that totals, which everyone waits for, go before further offers.
            rank, tag, payload = self.group.receive_any(reversed(awaited))
            index = awaited[rank, tag]
            if index is not None:
                del awaited[rank, tag]
                self._received[index][rank] = payload
            elif len(payload):
                index = int.from_bytes(payload.tobytes(), "little")
                self._scatter(index)
                awaited.update({(other, f"{self._tag}/{index}"): index for other in self.group.others})
            else:
                del awaited[offers]
                continue
            if len(self._received[index]) == self.group.size - 1:
                self._on_everyone_here()
                self._total(index)

    def _scatter(self, index: int) -> None:
        parts = self._averager.buckets[index].parts(self.group.size)
        self._sent[index], self._received[index] = {}, {}
        for rank in self.group.others:
            values = self._averager.gather(index, parts[rank], self._mine)
            payload = _NOTHING if values is None else self._encode(index, values, rank)
            self.group.send(rank, f"{self._tag}/{index}", payload)
            if self._mine.feedback:
                self._sent[index][rank] = payload

    def _total(self, index: int) -> None:
        part = self._averager.buckets[index].parts(self.group.size)[self.group.rank]
        total = self._averager.gather_or_zeros(index, part, self._mine)
        received = self._received[index] if self._mine.feedback else self._received.pop(index)
        for _, payload in sorted(received.items()):
            _decode(self._codec(index), payload, total, 1.0, add=True)
        self._sums[index] = self._encode(index, total, self.group.rank)
        for rank in self.group.others:
            self.group.send(rank, f"{self._tag}/{index}/total", self._sums[index])

    def _codec(self, index: int) -> Codec:
        return self._averager.codec_for(self._averager.buckets[index], self._mine.codec)

    def _encode(self, index: int, values: Array, owner: int) -> Bytes:
        if self._mine.codec.name == "none":  # the values are ours to give away
            return values.view(np.uint8)
        # A fresh rotation for every payload keeps their errors independent, so that they average out.
        seed = zlib.crc32(f"{self._tag}/{index}/{self.group.rank}/{owner}".encode())
        return self._codec(index).encode(values, seed) if len(values) else _NOTHING


def in_background(work: Callable[[], T]) -> Future[T]:
    """On a daemon thread, unlike an executor's, since an abandoned sum must not hold up the exit."""
    outcome: Future[T] = Future()

    def run() -> None:
        try:
            outcome.set_result(work())
        except BaseException as error:
            outcome.set_exception(error)

    threading.Thread(target=run, name="fleet-reduction", daemon=True).start()
    return outcome


def _decode(codec: Codec, payload: Bytes, out: Array, weight: float, *, add: bool) -> None:
    if len(payload):
        codec.decode(payload, out, weight=weight, add=add)
    elif not add:
        out[:] = 0


def average(
    averager: Averager, group: Group, tag: str, tensors: Mapping[int, Array], codec: Codec
) -> Iterator[tuple[Segment, Array]]:
    """The plain mean over a group whose members do not change."""
    mine = Contribution(codec, 1 / group.size, dict(tensors), feedback=codec.needs_feedback)
    reduction, everything = Reduction(averager, group, tag, mine), range(len(averager.buckets))
    results = reduction.finish(everything)
    reduction.feed_back()
    return averager.unpack(results, everything, codec, 1.0)
