"""One job, a perceptron under SGD, written as a user of each framework would write it.

Each function trains on the fleet or `alone`, and returns the weights. The tests assert their outcomes, and
`benchmarks.adapters` times them.
"""

import itertools
import os
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import lightning as L
import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from benchmarks import harness, room
from lightning_fleet.registration import ACCELERATE_MARKER

RATE, MOMENTUM = 0.02, 0.5


@dataclass
class Job:
    batch_size: int = 8
    samples: int = 100
    epochs: int = 2
    width: int = 64
    alone: bool = False
    seed: int = 0
    seconds_per_sample: float = 0.0  # of stand-in compute
    on_batch: Callable[[int, list[int]], bool | None] = lambda step, indices: None  # True ends the training

    def data(self) -> tuple[np.ndarray, ...]:
        inputs = np.random.default_rng(0).standard_normal((self.samples, 16), np.float32)
        return inputs, np.sin(inputs[:, :1]) + inputs[:, 1:2] * inputs[:, 2:3], np.arange(self.samples)

    def loader(self) -> DataLoader[Any]:
        return DataLoader(TensorDataset(*map(torch.from_numpy, self.data())), self.batch_size)

    def batches(self, loader: Iterable[Any]) -> Iterator[Any]:
        for step, batch in enumerate(itertools.chain.from_iterable(itertools.repeat(loader, self.epochs))):
            is_last = self.on_batch(step, batch[2].tolist())
            yield batch
            if is_last:
                return

    def layers(self, library: Any) -> Any:
        torch.manual_seed(self.seed)
        width = self.width
        hidden = [library.Linear(16, width), library.Tanh(), library.Linear(width, width), library.Tanh()]
        return library.Sequential(*hidden, library.Linear(width, 1))

    def loss(self, model: Any, batch: Any) -> torch.Tensor:
        began, seconds = time.perf_counter(), self.seconds_per_sample * len(batch[0])
        return room.stretch(model, nn.functional.mse_loss(model(batch[0]), batch[1]), began, seconds)

    def fit(self, module: L.LightningModule) -> None:
        job = self

        class Watch(L.Callback):
            def on_train_batch_start(self, trainer: L.Trainer, _: Any, batch: Any, *__: Any) -> None:
                trainer.should_stop |= bool(job.on_batch(trainer.global_step, batch[2].tolist()))

        strategy = "alone" if self.alone else "macfleet"
        harness.trainer(strategy, max_epochs=self.epochs, callbacks=[Watch()]).fit(module, self.loader())


def sgd(parameters: Iterable[torch.Tensor]) -> torch.optim.Optimizer:
    return torch.optim.SGD(parameters, RATE, MOMENTUM)


def with_lightning(job: Job) -> dict[str, Any]:
    class Module(L.LightningModule):
        def training_step(self, batch: Any) -> torch.Tensor:
            return job.loss(self.net, batch)

        def configure_optimizers(self) -> Any:
            return sgd(self.parameters())

    module = Module()
    module.net = job.layers(nn)
    job.fit(module)
    return module.net.state_dict()


def with_accelerate(job: Job) -> dict[str, Any]:
    if not job.alone:
        os.environ[ACCELERATE_MARKER] = "true"  # as the launcher does
    from accelerate import Accelerator

    accelerator, model = Accelerator(cpu=True), job.layers(nn)
    model, optimizer, loader = accelerator.prepare(model, sgd(model.parameters()), job.loader())
    for batch in job.batches(loader):
        accelerator.backward(job.loss(model, batch))
        optimizer.step()
        optimizer.zero_grad()
    return model.state_dict()


def with_fabric(job: Job) -> dict[str, Any]:
    fabric, model = L.Fabric(accelerator="cpu", strategy="auto" if job.alone else "macfleet"), job.layers(nn)
    fabric.launch()
    model, optimizer = fabric.setup(model, sgd(model.parameters()))
    for batch in job.batches(fabric.setup_dataloaders(job.loader())):
        fabric.backward(job.loss(model, batch))
        optimizer.step()
        optimizer.zero_grad()
    return model.state_dict()


def with_mlx(job: Job) -> dict[str, Any]:
    import mlx.core as mx
    import mlx.optimizers

    from lightning_fleet import MLXFleet

    model, loss_fn = _mlx_model(job)
    optimizer, step = mlx.optimizers.SGD(RATE, MOMENTUM), mlx.nn.value_and_grad(model, loss_fn)
    with nullcontext() if job.alone else MLXFleet(model, optimizer) as fleet:
        if fleet:
            loader = fleet.shard(*job.data(), batch_size=job.batch_size)
        else:
            loader = [[mx.array(part.numpy()) for part in batch] for batch in job.loader()]
        for batch in job.batches(loader):
            deadline = time.perf_counter() + job.seconds_per_sample * len(batch[0])
            loss, gradients = step(model, batch)
            mx.eval(loss, gradients)
            room.wait_until(deadline)
            optimizer.update(model, fleet.average(gradients, loss) if fleet else gradients)
            mx.eval(model.parameters(), optimizer.state)
    return _mlx_weights(model)


def with_mlx_module(job: Job) -> dict[str, Any]:
    from lightning_fleet import MLXModule

    class Module(MLXModule):
        def training_step(self, batch: Any) -> torch.Tensor:
            deadline = time.perf_counter() + job.seconds_per_sample * len(batch[0])
            loss = self.loss(batch)
            room.wait_until(deadline)
            return loss

    model, loss_fn = _mlx_model(job)
    job.fit(Module(model, loss_fn, sgd))
    return _mlx_weights(model)


def _mlx_model(job: Job) -> tuple[Any, Callable[[Any, Any], Any]]:
    import mlx.core as mx
    import mlx.nn

    mx.random.seed(job.seed)
    return job.layers(mlx.nn), lambda model, batch: mlx.nn.losses.mse_loss(model(batch[0]), batch[1])


def _mlx_weights(model: Any) -> dict[str, torch.Tensor]:
    from mlx.utils import tree_flatten

    return {name: torch.tensor(np.array(array)) for name, array in tree_flatten(model.parameters())}


ADAPTERS = {
    "Lightning": with_lightning,
    "Accelerate": with_accelerate,
    "Fabric": with_fabric,
    "MLXModule": with_mlx_module,
    "MLXFleet": with_mlx,
}
