"""The loaders of one Trainer call, and what the batch in hand counts for."""

from __future__ import annotations

import importlib
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from lightning_fleet.errors import UnsupportedError
from lightning_fleet.lightning import metrics
from lightning_fleet.lightning.seams import Seam, wrap
from lightning_fleet.pytorch import objects
from lightning_fleet.pytorch.feed import Feed
from lightning_fleet.pytorch.loader import batch_sampler_of, with_batches
from lightning_fleet.pytorch.sharding import has_distributed_sampler, is_indexed, shard
from lightning_fleet.seams import find
from lightning_fleet.training.division import Division, Portion
from lightning_fleet.training.ledger import Ledger


class Batches:
    def __init__(self, trainer: Any, division: Division, undo: ExitStack) -> None:
        self.division = division
        self.is_in_step = False
        self._trainer = trainer
        self._portion = Portion()
        self._forget: Callable[[], None] | None = None
        # Lightning would inject a DistributedSampler, which pads, and only for its own parallel strategies.
        connector = trainer._accelerator_connector
        self._may_shard = connector.use_distributed_sampler
        connector.use_distributed_sampler = False
        undo.callback(setattr, connector, "use_distributed_sampler", self._may_shard)
        wrap(undo, trainer, Seam.BATCH_START, self._on_batch_start)
        wrap(undo, trainer, Seam.BATCH_END, self._on_batch_end)
        wrap(undo, trainer, Seam.EPOCH_END_REACHED, self._on_last_batch_done)
        wrap(undo, trainer, Seam.EPOCH_END, self._on_epoch_end)
        division.ledgers = self._ledgers

    def process(self, loader: Any) -> Any:
        trainer = self._trainer
        if trainer.predicting:
            return self._for_prediction(loader)
        feed = shard(
            loader, self.division, training=trainer.training, is_common=None if self._may_shard else False
        )
        data = f"the {trainer.state.stage.dataloader_prefix} data"
        if trainer.training and trainer.strategy.settings.split_batches and not feed.dealer:
            raise UnsupportedError(
                "split_batches needs a DataLoader over a data set with indices, and this training data "
                "comes in ready-made batches. Turn split_batches off, and divide the batch size yourself."
            )
        self.division.rounds.require_same(data, feed.describe(data))
        return feed

    @property
    def training_feeds(self) -> list[Feed]:
        return _feeds(self._trainer.fit_loop)

    @property
    def portion(self) -> Portion:
        # A step that takes `dataloader_iter` fetches its batches after it has begun.
        loop = self._loop
        if self.is_in_step and hasattr(loop._data_fetcher, "iterator_wrapper"):
            while later := self._take(_feeds(loop)):
                self._portion += later
        return self._portion

    def reset(self) -> None:
        self.is_in_step, self._forget = False, None

    @property
    def _loop(self) -> Any:
        return self._trainer._active_loop

    def _take(self, feeds: list[Feed]) -> Portion | None:
        portions = [feed.portions.popleft() for feed in feeds if feed.portions]
        return sum(portions[1:], portions[0]) if portions else None

    def _on_batch_start(self, stock: Callable[..., None], *arguments: Any, **keywords: Any) -> None:
        stock(*arguments, **keywords)
        loop = self._loop
        feeds = [feed for feed in _feeds(loop) if feed.portions]
        portion = self._take(feeds[:1] if find(loop._combined_loader, "_mode") == "sequential" else feeds)
        self._portion, self.is_in_step = portion or Portion(0, 0), True
        self._forget = metrics.forget_after(self._trainer) if portion and portion.is_ghost else None

    def _on_batch_end(self, stock: Callable[[], None]) -> None:
        if self._forget is not None:
            self._forget()
        self.reset()
        stock()

    def _on_last_batch_done(self, stock: Callable[[], None]) -> None:
        stock()
        self.reset()
        metrics.merge_logged(self._trainer, self.division.rounds)

    def _on_epoch_end(self, stock: Callable[[], None]) -> None:
        for feed in _feeds(self._loop):
            feed.portions.clear()
        metrics.merge_logged(self._trainer, self.division.rounds)
        stock()

    def _ledgers(self) -> list[Ledger]:
        return [feed.dealer.ledger for feed in self.training_feeds if feed.dealer and feed.dealer.ledger]

    def _for_prediction(self, loader: Any) -> Any:
        """Whole batches in turn, and no ghosts: predictions are returned, and nothing waits for them."""
        if not (self._may_shard and is_indexed(loader)) or has_distributed_sampler(loader):
            return loader
        rounds = self.division.rounds
        rounds.require_same("the predict data", {"the length of the predict data": str(len(loader))})
        batches = objects.broadcast(
            rounds, "the order of the data", lambda: [list(batch) for batch in batch_sampler_of(loader)]
        )
        mine = (
            batches[rounds.members.index(rounds.me) :: len(rounds.members)]
            if not rounds.is_detached
            else batches
        )
        package = importlib.import_module(self._trainer.strategy.package)
        wrapper = find(package, "overrides.distributed._IndexBatchSamplerWrapper")
        return with_batches(loader, wrapper(_Listed(mine)))


class _Listed(list[Any]):
    """A list that Lightning can wrap, which copies its attributes."""


def _feeds(loop: Any) -> list[Feed]:
    loaders = loop._combined_loader.flattened if loop._combined_loader is not None else []
    return [loader for loader in loaders if isinstance(loader, Feed)]
