"""The fleet's part in a training loop that the user wrote, as with Accelerate, Fabric or MLX.

Such a loop shows us only its fetches, backward passes and optimizer steps. From those this works out
which data is for training, where a batch ends, and when the machines must hold one model.
"""

from __future__ import annotations

import atexit
import contextlib
import weakref
from collections import deque
from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import TypeVar

from lightning_fleet.errors import RendezvousError
from lightning_fleet.host import Monitor
from lightning_fleet.host.awake import stay_awake
from lightning_fleet.settings import Settings
from lightning_fleet.terminal import count, log
from lightning_fleet.training.backlog import Backlog
from lightning_fleet.training.dealer import Dealer, size_up
from lightning_fleet.training.division import Accumulation, Division, Portion
from lightning_fleet.training.job import Job, shared_settings
from lightning_fleet.training.learner import Learner
from lightning_fleet.training.pilot import Pilot
from lightning_fleet.training.planner import Limits
from lightning_fleet.training.replica import Replica
from lightning_fleet.training.rounds import Rounds, connect
from lightning_fleet.training.steering import Preferences

T = TypeVar("T")


def join(settings: Settings) -> Rounds:
    """Form the fleet. Nobody can come later, so without `nodes` it waits for at least one other machine."""
    rounds = connect(settings, least=2)
    if rounds.is_detached:
        running = rounds.fleet.names(rounds.members[:1])
        rounds.fleet.close("it came too late")
        raise RendezvousError(
            f"{running} is already running the job, and a loop of your own cannot be entered in the "
            "middle. Start all machines again with MACFLEET_NODES set to their number, resuming from a "
            "checkpoint. Lightning's Trainer does take late arrivals."
        )
    if rounds.donor.backlog is None:
        rounds.donor.backlog = Backlog(settings.timeout)
        log.info(f"Training on {count(rounds.size, 'machine')}: {rounds.fleet.names(rounds.members)}.")
        until_exit = ExitStack()
        until_exit.enter_context(stay_awake())
        until_exit.callback(rounds.finish_replays)
        atexit.register(until_exit.close)
    return rounds


@dataclass(eq=False)
class Source:
    """One loader. It is taken for training data once a backward pass follows one of its batches."""

    dealer: Dealer | None
    steps: float
    is_training: bool = False
    waiting: deque[Portion] = field(default_factory=deque)  # fetched, and not yet trained on


@dataclass(eq=False)
class _Pass:
    source: Source


