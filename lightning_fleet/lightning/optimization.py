"""Where the fleet's gradients enter Lightning's step: after accumulation, before unscaling and clipping."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.optim import LBFGS, Optimizer

from lightning_fleet.lightning.batches import Batches
from lightning_fleet.pytorch.memory import Capacity
from lightning_fleet.pytorch.replica import TorchReplica, scale_of
from lightning_fleet.training.division import Accumulation
from lightning_fleet.training.learner import Learner
from lightning_fleet.training.transfer import decode, encode

WEIGHT_KEY = "fleet_weight"


class Optimization:
    def __init__(self, trainer: Any, learner: Learner, replica: TorchReplica, batches: Batches) -> None:
        self._trainer = trainer
        self._learner = learner
        self._replica = replica
        self._batches = batches
        self._accumulation = Accumulation()
        self._reported: float | None = None
        self._counted_batch = -1
        self._capacity = Capacity(trainer.strategy.root_device)

    def restart(self) -> None:
        self._accumulation = Accumulation()

    def before_training_step(self) -> None:
        self._capacity.before_forward()

    def after_training_step(self, output: Any) -> Any:
        self._reported = None
        if not self._is_automatic:
            return output
        if output is None:
            # Lightning refuses a skipped step on more than one machine. Here it is a batch of no weight.
            self._reported = None if self._trainer.accumulate_grad_batches > 1 else 0.0
            return torch.zeros((), device=self._trainer.strategy.root_device, requires_grad=True)
        if isinstance(output, Mapping) and WEIGHT_KEY in output:
            self._reported = float(output[WEIGHT_KEY])
            if not 0 <= self._reported < math.inf:
                raise ValueError(
                    f"{WEIGHT_KEY} is {self._reported}. Give the count that the loss is a mean over."
                )
        return output

    def backward(self, loss: Tensor, run: Callable[[Tensor], None]) -> None:
        trainer = self._trainer
        if not trainer.training:
            return run(loss)
        self._capacity.after_forward(self._batches.portion.count)
        self._learner.pilot.capacity = self._capacity.samples
        factor = self._add_batch()
        is_last = not (self._is_automatic and trainer.fit_loop._should_accumulate())
        if is_last:
            self._learner.begin_backward(self._accumulation.factor, self._loss_scale)
        run(loss * factor if self._is_automatic and factor != 1 else loss)
        if is_last:
            self._synchronize(float(loss.detach().sum()) / self._loss_scale)  # waits for the device
        return None

    def before_step(self, optimizer: Optimizer, closure: Callable[[], Any]) -> Callable[[], Any]:
        """The closure to give the optimizer."""

        def agreed_closure() -> Any:
            loss = closure()
            if not self._is_automatic and any(item.has_new_gradient() for item in self._replica.parameters()):
                self._add_batch()  # gradients that did not come through manual_backward
                self._synchronize(0.0)
            if self._is_automatic and self._learner.loss is None:
                return None
            if isinstance(optimizer, LBFGS) and isinstance(loss, Tensor):
                return torch.full_like(loss, self._learner.loss or 0.0)  # its line search must agree too
            return loss

        return agreed_closure

    @property
    def _is_automatic(self) -> bool:
        return bool(self._trainer.lightning_module.automatic_optimization)

    @property
    def _loss_scale(self) -> float:
        return scale_of(getattr(self._trainer.precision_plugin, "scaler", None))

    def _add_batch(self) -> float:
        portion, batch = self._batches.portion, self._trainer.fit_loop.total_batch_idx
        fraction = portion.count / portion.total if portion.total else 1.0
        if self._reported is not None:
            fraction = 0.0 if portion.is_ghost else self._reported
            if self._trainer.accumulate_grad_batches > 1:  # then each batch needs its own total
                notes = self._learner.rounds.exchange(WEIGHT_KEY, encode(fraction))
                fraction /= sum(decode(note, float) for note in notes) or 1.0
        samples = portion.count if batch != self._counted_batch else 0
        self._counted_batch = batch
        return self._accumulation.add(fraction, samples)

    def _synchronize(self, loss: float) -> None:
        batches, self._accumulation = self._accumulation, Accumulation()
        self._learner.synchronize(batches, loss, self._trainer.should_stop, self._loss_scale)
