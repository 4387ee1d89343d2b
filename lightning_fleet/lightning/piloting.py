"""A Trainer's facts and the user's wishes, in the terms that the planner and the balancer take."""

from __future__ import annotations

import dataclasses
import math
from typing import Any

from torch.optim import LBFGS

from lightning_fleet.errors import UnsupportedError
from lightning_fleet.lightning.balancer import BalancerBehaviour
from lightning_fleet.settings import Settings
from lightning_fleet.training.planner import Limits
from lightning_fleet.training.steering import Preferences


def find_balancer(trainer: Any) -> BalancerBehaviour | None:
    """The user's, else a new one unless balancing is off."""
    given = [callback for callback in trainer.callbacks if isinstance(callback, BalancerBehaviour)]
    if not given and trainer.strategy.settings.balance:
        given = [trainer.strategy.balancer_class()]
        trainer.callbacks = [*given, *trainer.callbacks]
    return given[0] if given else None


def preferences(balancer: BalancerBehaviour | None, settings: Settings) -> Preferences:
    return dataclasses.replace(balancer.preferences if balancer else Preferences(), balance=settings.balance)


def limits(trainer: Any) -> Limits:
    settings = trainer.strategy.settings
    if any(isinstance(optimizer, LBFGS) for optimizer in trainer.optimizers):
        if settings.compression not in ("auto", "none") or settings.sync_every not in (None, "auto", 1):
            raise UnsupportedError(
                "LBFGS estimates curvature from differences between gradients, so it needs exact ones at "
                'every step. Use compression="none" and sync_every=1.'
            )
        return Limits(exact_only=True)
    if not trainer.lightning_module.automatic_optimization:
        return Limits(longest_interval=1)  # how several optimizers fare apart has not been measured
    batches = min(trainer.num_training_batches, trainer.val_check_batch or math.inf)
    steps = trainer.estimated_stepping_batches
    return Limits.of_run(math.inf if steps < 0 else steps, batches / trainer.accumulate_grad_batches)
