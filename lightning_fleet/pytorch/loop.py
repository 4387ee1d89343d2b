"""A `Loop` over torch modules, optimizers and data loaders."""

from __future__ import annotations

import contextlib
import math
import weakref
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.optim import LBFGS, Optimizer
from torch.utils.data import DataLoader

from lightning_fleet.errors import UnsupportedError
from lightning_fleet.pytorch.memory import Capacity
from lightning_fleet.pytorch.replica import TorchReplica
from lightning_fleet.pytorch.sharding import has_length, shard
from lightning_fleet.settings import Settings
from lightning_fleet.training.division import Portion
from lightning_fleet.training.loop import Loop, Source
from lightning_fleet.training.planner import Limits
from lightning_fleet.training.rounds import Rounds

T = TypeVar("T")


class TorchLoop(Loop):
    def __init__(self, rounds: Rounds, settings: Settings, device: torch.device) -> None:
        self.capacity = Capacity(device)
        self._models, self._optimizers = nn.ModuleList(), list[Optimizer]()
        self._torch = TorchReplica(self._models, self._optimizers.copy)
        self._stepped: set[int] = set()
        self._dropped: list[weakref.ref[nn.Module | Optimizer]] = []
        self._is_syncing = True
        super().__init__(rounds, settings, self._torch, uses_gpu_cores=device.type == "mps")
        self._torch.on_gradient = self.learner.on_gradient

    def restart(self) -> None:
        self.align()
        self._torch.close()
        self._dropped = [weakref.ref(each) for each in (*self._models, *self._optimizers)] or self._dropped
        del self._models[:], self._optimizers[:]
        super().restart()
        self._torch.on_gradient = self.learner.on_gradient

    def add_model(self, model: nn.Module) -> None:
        if model not in self._models:
            self.align()
            self._models.append(model)
            self.admit(self._torch.describe())

    def add_optimizer(self, optimizer: Optimizer) -> None:
        if isinstance(optimizer, LBFGS):
            raise UnsupportedError(
                "LBFGS's line search needs one loss on every machine, which a loop of your own does not give "
                "it. Use another optimizer, or Lightning's Trainer."
            )
        if optimizer not in self._optimizers:
            self._optimizers.append(optimizer)

    @contextlib.contextmanager
    def no_sync(self, enabled: bool = True) -> Iterator[None]:
        before, self._is_syncing = self._is_syncing, not enabled
        try:
            yield
        finally:
            self._is_syncing = before

    def backward(self, loss: Tensor, run: Callable[[Tensor], object], scaler: Any) -> None:
        """`run` does the backward pass, with the `scaler` if there is one."""
        self._take_back()
        self.capacity.after_forward(self.portion.count if self.portion else 0)
        self.learner.pilot.capacity = self.capacity.samples
        factor = self.begin_backward(completes=self._is_syncing, loss_scale=_scale(scaler))
        run(loss if factor == 1 else loss * factor)
        if self._is_syncing:
            self.synchronize(float(loss.detach().sum()), _scale(scaler))  # waits for the device

    def flush(self, optimizer: Optimizer | None, scaler: Any) -> None:
        """Its gradients, or all, are about to be used. Synchronise any that bypassed `backward`."""
        self._take_back()
        optimizers = [optimizer] if optimizer else self._optimizers
        tensors = {
            id(tensor) for each in optimizers for group in each.param_groups for tensor in group["params"]
        }
        parameters = self._torch.parameters() if self._is_syncing else ()
        if any(item.has_new_gradient() and id(item.tensor) in tensors for item in parameters):
            self.take_gradients(0.0, loss_scale=_scale(scaler))

    def step(self, optimizer: Optimizer, run: Callable[[], T], scaler: Any) -> T:
        self.flush(optimizer, scaler)
        result = run()
        self._stepped.add(id(optimizer))
        if self._stepped >= set(map(id, self._optimizers)):
            self._stepped.clear()
            self.end_batch()
        return result

    def _take_back(self) -> None:
        """Scripts also restart merely to free memory, and then train on with what they had."""
        dropped, self._dropped = self._dropped, []
        for each in [reference() for reference in dropped if not self._models]:
            if isinstance(each, Optimizer):
                self.add_optimizer(each)
            elif each is not None:
                self.add_model(each)

    def _limits(self) -> Limits:
        return super()._limits() if len(self._optimizers) == 1 else Limits(longest_interval=1)


def _scale(scaler: Any) -> float:
    return 1.0 if scaler is None else float(scaler.get_scale())


class LoopLoader(DataLoader[Any]):
    """The user's loader, with all its attributes, yielding this machine's part of each global batch."""

    def __init__(self, loader: DataLoader[Any], loop: TorchLoop, *, is_common: bool | None) -> None:
        vars(self).update(vars(loader))
        self.is_at_end = False
        self.skip = 0
        self._loop = loop
        self._feed = shard(loader, loop.division, training=True, is_common=is_common)
        self._source = Source(self._feed.dealer, len(self) if has_length(self._feed) else math.inf)
        loop.rounds.require_same("the data", self._feed.describe("the data"))

    def __getattr__(self, name: str) -> Any:
        if name == "_feed":
            raise AttributeError(name)
        return getattr(self._feed.original, name)

    def __len__(self) -> int:
        return max(0, len(self._feed) - self.skip)

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        return self._loop.follow(self._source, self._batches())

    def _batches(self) -> Iterator[tuple[Any, Portion]]:
        if self._feed.dealer and not self._source.is_training:
            self._feed.dealer.training, self._feed.dealer.is_even = torch.is_grad_enabled(), True
        for batch, portion, is_last in self._feed.with_ends(self.skip):
            self.is_at_end = is_last
            self._loop.capacity.before_forward()
            yield batch, portion
