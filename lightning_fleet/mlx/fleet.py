"""A native MLX loop on the fleet. All communication is outside the graph."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator, Sized
from pathlib import Path
from typing import Any, Self

import mlx.core as mx
import numpy as np
from mlx import nn
from mlx.utils import tree_map_with_path

from lightning_fleet.errors import MismatchError, SettingsError
from lightning_fleet.membership import describe
from lightning_fleet.mlx import arrays
from lightning_fleet.mlx.replica import MLXReplica
from lightning_fleet.settings import Settings
from lightning_fleet.training.dealer import Dealer
from lightning_fleet.training.division import Portion
from lightning_fleet.training.folders import newest_copy
from lightning_fleet.training.loop import Loop, Source, join
from lightning_fleet.training.transfer import decode, encode


class MLXFleet:
    """Waits for the other machines, and gives `model` the leader's weights. See docs/mlx.md.

    Args:
        optimizer: If given, its state is kept equal too where unlike hardware rounds differently.
        settings: Those of docs/settings.md.
    """

    def __init__(self, model: nn.Module, optimizer: Any = None, **settings: Any) -> None:
        resolved = Settings.resolve(**settings)
        self._replica = MLXReplica(model, optimizer)
        is_on_gpu = mx.default_device().type == mx.gpu
        self._loop = Loop(join(resolved), resolved, self._replica, uses_gpu_cores=is_on_gpu)
        self._loop.admit(self._replica.describe())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is None:
            self._loop.restart()
        else:
            self._loop.rounds.fleet.close(describe(error))

    @property
    def rank(self) -> int:
        return self._loop.rounds.rank

    @property
    def size(self) -> int:
        return self._loop.rounds.size

    def shard(self, *data: Any, batch_size: int, shuffle: bool = False, seed: int | None = None) -> Shards:
        """This machine's part of each global batch of one or more equally long arrays or sequences."""
        return Shards(self._loop, data, batch_size, np.random.default_rng(seed) if shuffle else None)

    def average(self, gradients: Any, loss: Any = 0.0, *, weight: Any = None) -> Any:
        """The gradients to give the optimizer. `weight` is what `loss` is a mean over, if not samples."""
        loop, given = self._loop, arrays.leaves(gradients)
        mx.eval(gradients, loss)
        self._replica.refresh()
        weights = {each.name: each for each in self._replica.parameters() if each.is_trainable}
        if strays := [name for name, array in given.items() if name not in weights and array.size]:
            raise MismatchError(
                f"There is a gradient for {strays[0]}, which is not a trainable parameter of the model "
                "that MLXFleet was given. Pass the tree that nn.value_and_grad(model, ...) returns."
            )
        for name, each in weights.items():
            each.grad = given.get(name)
        loop.take_gradients(float(loss), weight=None if weight is None else float(weight))
        means = {name: each.grad for name, each in weights.items() if each.grad is not None}
        for each in weights.values():
            each.grad = None
        return tree_map_with_path(
            lambda name, own: means[name] if name in means else mx.zeros_like(own), gradients
        )

    def mean(self, value: Any, weight: Any = None) -> float:
        """Of a number on every machine: by `weight`, else by the batch in hand, else evenly."""
        portion = self._loop.portion or Portion()
        weight = 0.0 if portion.is_ghost else float(portion.count if weight is None else weight)
        notes = self._loop.rounds.exchange("a mean", encode((float(value), weight)))
        pairs = [pair for note in notes if (pair := decode(note, tuple[float, float]))[1]]
        total = sum(each for _, each in pairs)
        return sum(value * each for value, each in pairs) / total if total else math.nan

    def align(self) -> None:
        """Make the model the same on every machine, as before saving it in mid-pass. All must call it."""
        self._loop.align()

    @contextlib.contextmanager
    def checkpoint(self, path: str | Path) -> Iterator[str]:
        """The newest copy of a file or folder that any machine has, to load from within the block."""
        self._loop.align()
        with newest_copy(self._loop.rounds, Path(path).expanduser()) as here:
            yield str(here)
        self._loop.align(force=True)


class Shards(Sized):
    """Iterate it once for each epoch. An array yields an array, and any other sequence a list."""

    def __init__(
        self, loop: Loop, data: tuple[Any, ...], batch_size: int, chance: np.random.Generator | None
    ) -> None:
        lengths = {len(each) for each in data}
        if len(lengths) != 1 or not isinstance(batch_size, int) or batch_size < 1:
            raise SettingsError(
                f"Cannot shard data of lengths {list(map(len, data))} with batch_size={batch_size!r}: "
                "give sequences of one length, and a whole number above 0."
            )
        self._loop, self._data, self._chance = loop, data, chance
        [self._samples] = lengths
        self._dealer = Dealer(loop.division, self._samples, batch_size, training=True)
        self._dealer.is_even = True
        self._steps = self._dealer.steps(-(-self._samples // batch_size), drop_last=False)
        self._source = Source(self._dealer, self._steps)
        job = {"the length of the data": str(self._samples), "the batch size of the data": str(batch_size)}
        loop.rounds.require_same("the data", job)

    def __len__(self) -> int:
        return self._steps

    def __iter__(self) -> Iterator[Any]:
        return self._loop.follow(self._source, self._batches())

    def _batches(self) -> Iterator[tuple[Any, Portion]]:
        # Every machine draws, so that whichever leads next goes on with the same series.
        order = self._chance.permutation(self._samples) if self._chance else np.arange(self._samples)
        ledger = self._dealer.begin_pass(
            order.astype("<i8").tobytes,
            lambda drawn: self._dealer.cut(drawn.view("<i8").tolist(), self._steps),
        )
        for hand in self._dealer.hands(ledger):
            parts = tuple(_take(each, hand.keys) for each in self._data)
            yield parts if len(parts) > 1 else parts[0], hand.portion


def _take(data: Any, keys: list[int]) -> Any:
    if isinstance(data, mx.array):
        return data[mx.array(keys)]
    return mx.array(data[keys]) if isinstance(data, np.ndarray) else [data[key] for key in keys]
