"""Every private method of Lightning and torchmetrics that we wrap, and the way we wrap one."""

from __future__ import annotations

import enum
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from lightning_fleet.seams import find


class Seam(enum.Enum):
    """By its path from the trainer."""

    RESUME = "_checkpoint_connector.resume_start"
    DUMP_CHECKPOINT = "_checkpoint_connector.dump_checkpoint"
    SIGTERM = "_signal_connector._sigterm_notifier_fn"
    BATCH_START = "_logger_connector.on_batch_start"
    BATCH_END = "_logger_connector.on_batch_end"
    EPOCH_END_REACHED = "_logger_connector.epoch_end_reached"
    EPOCH_END = "_logger_connector.on_epoch_end"
    FIT = "fit_loop.run"
    EPOCH = "fit_loop.advance"
    EPOCH_HOOKS = "fit_loop.on_advance_end"
    VALIDATION = "fit_loop.epoch_loop.val_loop.run"
    STEP = "fit_loop.epoch_loop.advance"
    BROADCAST_SIGTERM = "fit_loop.epoch_loop._broadcast_sigterm_tensor"
    SHOULD_VALIDATE = "fit_loop.epoch_loop._should_check_val_fx"


class _Wrapper:
    def __init__(self, stock: Callable[..., Any], around: Callable[..., Any]) -> None:
        self._stock = stock
        self._around = around

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        return self._around(self._stock, *arguments, **keywords)

    def __reduce__(self) -> tuple[Any, ...]:
        # Spawned loader workers may be sent the whole trainer, and must not get the fleet with it.
        return object, ()


def wrap(undo: ExitStack, trainer: object, seam: Seam, around: Callable[..., Any]) -> None:
    """Until `undo` closes, the seam calls `around(stock, *arguments)`. Only this trainer is affected."""
    path, _, name = seam.value.rpartition(".")
    stock = find(trainer, seam.value)
    owner = find(trainer, path)
    setattr(owner, name, _Wrapper(stock, around))
    undo.callback(delattr, owner, name)
