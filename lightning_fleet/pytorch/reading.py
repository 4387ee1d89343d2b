"""A few samples of a user's loader, read for comparison and without disturbing the loader."""

from __future__ import annotations

import copy
import itertools
import random
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset

from lightning_fleet.pytorch.loader import with_batches
from lightning_fleet.pytorch.staging import to_host
from lightning_fleet.training.data_check import COMPARED_SAMPLES, READINGS, SURVEYED_SAMPLES, spread_keys
from lightning_fleet.training.randomness import streams
from lightning_fleet.training.replica import Array
from lightning_fleet.training.samples import Sample, summarise


def as_array(value: Any) -> Array | None:
    if not isinstance(value, Tensor) or value.is_nested or value.is_quantized:
        return None
    return to_host(value.coalesce().values() if value.is_sparse else value.to_dense())


def _reseed() -> None:
    """Not a device's generator: this runs in loader workers too."""
    random.seed(0)
    np.random.seed(0)
    torch.default_generator.manual_seed(0)


def _summarise_each(samples: Any) -> list[Sample]:
    """In the place of a collate function."""
    is_one_batch = not isinstance(samples, list)  # from a data set that fetches a whole batch itself
    return [summarise(sample, as_array) for sample in ([samples] if is_one_batch else samples)]


def _summarise_and_reseed(samples: Any) -> list[Sample]:
    """So that the next sample gets the same augmentation on every machine, wherever it stands."""
    _reseed()
    return [summarise(samples[0] if isinstance(samples, list) and len(samples) == 1 else samples, as_array)]


def twin_of(loader: Any) -> Any:
    """A loader that can be read beside this one. Its workers, if any, end with the reading."""
    if not isinstance(loader, DataLoader):
        return loader
    twin = copy.copy(loader)
    generator = copy.deepcopy(loader.generator)
    vars(twin).update(
        dataset=copy.copy(loader.dataset), generator=generator, persistent_workers=False, _iterator=None
    )
    return twin


def _read(loader: Iterable[Any]) -> Iterator[Any]:
    state = streams.shared_state()
    with streams.using(state):
        _reseed()
        items = iter(loader)
    while True:
        with streams.using(state):
            item = next(items, _read)
        if item is _read:
            return
        yield item


class IndexedReader:
    """For a data set with indices. It uses a worker if the loader does, as its data set may need one."""

    def __init__(self, loader: DataLoader[Any], length: int, keys: Sequence[Any]) -> None:
        self.length: int | None = length
        self._loader = loader
        self._keys = keys
        self._compared = [keys[index] for index in spread_keys(len(keys), COMPARED_SAMPLES)]

    def first(self) -> list[Sample]:
        return list(self._samples(self._compared))

    def again(self) -> Iterator[list[Sample]]:
        samples = self._samples(self._compared * READINGS)
        return (list(itertools.islice(samples, len(self._compared))) for _ in range(READINGS))

    def survey(self) -> Iterator[Sample]:
        return self._samples([self._keys[index] for index in spread_keys(len(self._keys), SURVEYED_SAMPLES)])

    def name(self, position: int) -> str:
        return f"dataset[{self._compared[position]!r}]"

    def _samples(self, keys: list[Any]) -> Iterator[Sample]:
        twin = with_batches(twin_of(self._loader), [[key] for key in keys[:1] + keys])
        vars(twin).update(
            collate_fn=_summarise_and_reseed,
            num_workers=min(1, twin.num_workers),
            pin_memory=False,
            generator=None,
        )
        return itertools.islice(
            itertools.chain.from_iterable(_read(twin)), 1, None
        )  # the first had a worker's seed


class StreamReader:
    """For anything that can only be iterated."""

    length: int | None = None

    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def first(self) -> list[Sample]:
        return list(itertools.islice(self.survey(), COMPARED_SAMPLES))

    def again(self) -> Iterator[list[Sample]]:
        return (self.first() for _ in range(2))

    def survey(self) -> Iterator[Sample]:
        twin = twin_of(self._loader)
        if not isinstance(twin, DataLoader) or twin.batch_sampler is None:
            return (summarise(batch, as_array) for batch in _read(twin))
        vars(twin).update(collate_fn=_summarise_each, pin_memory=False)
        return itertools.chain.from_iterable(_read(twin))

    def name(self, position: int) -> str:
        return f"sample {position}"


def can_be_read_again(loader: Any) -> bool:
    """Not a generator, nor a data set around one."""
    source = loader.dataset if isinstance(loader, DataLoader) else loader
    held = vars(source).values() if isinstance(source, IterableDataset) else ()
    return not any(isinstance(each, Iterator) for each in (source, *held))
