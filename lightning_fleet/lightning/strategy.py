"""The strategy, apart from its base class, which differs between Lightning's two packages.

It is not a ParallelStrategy, because Lightning refuses those wherever MPS is available.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from pathlib import PurePath
from typing import TYPE_CHECKING, Any, ClassVar, TypeVar

from torch import Tensor
from torch.optim import Optimizer

from lightning_fleet.errors import UnsupportedError
from lightning_fleet.lightning import checkpoints
from lightning_fleet.lightning.balancer import BalancerBehaviour
from lightning_fleet.lightning.fit import Fit
from lightning_fleet.lightning.launcher import Call, Launcher
from lightning_fleet.lightning.seams import allow_compiled_modules
from lightning_fleet.lightning.strategy_base import StrategyBase
from lightning_fleet.pytorch.c10d import exchange
from lightning_fleet.pytorch.eager import eager
from lightning_fleet.registration import NAME
from lightning_fleet.training import Rounds
from lightning_fleet.training.script.live_kernel import cell_fleet
from lightning_fleet.utils.seams import moved

if TYPE_CHECKING:
    from lightning.pytorch.strategies import Strategy as _Base
else:
    _Base = object

T = TypeVar("T")


class FleetBehaviour(StrategyBase, _Base):
    """The Trainer's strategy interface, passed on to the `Call` under way."""

    package: ClassVar[str]
    balancer_class: ClassVar[type[BalancerBehaviour]]
    strategy_name = NAME
    is_distributed = True
    call: Call | None = None
    _progress_bar: Any = None

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "call": None}

    @property
    def rounds(self) -> Rounds | None:
        return self.call.rounds if self.call else None

    @property
    def node_rank(self) -> int:
        # With no shared disk, every machine must run prepare_data, which comes before set-up.
        return self.global_rank if self.call and self.call.is_set_up else 0

    # A Trainer call, from start to end

    def _configure_launcher(self) -> None:
        self._launcher = Launcher(self)  # type: ignore[assignment]
        allow_compiled_modules(self.package, FleetBehaviour)

    def setup_environment(self) -> None:
        if self.call is None:
            raise moved(self.package, "Strategy._launcher or _configure_launcher")
        super().setup_environment()
        self._warn_of_idle_devices()
        self._call.on_connected()
        bar = self._trainer.progress_bar_callback
        self._progress_bar = bar if getattr(bar, "is_enabled", False) else None

    def model_to_device(self) -> None:
        assert self.model is not None
        self.model.to(self.root_device)

    def setup(self, trainer: Any) -> None:
        super().setup(trainer)
        if self._progress_bar is not None:
            self._progress_bar.enable()  # each machine has its own screen
        if self._call.fit is not None:
            self._call.checkpoints.make_folders()
            self._call.fit.set_up()
        else:
            self._call.align_for_evaluation()

    def process_dataloader(self, dataloader: object) -> object:
        return self.call.batches.process(dataloader) if self.call and self.call.is_set_up else dataloader

    def training_step(self, *arguments: Any, **keywords: Any) -> Any:
        self._fit.optimization.before_training_step()
        output = super().training_step(*arguments, **keywords)
        self._call.batches.totals.note_output(output)
        return self._fit.optimization.after_training_step(output)

    @eager
    def backward(
        self, closure_loss: Tensor, optimizer: Optimizer | None, *arguments: Any, **keywords: Any
    ) -> Tensor:
        # As in the base class, but `on_after_backward` sees the fleet's gradients, as it does under DDP.
        plugin, module = self.precision_plugin, self._trainer.lightning_module
        loss = plugin.pre_backward(closure_loss, module)

        def run(weighted: Tensor) -> None:
            plugin.backward(weighted, module, optimizer, *arguments, **keywords)

        if self._call.fit is None:
            run(loss)
        else:
            self._call.fit.optimization.backward(loss, run)
        return plugin.post_backward(loss, module)

    @eager
    def optimizer_step(
        self, optimizer: Optimizer, closure: Callable[[], Any], model: Any = None, **keywords: Any
    ) -> Any:
        if self._call.fit is not None and self._trainer.training:
            closure = self._call.fit.optimization.before_step(optimizer, closure)
        return super().optimizer_step(optimizer, closure, model, **keywords)

    # Collectives

    @eager
    def barrier(self, name: str | None = None) -> None:
        if self.call is not None:
            if name == "pre_setup":
                self.call.before_setup()
            elif name and name.endswith("_dataloader()"):
                self.call.batches.expect_loaders()
            self.call.rounds.exchange(f"a barrier ({name})" if name else "a barrier")

    def broadcast(self, obj: T, src: int = 0) -> T:
        caller = sys._getframe(1).f_globals.get("__name__", "")
        # Lightning broadcasts rank 0's log and checkpoint folders, which other machines do not have.
        if self.call is None or (isinstance(obj, str | PurePath) and caller.startswith(self.package)):
            return obj
        return self._broadcast(self.call.rounds, obj, src)

    @eager
    def reduce(self, tensor: Tensor | Any, group: Any = None, reduce_op: Any = "mean") -> Tensor | Any:
        if self.call is None:
            return tensor
        return exchange.reduce(self.call.rounds, tensor, reduce_op)

    def all_gather(self, tensor: Tensor, group: Any = None, sync_grads: bool = False) -> Tensor:
        if self._call.rounds in cell_fleet.left:
            raise UnsupportedError(
                "In a live kernel the fleet lasts for one cell, so this would gather only this machine's "
                "part. Call all_gather in the cell that runs the Trainer."
            )
        return exchange.stack_all(self._call.rounds, tensor if sync_grads else tensor.detach())

    # Checkpoints

    def save_checkpoint(self, checkpoint: dict[str, Any], filepath: Any, storage_options: Any = None) -> None:
        if self.call is None:
            return super().save_checkpoint(checkpoint, filepath, storage_options)
        if self.call.fit is not None:
            checkpoint[checkpoints.KEY] = self.call.fit.fleet_part()
            self.call.fit.saves.note_save(str(filepath))
        return self.call.checkpoints.save(checkpoint, str(filepath), storage_options)

    def remove_checkpoint(self, filepath: Any) -> None:
        if self._call.fit is not None:
            self._call.fit.saves.note_removal(str(filepath))
        self._call.checkpoints.remove(str(filepath))

    @property
    def _trainer(self) -> Any:
        assert self.lightning_module is not None
        return self.lightning_module.trainer

    @property
    def _call(self) -> Call:
        if self.call is None:
            raise UnsupportedError(
                "The fleet forms when the Trainer runs. Call fit, validate, test or predict first."
            )
        return self.call

    @property
    def _fit(self) -> Fit:
        assert self._call.fit is not None
        return self._call.fit
