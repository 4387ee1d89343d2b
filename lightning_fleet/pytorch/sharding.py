"""Choosing how a user's loader is shared out."""

from __future__ import annotations

from collections.abc import Sized
from typing import Any

import torch
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

from lightning_fleet.pytorch import objects
from lightning_fleet.pytorch.feed import Feed
from lightning_fleet.pytorch.loader import SharedLoader, batch_sampler_of
from lightning_fleet.pytorch.stream import SizedStream, Stream
from lightning_fleet.training.division import Division


def shard(loader: Any, division: Division, *, training: bool, is_common: bool | None = None) -> Feed:
    """`is_common` says whether all machines have the same data, if that is known."""
    loader = loader.original if isinstance(loader, Feed) else loader
    if is_common is False or has_distributed_sampler(loader):
        kind = SizedStream if has_length(loader) else Stream
        return kind(loader, division, is_common=False)
    if is_indexed(loader):
        return SharedLoader(loader, division, training=training)
    sampler = getattr(loader, "sampler", None)
    if sampler is not None and isinstance(getattr(sampler, "generator", ...), torch.Generator | None):
        # Ready-made batches are taken in turn, so all machines must shuffle them alike.
        generator = sampler.generator or torch.Generator().manual_seed(int(torch.randint(2**62, ())))
        sampler.generator = generator.set_state(
            objects.broadcast(division.rounds, "a seed", generator.get_state)
        )
    return (SizedStream if has_length(loader) else Stream)(loader, division, is_common=is_common)


def is_indexed(loader: object) -> bool:
    return (
        isinstance(loader, DataLoader)
        and not isinstance(loader.dataset, IterableDataset)
        and has_length(batch_sampler_of(loader))
    )


def has_distributed_sampler(loader: object) -> bool:
    samplers = [getattr(loader, name, None) for name in ("sampler", "batch_sampler")]
    samplers += [getattr(sampler, "sampler", None) for sampler in samplers]
    return any(isinstance(sampler, DistributedSampler) for sampler in samplers)


def has_length(items: object) -> bool:
    try:
        return isinstance(items, Sized) and len(items) >= 0
    except (TypeError, NotImplementedError):
        return False
