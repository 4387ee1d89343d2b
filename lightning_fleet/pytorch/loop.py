"""A `Loop` over torch modules, optimizers and data loaders."""

from __future__ import annotations

import contextlib
import functools
import math
import weakref
from collections.abc import Callable, Iterator
from typing import Any, Self, TypeVar

import torch
from torch import Tensor, nn
from torch.optim import LBFGS, Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.data import DataLoader

from lightning_fleet.errors import UnsupportedError
from lightning_fleet.pytorch.eager import eager
from lightning_fleet.pytorch.memory import Capacity
from lightning_fleet.pytorch.replica import TorchReplica, scale_of
from lightning_fleet.pytorch.sharding import has_length, shard
from lightning_fleet.settings import Settings
from lightning_fleet.training.division import Portion
from lightning_fleet.training.loop import Loop, Source
from lightning_fleet.training.planner import Limits
from lightning_fleet.training.rounds import Rounds

T = TypeVar("T")
_END = object()
_prepared: weakref.WeakSet[Optimizer] = weakref.WeakSet()
_newest: list[TorchLoop] = []  # the last to get a model; held, so that it lasts equally long on all machines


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
        _newest[:] = [self]
        _watch_other_optimizers()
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
        _prepared.add(optimizer)
        if optimizer not in self._optimizers:
            self._optimizers.append(optimizer)

    def is_trained_by(self, optimizer: Optimizer) -> bool:
        models = [*self._models, *(reference() for reference in self._dropped)]
        ours = (id(tensor) for each in models if isinstance(each, nn.Module) for tensor in each.parameters())
        return not _tensors_of([optimizer]).isdisjoint(ours)

    @contextlib.contextmanager
    def no_sync(self, enabled: bool = True) -> Iterator[None]:
        before, self._is_syncing = self._is_syncing, not enabled
        try:
            yield
        finally:
            self._is_syncing = before

    @eager
    def backward(self, loss: Tensor, run: Callable[[Tensor], object], scaler: Any) -> None:
        """`run` does the backward pass, with the `scaler` if there is one."""
        self._take_back()
        self.capacity.after_forward(self.portion.count if self.portion else 0)
        self.learner.pilot.capacity = self.capacity.samples
        factor = self.begin_backward(completes=self._is_syncing, loss_scale=scale_of(scaler))
        run(loss if factor == 1 else loss * factor)
        if self._is_syncing:
            self.synchronize(float(loss.detach().sum()), scale_of(scaler))  # waits for the device

    @eager
    def flush(self, optimizer: Optimizer | None, scaler: Any) -> None:
        """Its gradients, or all, are about to be used. Synchronise any that bypassed `backward`."""
        self._take_back()
        tensors = _tensors_of([optimizer] if optimizer else self._optimizers)
        parameters = self._torch.parameters() if self._is_syncing else ()
        if any(item.has_new_gradient() and id(item.tensor) in tensors for item in parameters):
            self.take_gradients(0.0, loss_scale=scale_of(scaler))

    @eager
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


@functools.cache
def _watch_other_optimizers() -> None:
    """Under DDP, `loss.backward()` and an optimizer that was never prepared still train one model."""

    @eager
    def before_step(optimizer: Optimizer, *_: object) -> None:
        if _newest and optimizer not in _prepared and _newest[0].is_trained_by(optimizer):
            _newest[0].flush(optimizer, None)

    register_optimizer_step_pre_hook(before_step)


def stop_watching_optimizers() -> None:
    """What trains the models from here on is no loop of ours."""
    _newest.clear()


def _tensors_of(optimizers: list[Optimizer]) -> set[int]:
    return {id(tensor) for each in optimizers for group in each.param_groups for tensor in group["params"]}


@eager
def _fetch(batches: Iterator[Any]) -> Any:
    return next(batches, _END)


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

    def __copy__(self) -> Self:
        twin = object.__new__(type(self))
        vars(twin).update(vars(self))
        return twin

    def __reduce__(self) -> tuple[Any, ...]:
        # Spawned workers get it if their data set or collate function can reach it. The fleet stays here.
        original = self._feed.original
        return object.__new__, (type(original),), vars(original) | {"_iterator": None}

    def __len__(self) -> int:
        return max(0, len(self._feed) - self.skip)

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        with contextlib.closing(self._loop.follow(self._source, self._batches())) as batches:
            while (batch := _fetch(batches)) is not _END:
                yield batch

    def _batches(self) -> Iterator[tuple[Any, Portion]]:
        if self._feed.dealer and not self._source.is_training:
            self._feed.dealer.training, self._feed.dealer.is_even = torch.is_grad_enabled(), True
        for batch, portion, is_last in self._feed.with_ends(self.skip):
            self.is_at_end = is_last
            self._loop.capacity.before_forward()
            yield batch, portion
