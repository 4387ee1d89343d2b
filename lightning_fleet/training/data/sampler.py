"""Dealing one data set's samples out, pass after pass, in an order known to all. Nothing is padded."""

from __future__ import annotations

import math
from array import array
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from lightning_fleet.net import PeerId
from lightning_fleet.training.data.partition import BatchPartition, Piece, Portion
from lightning_fleet.training.data.shares import apportion_within
from lightning_fleet.training.data.tracker import SampleTracker

_LEAST_IN_TRAINING = 2  # BatchNorm cannot train on one sample
Order = tuple[Sequence[Any], Sequence[int]]  # keys, and the bounds that cut them into the loader's batches


@dataclass(frozen=True)
class LocalBatch:
    """The samples that this machine takes in one step."""

    keys: list[Any]  # of a dummy batch, if the portion is empty
    portion: Portion
    forecast: Iterator[list[Any]]  # the next batches' keys, if nothing changes


class ElasticBatchSampler:
    """A batch sampler whose members and shares may change between any two steps.

    `batch_size` is zero where a custom sampler composes the batches, which are then better left whole.
    """

    def __init__(self, partition: BatchPartition, samples: int, batch_size: int, *, training: bool) -> None:
        self.tracker: SampleTracker | None = None
        self.training = training
        self.is_even = False  # ignore the shares
        self.is_replicated = False  # every machine gets the whole of each global batch
        self.avoids_dummies = False  # at the price of other batches than one machine's at the end of the pass
        self.group: LoaderGroup | None = None
        self._partition = partition
        self._samples = samples
        self._batch_size = batch_size

    @property
    def global_batch_size(self) -> int:
        return min(self._batch_size * self._partition.span, self._samples)

    @property
    def least(self) -> int:
        is_roomy = not self._batch_size or self.global_batch_size >= _LEAST_IN_TRAINING * self._partition.span
        return _LEAST_IN_TRAINING if self.training and is_roomy else 1

    @property
    def next_size(self) -> int:
        """Of the next global batch, be it the first of another pass."""
        tracker = self.tracker
        return tracker.next_size if tracker and tracker.step < tracker.steps else self.global_batch_size

    def steps(self, batches: int, *, drop_last: bool) -> int:
        return batches // self._partition.span if drop_last else -(-batches // self._partition.span)

    def cut(self, keys: Sequence[Any], steps: int) -> Order:
        """Batches of one size, for so many steps."""
        length = min(len(keys), steps * self._partition.span * self._batch_size)
        bounds = array("q", range(0, length, self._batch_size))
        bounds.append(length)
        return keys, bounds

    def begin_pass(self, order: Order) -> SampleTracker:
        self._partition.assign(self._partition.rounds.present)
        # Samples lost at the very end of a pass are owed to the next.
        owed = (
            list(dict.fromkeys(self.tracker.returned))
            if self.tracker and self.training and not self.is_even
            else []
        )
        self.tracker = self.tracker_for(order, owed)
        return self.tracker

    def tracker_for(self, order: Order, returned: list[Any]) -> SampleTracker:
        return SampleTracker(
            *order, self._partition.span, self.least, not self._batch_size, returned=returned
        )

    def local_batches(self, tracker: SampleTracker) -> Iterator[LocalBatch]:
        partition, position = self._partition, 0
        shares = partition.shares
        while tracker.step < tracker.steps:
            tracker.least = self.least
            if self.training:
                shares, tracker.even_tail = partition.current_shares, not partition.is_fixed
                tracker.limits = (
                    dict(partition.limits) if self.global_batch_size == partition.batch_size else {}
                )
            if self.is_even:
                tracker.forget()
                shares = dict.fromkeys(partition.rounds.present, 1.0)
            if self.is_replicated:
                yield self._whole_batch(tracker)
                continue
            if self.avoids_dummies and tracker.step == tracker.steps - 2:
                self._leave_a_sample_for_each(tracker, len(shares))
            local_batches, pieces = (
                tracker.deal(shares, self.group.units(self) if self.group else None),
                {},
            )
            for member, keys in local_batches.items():
                if keys:
                    pieces[member], position = Piece(position, len(keys), keys), position + len(keys)
            yield LocalBatch(
                self._own(local_batches),
                Portion.of(pieces, partition.rounds.me),
                map(self._own, tracker.forecast(shares)),
            )

    def _whole_batch(self, tracker: SampleTracker) -> LocalBatch:
        shares, tracker.limits = {"": 1.0}, {}
        keys = tracker.deal(shares)[""]
        tracker.forget()
        return LocalBatch(keys, Portion(len(keys), len(keys)), map(self._own, tracker.forecast(shares)))

    def _leave_a_sample_for_each(self, tracker: SampleTracker, members: int) -> None:
        bounds, last = tracker.bounds, (tracker.steps - 1) * tracker.span
        if isinstance(bounds, array) and self._batch_size > 1:
            bounds[last] = max(bounds[last - 1], min(bounds[last], bounds[-1] - members))

    def _own(self, local_batches: dict[PeerId, list[Any]]) -> list[Any]:
        return local_batches.get(self._partition.rounds.me) or dummy_keys(
            max(local_batches.values(), key=len)
        )