class Loop:
    def __init__(self, rounds: Rounds, settings: Settings, replica: Replica, *, uses_gpu_cores: bool) -> None:
        self.rounds = rounds
        self.division = Division(rounds, settings, rounds.agree("the start of a loop").members)
        self.planned_steps: float | None = None
        self.weight: float | None = None  # what the coming step's loss is a mean over, if not samples
        self.portion: Portion | None = None  # of the batch in hand, while its pass lasts
        self._settings = settings
        self._replica = replica
        self._uses_gpu_cores = uses_gpu_cores
        self._passes: list[_Pass] = []
        self._undo = ExitStack()
        weakref.finalize(self, self._undo.close)
        self._begin()

    def _begin(self) -> None:
        preferences = Preferences(self._settings.balance, may_bench=False)
        pilot = Pilot(self.division, preferences, self._undo.enter_context(Monitor()))
        pilot.uses_gpu_cores = self._uses_gpu_cores
        self.learner = Learner(self.division, self._replica, pilot, self._settings)
        self._undo.callback(_wind_down, self.learner)
        self._accumulation = Accumulation()
        self._fetched: dict[Source, None] = {}  # a set, in the same order on every machine
        self._training = training = list[Source]()
        self.division.ledgers = lambda: [
            each.dealer.ledger for each in training if each.dealer and each.dealer.ledger
        ]
        self._portions: list[Portion] = []  # trained on since the batch began
        self._last_portion = Portion(1, self.rounds.size)
        self._restore: Callable[[], None] | None = None
        self._has_started = self._has_synchronized = self._is_unaligned = False
        self.learner.begin_batch()

    def restart(self) -> None:
        """What follows is another training run."""
        self.align()
        self._undo.close()
        self._begin()

    def admit(self, model: Job) -> None:
        """The replica has gained a model. Refuse machines that disagree, and start from the leader's."""
        self.rounds.require_same("the job", shared_settings(self._settings) | model)
        self.learner.agreement.align(to_leader=True)

    def follow(self, source: Source, batches: Iterator[tuple[T, Portion]]) -> Generator[T, None, None]:
        """One pass over a loader."""
        self.merge()
        this, portion = _Pass(source), None
        self._passes.append(this)
        source.waiting.clear()
        try:
            self._begin_batch()
            for batch, portion in batches:
                self.portion = portion
                source.waiting.append(portion)
                self._fetched[source] = None
                yield batch
                self._begin_batch()
        except GeneratorExit:
            # The loop was left, perhaps by an exception on this machine alone, so no round may start here.
            if source.is_training and not any(each.source.is_training for each in self._later_than(this)):
                self._restore = self._restore or self.learner.step_back()
            raise
        finally:
            self._passes.remove(this)
            self.portion = self.portion if self.portion is not portion else None
            if not source.is_training:
                self._fetched.pop(source, None)
        if source.is_training:
            self.align()

    def begin_backward(self, *, completes: bool, loss_scale: float = 1.0) -> float:
        """Returns the factor for the loss. A pass that `completes` the gradients ends with `synchronize`."""
        if self._has_synchronized and not self._is_fed:
            self._begin_batch()  # with no loader of ours, nothing else tells one batch from the next
        self._show_own_model()
        portion, is_new = self._take_portion(completes)
        if not self._has_started:
            self._has_started = True
            self.learner.start(self._limits())
        self.learner.anchor()
        fraction = portion.count / portion.total if self.weight is None else self.weight
        factor = self._accumulation.add(fraction, portion.count * is_new)
        if completes:
            self.learner.begin_backward(self._accumulation.factor, loss_scale)
        return 0.0 if portion.is_ghost else factor

    def take_gradients(self, loss: float, *, weight: float | None = None, loss_scale: float = 1.0) -> None:
        """Synchronise gradients that were computed out of our sight, from all batches since the last."""
        for source in self._fetched:
            if len(source.waiting) > 1 and source.waiting[-1].is_ghost:
                source.waiting[-1] = sum(source.waiting, Portion(0, 0))
        if weight is not None:
            self.weight = (
                0.0 if any(each.waiting and each.waiting[-1].is_ghost for each in self._fetched) else weight
            )
        self.begin_backward(completes=True, loss_scale=loss_scale)
        self.synchronize(loss, loss_scale)

    def synchronize(self, loss: float, loss_scale: float = 1.0) -> None:
        batches, self._accumulation, self.weight = self._accumulation, Accumulation(), None
        self.learner.synchronize(batches, loss, False, loss_scale)
        self._has_synchronized = self._is_unaligned = True

    def end_batch(self) -> None:
        """The optimizer has stepped."""
        if self._has_synchronized:
            portions, self._portions, self._has_synchronized = self._portions, [], False
            self.learner.end_batch(portions or [self._last_portion], False)
            self.learner.begin_batch()

    def merge(self) -> None:
        """Every machine is here: merge their local steps."""
        self._show_own_model()
        self.end_batch()
        self.learner.settle()

    def align(self, *, force: bool = False) -> None:
        """Every machine is here: make the replicas the same, bit for bit, unless they are known to be."""
        self.merge()
        if self._is_unaligned or force:
            self._is_unaligned = False
            self.learner.align()

    def barrier(self) -> None:
        if self._is_fed:
            self.merge()  # comparing every value at every step would cost too much
        else:
            self.align()

    @contextlib.contextmanager
    def merged_model(self) -> Iterator[None]:
        """Without a round, give the replica DiLoCo's last merged weights, which every machine knows."""
        was_shown, self._restore = self._restore is not None, self._restore or self.learner.step_back()
        try:
            yield
        finally:
            if not was_shown:
                self._show_own_model()

    @property
    def _is_fed(self) -> bool:
        """Whether a pass over training data is under way."""
        return any(each.source.is_training for each in self._passes) or any(
            each.waiting for each in self._training
        )

    def _show_own_model(self) -> None:
        if self._restore is not None:
            restore, self._restore = self._restore, None
            restore()

    def _begin_batch(self) -> None:
        self._show_own_model()
        self.end_batch()
        if self._portions:  # of an accumulation, whose batches are timed one by one
            self.learner.pilot.meter.end_batch(self._portions)
            self._portions = []
        self.learner.begin_batch()

    def _take_portion(self, completes: bool) -> tuple[Portion, bool]:
        """The batch behind this backward pass, and whether it is the first on that batch.

        A loop may fetch a whole accumulation ahead, or skip batches: its last pass takes the newest.
        """
        portions = []
        for source in [source for source in self._fetched if source.waiting]:
            portions.append(source.waiting[-1] if completes else source.waiting.popleft())
            if completes:
                source.waiting.clear()
            self._train_on(source)
        if portions:
            self._last_portion = sum(portions[1:], portions[0])
            self._portions.append(self._last_portion)
        elif not self._is_fed:  # batches that the script makes itself, or has kept, as itertools.cycle does
            self.division.is_fixed |= bool(self._training)
            counts = self.division.counts() or dict.fromkeys(self.division.shares, 1)
            self._last_portion = Portion(counts.get(self.rounds.me, 0), sum(counts.values()))
        return self._last_portion, bool(portions) or not self._is_fed

    def _train_on(self, source: Source) -> None:
        if source not in self._training:
            source.is_training = True
            if source.dealer:
                source.dealer.training, source.dealer.is_even = True, False
            self._training.append(source)
            size_up(self.division, [each.dealer for each in self._training])

    def _later_than(self, this: _Pass) -> list[_Pass]:
        return self._passes[self._passes.index(this) + 1 :]

    def _limits(self) -> Limits:
        # Without a loader of ours there is no end of a pass, at which to merge.
        steps_in_a_row = min((each.steps for each in self._training), default=1)
        return Limits.of_run(self.planned_steps, steps_in_a_row)


def _wind_down(learner: Learner) -> None:
    learner.pilot.tell_summary()
    if learner.diloco.anchors and not learner.has_stepped_back and learner.rounds.size > 1:
        log.warning(
            "The script ended between two DiLoCo merges, so a model saved at its end lacks the other "
            "machines' last steps. Call a barrier, such as wait_for_everyone, before saving."
        )
