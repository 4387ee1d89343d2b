"""One machine's part in training one model: what happens between a backward pass and the optimizer."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from lightning_fleet import codecs
from lightning_fleet.collectives.group import Group
from lightning_fleet.membership import Entry
from lightning_fleet.net import Bytes
from lightning_fleet.settings import Settings
from lightning_fleet.training.agreement import Agreement, Fingerprint
from lightning_fleet.training.averaging import Averager, Contribution
from lightning_fleet.training.buffers import Changes
from lightning_fleet.training.division import Accumulation, Division
from lightning_fleet.training.gradients import GradientNote, GradientPass
from lightning_fleet.training.meter import Meter
from lightning_fleet.training.replica import Parameter, Replica
from lightning_fleet.training.transfer import decode, encode


class _Note(Struct, frozen=True, array_like=True):
    """A step's bookkeeping. It travels beside the gradients, so it costs no round trip of its own."""

    weight: float
    samples: int
    stop: bool
    loss: float = 0.0
    gradients: GradientNote | None = None  # None from a machine that is alone, and keeps its own
    buffers: Changes = {}
    fingerprint: Fingerprint | None = None


@dataclass(frozen=True)
class Agreed:
    loss: float | None  # None if no machine had a sample
    stop: bool


class Learner:
    def __init__(self, division: Division, replica: Replica, settings: Settings) -> None:
        self.division = division
        self.rounds = division.rounds
        self.replica = replica
        self.settings = settings
        self.agreement = Agreement(self.rounds, replica)
        self.meter = Meter(self.rounds)
        self.step = 0
        self.contributors: tuple[str, ...] = ()  # to the last step
        self.compression = "none" if settings.compression == "auto" else settings.compression
        self._averagers: dict[tuple[str, ...], Averager] = {}
        self._pass: GradientPass | None = None
        self._indices: dict[Parameter, int] = {}
        self._may_overlap = True

    def start(self) -> None:
        codecs.warm_up(self._codec())
        self.agreement.align(to_leader=True)
        self.meter.start()

    def begin_backward(self, factor: float, loss_scale: float = 1.0) -> None:
        """The coming backward pass completes the gradients, which may leave as they are finished."""
        self._pass = None
        group = self.rounds.open_group()
        if group is not None and group.size > 1 and self._may_overlap:
            self._pass = self._new_pass(factor, loss_scale)
            self._pass.overlap(group)

    def on_gradient(self, parameter: Parameter) -> None:
        if self._pass is not None and parameter in self._indices:
            self._pass.finished(self._indices[parameter])

    def synchronize(self, batches: Accumulation, loss: float, stop: bool, loss_scale: float = 1.0) -> Agreed:
        """Replace this machine's gradients and buffers with the fleet's."""
        gradients, self._pass = self._pass or self._new_pass(batches.factor, loss_scale), None
        entry = self._round(gradients, _Note(batches.weight, batches.samples, stop, loss))
        notes = [decode(note, _Note) for note in entry.notes]
        sent = [note.gradients for note in notes if note.gradients]
        if any(note.spoiled for note in sent):
            # Reentrant checkpointing can add to a gradient twice in one backward pass.
            self._may_overlap = False
            return self.synchronize(batches, loss, stop, loss_scale)

        weight = sum(note.weight for note in notes)
        self.step += 1
        if sent:
            gradients.apply(entry.heading.view, sent, entry.results, 1 / weight if weight else 0.0)
            self.agreement.buffers.merge([note.buffers for note in notes], [note.weight for note in notes])
            step_bytes = sum(map(len, entry.results))
            self.agreement.check([note.fingerprint for note in notes], self.step, step_bytes)
        else:
            gradients.keep_own(weight)
            self.rounds.journal.release(self.rounds.journal.position)  # nobody could replay it
        for parameter in gradients.parameters:
            parameter.accept_gradient()
        self.contributors = entry.members
        self.division.commit(entry.members)
        self.meter.count_step(entry, sum(parameter.size for parameter in gradients.parameters))
        mean_loss = sum(note.loss * note.weight for note in notes if note.weight) / weight if weight else None
        return Agreed(mean_loss, any(note.stop for note in notes))

    def state(self) -> dict[str, Any]:
        """What a machine that joins needs, beyond the replica and the data."""
        return {"step": self.step, "shares": self.division.shares, "agreement": self.agreement.state()}

    def load_state(self, state: dict[str, Any]) -> None:
        self.step, self.division.shares = state["step"], state["shares"]
        self.agreement.load_state(state["agreement"])
        self._averagers, self._pass = {}, None

    def _round(self, gradients: GradientPass, basics: _Note) -> Entry:
        touched = [
            index for index, parameter in enumerate(gradients.parameters) if parameter.has_new_gradient()
        ]

        def note(group: Group) -> bytes:
            if group.size == 1 and not self.rounds.donor.has_followers:
                return encode(basics)
            sent = gradients.note(group, touched)
            buffers, fingerprint = self.agreement.buffers.changes(), self.agreement.fingerprint
            return encode(replace(basics, gradients=sent, buffers=buffers, fingerprint=fingerprint))

        def work(group: Group, tag: str, notes: Sequence[Bytes]) -> list[Bytes]:
            sent = [note.gradients for note in (decode(note, _Note) for note in notes) if note.gradients]
            return gradients.reduce(sent) if sent else []

        def samples(notes: Sequence[Bytes]) -> int:
            return sum(decode(note, _Note).samples for note in notes)

        sizes = [parameter.size for parameter in gradients.parameters]
        return self.rounds.agree(
            f"the gradients of {len(sizes)} tensors, {sum(sizes)} values", note, work, samples
        )

    def _new_pass(self, factor: float, loss_scale: float) -> GradientPass:
        parameters = [parameter for parameter in self.replica.parameters() if parameter.is_trainable]
        key = tuple(parameter.name for parameter in parameters)
        if key not in self._averagers:
            double = any(parameter.is_double for parameter in parameters)
            self._averagers[key] = Averager([parameter.size for parameter in parameters], double=double)
        self._indices = {parameter: index for index, parameter in enumerate(parameters)}
        codec = self._codec()
        mine = Contribution(codec, factor, feedback=codec.needs_feedback, loss_scale=loss_scale)
        return GradientPass(self.rounds, parameters, self._averagers[key], mine)

    def _codec(self) -> codecs.Codec:
        return codecs.codec(self.compression, codecs.warmup_ratio(self.settings.topk_ratio, self.step))
