"""One `fit` on one machine: it starts with the others or catches up with them, as often as it must."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Collection
from contextlib import ExitStack, nullcontext
from typing import Any

from lightning_fleet.lightning import checkpoints, preferences, snapshot
from lightning_fleet.lightning.batches import Batches
from lightning_fleet.lightning.evaluation import Evaluation
from lightning_fleet.lightning.missed_saves import SaveLog
from lightning_fleet.lightning.optimization import Optimization
from lightning_fleet.lightning.seams import Seam, wrap
from lightning_fleet.net import Buffer
from lightning_fleet.pytorch import backward, batch_norm, saving
from lightning_fleet.pytorch.c10d import objects
from lightning_fleet.pytorch.loop import stop_watching_optimizers
from lightning_fleet.pytorch.replica import TorchReplica
from lightning_fleet.pytorch.staging import from_host
from lightning_fleet.training import Job, Manager, TrainingState
from lightning_fleet.training.data.sampler import group_samplers, set_training_data
from lightning_fleet.training.script.randomness import streams
from lightning_fleet.utils.terminal import count, log

_SHARED_ARGUMENTS = (
    "max_epochs", "max_steps", "accumulate_grad_batches", "limit_train_batches", "limit_val_batches",
    "val_check_interval", "check_val_every_n_epoch", "gradient_clip_val",
)  # fmt: skip


class Fit:
    """Drives a manager from the Trainer's fit loop, and takes and loads that loop's snapshots."""

    def __init__(
        self, trainer: Any, manager: Manager, replica: TorchReplica, batches: Batches, undo: ExitStack
    ) -> None:
        self.optimization = Optimization(trainer, manager, replica, batches)
        self.saves = SaveLog(trainer, manager.rounds)
        self._trainer = trainer
        self._manager = manager
        self._rounds = manager.rounds
        self._replica = replica
        self._batches = batches
        self._evaluation = Evaluation(trainer, trainer.fit_loop.epoch_loop.val_loop, batches)
        self._resumed: TrainingState | None = None
        self._snapshot: Buffer | None = None  # that is waiting for the loop to reach its step
        stop_watching_optimizers()  # Fabric may have had this module before
        if not trainer.lightning_module.automatic_optimization:
            backward.intercept(self.optimization.plain_backward)
        undo.callback(stop_watching_optimizers)
        wrap(undo, trainer, Seam.FIT, self._run)
        wrap(undo, trainer, Seam.STEP, self._step)
        wrap(undo, trainer, Seam.EPOCH, self._epoch)
        wrap(undo, trainer, Seam.EPOCH_HOOKS, self._then_agree_on_stop)
        wrap(undo, trainer, Seam.VALIDATION, self._validate)
        wrap(undo, trainer, Seam.DUMP_CHECKPOINT, self._dump_checkpoint)
        wrap(undo, trainer, Seam.SHOULD_VALIDATE, self._should_validate)
        wrap(undo, trainer, Seam.BROADCAST_SIGTERM, lambda stock: None)  # a signal stops one machine only

    def resume(self, checkpoint: dict[str, Any]) -> None:
        if checkpoint:
            self._resumed, partition = checkpoints.fleet_part(checkpoint), self._manager.partition
            partition.span = self._resumed.span or partition.span

    def set_up(self) -> None:
        trainer, job = self._trainer, self._replica.describe()
        job |= {f"Trainer's {name}": str(getattr(trainer, name)) for name in _SHARED_ARGUMENTS}
        # Lightning turns 16-mixed into bf16-mixed on a CPU. Weights and gradients are float32 under both.
        job["Trainer's precision"] = str(trainer.precision).replace("bf16-mixed", "16-mixed")
        job["the optimizer"] = ", ".join(type(optimizer).__name__ for optimizer in trainer.optimizers)
        job["the number of earlier calls of fit"] = str(self._rounds.jobs)  # as in cross-validation
        self._rounds.jobs += 1
        self._manager.admit(job)

    def fleet_part(self, *, live: bool = False) -> dict[str, Any]:
        data = [feed.state(live=live) for feed in self._batches.training_feeds]
        return self._manager.state(data, live=live).dump(from_host)

    def describe_data(self) -> Job:
        self._trainer.fit_loop.setup_data()
        return {
            key: value
            for index, feed in enumerate(self._batches.training_feeds)
            for key, value in feed.describe(f"train data {index}").items()
        }

    def take_snapshot(self, omitted: Collection[str], *, is_final: bool) -> Buffer:
        state = snapshot.take(self._trainer, self._replica, omitted)
        state |= {
            checkpoints.KEY: self.fleet_part(live=True),
            "final": is_final,
            "random": streams.shared_state(),
        }
        state |= {
            "records": self._batches.dump_records(),
            "evaluates alone": self._evaluation.is_never_shared,
        }
        return objects.dump(state)

    def _run(self, stock: Callable[[], None]) -> None:
        def train() -> None:
            if not self._rounds.is_local:
                self._start()
            if not self._rounds.is_local or self._catch_up():
                stock()
                self._manager.align()
                self._manager.mend_rounding()

        if self._resumed and self._resumed.id:
            warnings.filterwarnings("ignore", "You're resuming from a checkpoint that ended before the epoch")
        self._manager.run_joinable(train, self)
        self.saves.catch_up()

    def _start(self) -> None:
        trainer, members = self._trainer, self._rounds.members
        who = "this one; others may join" if len(members) == 1 else self._rounds.names(members)
        log.info(f"Training on {count(len(members), 'machine')}: {who}.")
        trainer.fit_loop.setup_data()
        if trainer.fit_loop._combined_loader is not None and trainer.num_training_batches:
            self._manager.start(preferences.limits(trainer))

    def _catch_up(self) -> bool:
        """Take the fleet's state and enter its epoch; `_step` does the rest. False if it has finished."""
        trainer, partition = self._trainer, self._manager.partition
        state = objects.load(data := self._manager.catch_up(self))
        ours = checkpoints.fleet_part(state)
        snapshot.abandon_step(trainer)
        self._batches.reset()
        self._batches.load_records(state["records"])
        self._evaluation.is_never_shared, self._resumed = state["evaluates alone"], None
        streams.converge()
        if ours.span and partition.span != ours.span:  # schedules were sized for another number of steps
            partition.span = ours.span
            trainer.strategy.setup_optimizers(trainer)
            snapshot.abandon_step(trainer)
        snapshot.restore(trainer, self._replica, state)
        self._manager.load_state(ours)
        if state["final"]:
            streams.set_shared_state(state["random"])
            self._manager.rejoin()
            return False
        snapshot.rewind_to_epoch_start(trainer)
        self._snapshot = data
        return True

    def _epoch(self, stock: Callable[[], None]) -> None:
        trainer, partition = self._trainer, self._manager.partition
        elastic_samplers = [feed.elastic_sampler for feed in self._batches.training_feeds]
        set_training_data(partition, elastic_samplers)
        group_samplers(partition, elastic_samplers)
        preferences.pace_schedules(trainer, self._batches.training_feeds)
        is_renewing = trainer.fit_loop._skip_backward  # as after weight averaging
        with batch_norm.over_global_batches(self._rounds, lambda: True) if is_renewing else nullcontext():
            stock()
        streams.converge()
        self._manager.settle()

    def _validate(self, stock: Callable[[], Any]) -> Any:
        self._manager.settle()  # before any hook, which may swap other weights in
        return self._then_agree_on_stop(lambda: self._evaluation.run(stock))

    def _then_agree_on_stop(self, stock: Callable[[], Any]) -> Any:
        result = stock()
        self._trainer.should_stop = self._manager.agree_on_stop(self._trainer.should_stop)
        return result

    def _step(self, stock: Callable[[Any], None], fetcher: Any) -> None:
        trainer, manager = self._trainer, self._manager
        if self._snapshot is not None:
            self._step_in(fetcher, self._snapshot)
        elif self._resumed is not None:
            self._resume_here(fetcher, self._resumed)
        elif self._is_between_steps():
            manager.serve_snapshots(self)
        was_stopping = trainer.should_stop
        manager.begin_batch()
        manager.before_forward()
        saving.watch(trainer.lightning_module, manager)
        self._batches.diverge(trainer.fit_loop.total_batch_idx)
        stock(fetcher)
        manager.end_batch([self._batches.portion], stop=trainer.should_stop)
        if manager.has_company:
            trainer.should_stop &= was_stopping  # a wish counts once the others know of it
        trainer.should_stop |= manager.take_stop()
        if trainer._logger_connector.should_update_logs:
            scalars = manager.scalars()
            for logger in trainer.loggers:
                logger.log_metrics(scalars, step=trainer.fit_loop.epoch_loop._batches_that_stepped)

    def _resume_here(self, fetcher: Any, state: TrainingState) -> None:
        self._resumed = None
        self._manager.load_state(state)
        self._manager.align(may_differ=True)  # each machine may have loaded its own optimizer state
        self._seek(fetcher, state.data)

    def _is_between_steps(self) -> bool:
        done = self._trainer.fit_loop.epoch_loop.batch_progress.current.ready
        is_accumulating = done % self._trainer.accumulate_grad_batches
        return not is_accumulating and all(feed.can_hand_over for feed in self._batches.training_feeds)

    def _step_in(self, fetcher: Any, data: Buffer) -> None:
        state, self._snapshot = objects.load(data), None
        snapshot.restore(self._trainer, self._replica, state)  # again: the epoch's opening hooks have run
        self._manager.load_state(ours := checkpoints.fleet_part(state))
        snapshot.match_loaders(self._trainer, state)
        streams.set_shared_state(state["random"])
        self._manager.rejoin()
        self._seek(fetcher, ours.data)

    def _seek(self, fetcher: Any, states: list[dict[str, Any]]) -> None:
        done = self._trainer.fit_loop.epoch_loop.batch_progress.current.ready
        for feed, state in zip(self._batches.training_feeds, states, strict=False):
            feed.load_state(state, done)
        if states:
            iter(fetcher)
            fetcher.fetched += done
            fetcher.done = fetcher.length is not None and fetcher.fetched >= fetcher.length

    def _dump_checkpoint(self, stock: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        if not self._rounds.is_local:
            self._manager.align()
        return stock(*arguments, **keywords)

    def _should_validate(self, stock: Callable[[Any], bool], fetcher: Any) -> bool:
        if self._trainer._val_check_time_interval is None:
            return stock(fetcher)
        # Clocks differ.
        return bool(self._trainer.strategy.reduce_boolean_decision(stock(fetcher), all=False))
