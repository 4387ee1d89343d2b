"""Local SGD: machines step on their own, and merge how far they have moved, a fragment at a time.

A fragment's delta travels while training goes on. When it lands, the steps taken meanwhile are put on top of
the new global weights, which are called anchors. A step is committed once every fragment has taken it in.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from lightning_fleet import codecs
from lightning_fleet.collectives.group import Group
from lightning_fleet.training.replica import Array, Parameter
from lightning_fleet.training.sync.averaging import Contribution
from lightning_fleet.training.sync.fragments import Fragment, cut
from lightning_fleet.training.sync.gradients import keep_own
from lightning_fleet.training.sync.merge import Merge, OuterStep, room_for
from lightning_fleet.training.sync.synchronizer import SyncContext, Synchronizer
from lightning_fleet.training.sync.weighing import Accumulation
from lightning_fleet.training.sync.whole_model import WholeModel
from lightning_fleet.training.tuning.plan import Plan


@dataclass
class _Step:
    """What this machine has trained on in a step that is not committed yet."""

    weight: float = 0.0
    samples: int = 0


class _Flight(NamedTuple):
    """A fragment on its way."""

    fragment: Fragment
    merge: Merge
    left_after: int  # so many local steps


class LocalSGDSync(Synchronizer):
    """A round for each of `plan.fragments` fragments in every `plan.sync_every` steps.

    It takes the mean of the machines' weights. A subclass may take another `outer_step`.
    """

    takes_local_steps = True

    def __init__(self, context: SyncContext, plan: Plan) -> None:
        super().__init__(context, plan)
        self._state, self._staging = context.state, context.replica.staging
        self._parameters: Sequence[Parameter] = ()  # those with an anchor
        self._fragments: Sequence[Fragment] = ()
        self._flight: _Flight | None = None
        self._has_stepped = False
        self._has_lost_steps = bool(self._state.local_steps)  # it holds its donor's, from a snapshot
        if self._state.anchors:
            self._anchor()
        self._steps = deque(_Step() for _ in range(self._state.local_steps - self._committed()))

    @property
    def is_sending(self) -> bool:
        return self._flight is not None

    def between_steps(self) -> None:
        steps, interval = self._state.local_steps, self.plan.sync_every
        if self._flight is None and not self._has_stepped:
            for fragment in self._fragments:
                if (steps - fragment.turn) % interval == 0 and self._lag(fragment):
                    self._send(fragment)

    def before_forward(self) -> None:
        self.between_steps()
        self._anchor()

    def synchronize(self, batches: Accumulation, loss_scale: float) -> None:
        keep_own(self.context.trainable, batches.own_scale)
        if not self._has_stepped:  # once, however many optimizers a batch steps
            self._has_stepped = True
            self._state.local_steps += 1
            self._steps.append(_Step())
            self.context.partition.seal()
        if not self._has_lost_steps:
            self._steps[-1].weight += batches.weight
            self._steps[-1].samples += batches.samples

    def end_batch(self) -> None:
        self._has_stepped, flight = False, self._flight
        if flight is not None and self._state.local_steps >= flight.left_after + flight.fragment.delay:
            self._land()

    def settle(self) -> None:
        if self._flight is not None:
            self._land()
        for fragment in filter(self._lag, self._fragments):
            self._send(fragment)
            self._land()
        self._state.anchors, self._state.merged_steps, self._state.local_steps = {}, {}, 0
        self._parameters, self._fragments, self._has_stepped = (), (), False

    @property
    def has_unmerged_steps(self) -> bool:
        return bool(self._steps)

    def whole_model(self) -> WholeModel:
        weight = math.fsum(step.weight for step in self._steps)
        # No later merge makes up for what a coarse codec would lose here.
        codec = self.codec if self.codec.bits >= 8 else codecs.codec("int8")
        return WholeModel(
            self._parameters, self._staging, self._state.anchors, weight, self.context.checker.buffers, codec
        )

    def outer_step(self, parameters: Sequence[Parameter], steps: int, momenta: dict[str, Array]) -> OuterStep:
        """For one merge of these parameters, after so many local steps. It must give all the same bits.

        It runs on another thread, and may be abandoned. So it only reads `state.outer_momentum`, and leaves
        what is to take its place in `momenta`.
        """
        return lambda name, where, delta: delta

    def _anchor(self) -> None:
        """Weights that have no anchor are still the same everywhere. Frozen ones may have steps to merge."""
        state, everything = self._state, self.context.replica.parameters()
        parameters = [each for each in everything if each.is_trainable or each.name in state.anchors]
        if parameters == self._parameters:
            return
        self._parameters, self._fragments = parameters, cut(parameters, self.plan)
        for fragment in self._fragments:
            new = [each for each in fragment.parameters if each.name not in state.anchors]
            state.anchors |= zip((each.name for each in new), self._copies(new), strict=True)
            state.merged_steps |= {each.name: state.local_steps for each in new}
        keys = {tuple(each.name for each in fragment.parameters) for fragment in self._fragments}
        self._averagers = {key: each for key, each in self._averagers.items() if key in keys}

    def _copies(self, parameters: Sequence[Parameter]) -> list[Array]:
        copies = room_for(parameters)
        for copy, values in zip(copies, self._staging.read(parameters), strict=True):
            copy[:] = values
        return copies

    def _lag(self, fragment: Fragment) -> int:
        """The local steps that its anchors lack."""
        state = self._state
        return state.local_steps - min(state.merged_steps[each.name] for each in fragment.parameters)

    def _committed(self, flight: _Flight | None = None) -> int:
        """The local steps that are in all anchors, or will be once `flight` has landed."""
        merged = {each.name: self._state.merged_steps[each.name] for each in self._parameters}
        if flight is not None:
            merged |= {each.name: flight.left_after for each in flight.fragment.parameters}
        return min(merged.values(), default=self._state.local_steps)

    def _send(self, fragment: Fragment) -> None:
        rounds, parameters, lag = self.context.rounds, fragment.parameters, self._lag(fragment)
        weight = math.fsum(step.weight for step in itertools.islice(reversed(self._steps), lag))
        mine = Contribution(
            self.codec,
            weight / self.plan.sync_every,
            dict(enumerate(self._copies(parameters))),
            self.codec.needs_feedback or self.codec.bits < 2,  # a finer one's noise does no harm
            origins=[self._state.anchors[each.name] for each in parameters],
        )
        outer_step = functools.partial(self.outer_step, parameters, lag)
        merge = Merge(rounds, parameters, self.averager(parameters), mine, outer_step)
        self._flight = _Flight(fragment, merge, self._state.local_steps)
        if (group := rounds.open_group()) is not None:
            merge.begin(group)

    def _land(self) -> None:
        assert self._flight is not None
        (fragment, merge, left_after), state = self._flight, self._state
        pending = state.local_steps - self._committed(self._flight)
        finished = list(self._steps)[: len(self._steps) - pending]

        def send(group: Group) -> bytes | None:
            """Buffers travel exactly and at once, so only with an interval's last fragment."""
            merge.begin(group)
            return b"" if fragment.turn == self._fragments[-1].turn or not pending else None

        mine = self.note(merge.mine.factor, sum(step.samples for step in finished))
        mine = replace(mine, has_lost_steps=self._has_lost_steps)
        entry, notes = self.run_round("deltas", fragment.parameters, mine, send, lambda _: merge.sums())
        self._flight = None
        merged = merge.result(entry, math.fsum(note.weight for note in notes))
        state.anchors |= merged.anchors
        state.outer_momentum |= merged.momenta
        state.merged_steps |= dict.fromkeys(merged.anchors, left_after)
        is_left_out = self.context.rounds.me not in entry.members and any(
            step.samples for step in self._steps
        )
        if self._has_lost_steps or is_left_out:  # all that we have not committed is being dealt again
            self._staging.write((each, state.anchors[each.name]) for each in self._parameters)
            self._steps, self._has_lost_steps = deque(_Step() for _ in self._steps), False
        else:
            self._staging.write(self._rebased(merge))
        for _ in finished:
            self._steps.popleft()
        self.conclude(entry, notes, pending)

    def _rebased(self, merge: Merge) -> Iterator[tuple[Parameter, Array]]:
        """The new anchors, plus how far we have moved since the delta left."""
        now = self._staging.read(merge.parameters)
        for parameter, values, sent in zip(merge.parameters, now, merge.mine.tensors.values(), strict=True):
            np.subtract(values, sent, out=sent)
            yield parameter, np.add(sent, self._state.anchors[parameter.name], out=sent)