def dummy_keys(keys: Sequence[Any]) -> list[Any]:
    return list(keys[:_LEAST_IN_TRAINING])


class LoaderGroup:
    """Loaders that feed the same steps.

    A machine's gradient has one weight, so it must hold the same fraction of each loader's batch. The
    batches are therefore cut into as many units as divide them all, which may leave some machines none.
    """

    def __init__(self, partition: BatchPartition, elastic_samplers: Sequence[ElasticBatchSampler]) -> None:
        self.elastic_samplers = list(elastic_samplers)
        self._partition = partition
        self._units: dict[PeerId, int] = {}
        self._served = set(elastic_samplers)

    def units(self, elastic_sampler: ElasticBatchSampler) -> dict[PeerId, int]:
        if elastic_sampler in self._served:  # so another step has begun
            self._units, self._served = self._apportion(), set()
        self._served.add(elastic_sampler)
        return self._units

    def _apportion(self) -> dict[PeerId, int]:
        sizes = [elastic_sampler.next_size for elastic_sampler in self.elastic_samplers]
        if not all(sizes):  # a custom sampler's first batch is not known
            return {}
        partition, units = self._partition, math.gcd(*sizes)
        least = max(
            -(-elastic_sampler.least * units // size)
            for elastic_sampler, size in zip(self.elastic_samplers, sizes, strict=True)
        )
        room = [
            partition.limits.get(member, math.inf) * units / (partition.batch_size or sum(sizes))
            for member in partition.shares
        ]
        counts = apportion_within(units, list(partition.current_shares.values()), room, least)
        return dict(zip(partition.shares, counts, strict=True)) if sum(counts) == units else {}


def set_training_data(
    partition: BatchPartition, elastic_samplers: Sequence[ElasticBatchSampler | None]
) -> None:
    """Make these the training data. Shares can move if all of it is dealt by index, in equal batches."""
    sizes = {
        (elastic_sampler.global_batch_size, elastic_sampler.least) if elastic_sampler else (0, 1)
        for elastic_sampler in elastic_samplers
    }
    partition.batch_size, partition.least = next(iter(sizes)) if len(sizes) == 1 else (0, 1)


def group_samplers(partition: BatchPartition, elastic_samplers: Sequence[ElasticBatchSampler | None]) -> None:
    """These feed the coming steps together."""
    together = [elastic_sampler for elastic_sampler in elastic_samplers if elastic_sampler]
    group = LoaderGroup(partition, together) if len(together) > 1 else None
    for elastic_sampler in together:
        elastic_sampler.group = group
