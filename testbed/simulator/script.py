"""The script that a simulated machine runs. It drives a `Manager` as a framework does."""

from __future__ import annotations

import pickle
from collections.abc import Callable, Collection
from random import Random

import numpy as np

from lightning_fleet.config.settings import Settings
from lightning_fleet.errors import FleetError
from lightning_fleet.membership import Fleet, describe
from lightning_fleet.net import Buffer, Bytes
from lightning_fleet.training import Job, Limits, Manager, Preferences, Rounds, TrainingState
from lightning_fleet.training.data.sampler import ElasticBatchSampler, LocalBatch, set_training_data
from lightning_fleet.training.data.tracker import SampleTracker
from testbed.simulator.model import Model
from testbed.simulator.process import sleep
from testbed.simulator.referee import Referee
from testbed.simulator.schedule import LONGEST_INTERVAL, Schedule

BATCH_SIZE = 4
_STEPS = 128  # more than any schedule takes
_LAYERS = 3  # for fragments of unequal turns and delays
_STEP_SECONDS, _DUMMY_SECONDS, _LOADING_SECONDS = (0.3, 0.7), (0.01, 0.05), (0.05, 1.5)
_VALIDATE_EVERY, _SAVING_CHANCE = 11, 0.03


class Script:
    """One pass over the data, with a validation now and then, and saves that the others know nothing of."""

    rounds: Rounds
    manager: Manager
    tracker: SampleTracker

    def __init__(self, schedule: Schedule, settings: Settings, referee: Referee, random: Random) -> None:
        self.fleet = Fleet(settings, needs_all=lambda: False)
        self.model = Model(_STEPS * BATCH_SIZE * schedule.size, 1 if schedule.sync_every == 1 else _LAYERS)
        self.slowness = 1.0
        self.before_next_step: Callable[[], object] = list  # for a test to put a call of its own there
        self.wants_stop = self.is_training = self.has_finished = self.has_come_too_late = False
        self.error: BaseException | None = None
        self._schedule = schedule
        self._referee = referee
        self._random = random

    def main(self) -> None:
        try:
            self.fleet.open()
            self.rounds = Rounds(self.fleet)
            self._run_own_loop() if self._schedule.is_own_loop else self._run_trainer()
            self.has_finished = True
        except (FleetError, KeyboardInterrupt) as error:
            self.error, self.is_training = error, False
            self._referee.stopped(self.fleet.me, error, may_strand=self._schedule.is_own_loop)
        except SystemExit:
            self.has_come_too_late, self.is_training = True, False
            self._referee.left.add(self.fleet.me)
        self.fleet.close(None if self.error is None else describe(self.error))

    def describe_data(self) -> Job:
        return {}

    def take_snapshot(self, omitted: Collection[str], *, is_final: bool) -> Buffer:
        place = {
            "step": self.tracker.step,
            "returned": self.tracker.returned,
            "outstanding": self.tracker.outstanding,
        }
        return pickle.dumps(
            (self.model.weights, self.manager.state([place], live=True).dump(np.copy), is_final)
        )

    def held(self) -> frozenset[bytes]:
        return frozenset()

    def is_complete(self) -> bool:
        return True

    def take(self, held: frozenset[bytes]) -> Buffer:
        return pickle.dumps((self.model.weights, self.manager.state([], live=True).dump(np.copy)))

    def restore(self, snapshot: Bytes) -> None:
        weights, stored = pickle.loads(snapshot.data)
        self._work(_LOADING_SECONDS)
        self.model.weights[:] = weights
        self.manager.load_state(TrainingState.load(stored, np.copy))

    def _run_trainer(self) -> None:
        with self.rounds.finishing_alone():
            self._admit()
            self.manager.run_joinable(self._train, self)

    def _run_own_loop(self) -> None:
        self.rounds.begin_own_loop()
        self._admit()
        self._train()
        self.rounds.participant.finish_replays()

    def _admit(self) -> None:
        preferences = Preferences(may_suspend=self._schedule.may_suspend)
        self.manager = Manager(self.rounds, self.fleet.settings, self.model, preferences=preferences)
        self.manager.admit({})

    def _train(self) -> None:
        manager, self.is_training = self.manager, False
        self.model.zero_grad()
        is_final = False
        if self.rounds.is_local:
            weights, stored, is_final = pickle.loads(manager.catch_up(self).data)
            self._work(_LOADING_SECONDS)
            state = TrainingState.load(stored, np.copy)
            manager.partition.span = state.span or 1
            sampler = self._begin_pass()
            vars(self.tracker).update(state.data[0])
            self.model.weights[:] = weights
            manager.load_state(state)
            manager.rejoin()
        else:
            sampler = self._begin_pass()
            manager.start(Limits(LONGEST_INTERVAL))
        self.is_training, batches = True, sampler.local_batches(self.tracker)
        while not (is_final or manager.take_stop()):
            call, self.before_next_step = self.before_next_step, list
            call()
            if self._schedule.is_own_loop:
                manager.stop_for_newcomers(self)
            else:
                manager.serve_snapshots(self)
            self._step(next(batches))
        if not is_final:
            manager.align()

    def _begin_pass(self) -> ElasticBatchSampler:
        partition, samples = self.manager.partition, self.model.weights.shape[1]
        sampler = ElasticBatchSampler(partition, samples, BATCH_SIZE, training=True)
        self.tracker = sampler.begin_pass(sampler.cut(range(samples), _STEPS))
        partition.trackers = lambda: [self.tracker]
        set_training_data(partition, [sampler])
        return sampler

    def _step(self, batch: LocalBatch) -> None:
        manager, portion = self.manager, batch.portion
        manager.begin_batch()
        factor = manager.begin_backward(portion)
        self._work(
            _DUMMY_SECONDS if portion.is_dummy else _STEP_SECONDS,
            self.slowness * (min(portion.count / BATCH_SIZE, 2) or 1),
        )
        self.model.backward(batch.keys, factor)
        manager.synchronize(1.0, stop=self.wants_stop)
        self.model.step()
        manager.end_batch([portion])
        if manager.step % _VALIDATE_EVERY == 0:
            manager.settle()
            self.rounds.exchange("a validation")
        self._referee.stepped(self.fleet.me, manager, self.model, self.tracker)
        if self._random.random() < _SAVING_CHANCE:
            manager.show_whole_model(may_be_mid_step=False)
            manager.show_own_model()

    def _work(self, seconds: tuple[float, float], factor: float = 1.0) -> None:
        sleep(factor * self._random.uniform(*seconds))
