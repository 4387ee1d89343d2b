"""A loader that Accelerate would have prepared, shared out by the fleet instead."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator
from typing import Any

import torch
from accelerate import Accelerator
from accelerate.data_loader import prepare_data_loader
from accelerate.utils import recursively_apply, send_to_device
from torch import Tensor
from torch.utils.data import DataLoader

from lightning_fleet.errors import UnsupportedError
from lightning_fleet.pytorch.loop import LoopLoader, TorchLoop


class FleetLoader(LoopLoader):
    _is_accelerate_prepared = True
    remainder = 0  # nothing is padded, so Accelerate has nothing to cut off

    def __init__(
        self, loader: DataLoader[Any], loop: TorchLoop, accelerator: Accelerator, *, moves: bool
    ) -> None:
        if accelerator.use_stateful_dataloader:
            raise UnsupportedError(
                "use_stateful_dataloader saves one machine's place in the data, and a fleet has one place "
                "for all. Turn it off, and resume with accelerator.skip_first_batches."
            )
        single = prepare_data_loader(
            loader,
            num_processes=1,
            process_index=0,
            dispatch_batches=False,
            use_seedable_sampler=accelerator.use_seedable_sampler,
            data_seed=accelerator.dataloader_config.data_seed,
        )
        super().__init__(single.base_dataloader, loop, is_common=True)  # scripts leave sharding to Accelerate
        self._single = single
        self._size = loader.batch_size or getattr(loader.batch_sampler, "batch_size", None) or 1
        self._gradients = accelerator.gradient_state
        self._device = accelerator.device if moves else None

    @property
    def end_of_dataloader(self) -> bool:
        return self.is_at_end

    @property
    def total_batch_size(self) -> int:
        return self._size * self._loop.division.span

    @property
    def total_dataset_length(self) -> int:
        return int(self._single.total_dataset_length)

    def set_epoch(self, epoch: int) -> None:
        self._single.set_epoch(epoch)

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        self.set_epoch(self._single.iteration)
        self._gradients._add_dataloader(self)
        try:
            for batch in super().__iter__():
                yield batch if self._device is None else send_to_device(batch, self._device)
            self._single.iteration += 1
        finally:
            self._gradients._remove_dataloader(self)

    def without_padding(self, data: Any) -> Any:
        """Nothing of a ghost batch; and of a short last batch, no more rows than it had."""
        portion = self._loop.portion
        if portion is None or not (portion.is_ghost or self.is_at_end):
            return data

        def cut(tensor: Tensor) -> Tensor:
            rows: Tensor = torch.atleast_1d(tensor)
            return rows[: portion.count] if portion.is_ghost or len(rows) == self._size else rows

        try:
            return recursively_apply(cut, data, error_on_other_type=True)
        except TypeError:
            return [] if portion.is_ghost else data


def skip_first_batches(stock: Callable[..., Any], dataloader: Any, num_batches: int = 0) -> Any:
    if not isinstance(dataloader, FleetLoader):
        return stock(dataloader, num_batches)
    rest = copy.copy(dataloader)
    rest.skip += num_batches
    return rest
