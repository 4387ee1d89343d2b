"""The state of a training job, in the one form that a checkpoint and a newcomer's snapshot both hold.

It is stored as plain values and a framework's tensors, so a checkpoint opens without this package.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import Any

from msgspec import Struct, field
from msgspec.structs import asdict

from lightning_fleet.errors import UnsupportedError
from lightning_fleet.net import PeerId
from lightning_fleet.net.rpc import decode, encode
from lightning_fleet.training.data.partition import PartitionState
from lightning_fleet.training.replica import Array
from lightning_fleet.training.sync.replica_checker import CheckerState
from lightning_fleet.training.sync.synchronizer import SyncState
from lightning_fleet.training.sync.weighing import WeigherState
from lightning_fleet.training.tuning.plan import Plan
from lightning_fleet.training.tuning.state import TuningState

VERSION = 2  # 1 always held the whole order of the data, which 2 still may


class LiveState(Struct, frozen=True):
    """What keeps a newcomer in step with the running members. It means nothing to another fleet."""

    plan: Plan
    last_round: int
    members: tuple[PeerId, ...]  # of that round, which may not be the present view's
    partition: PartitionState
    tuning: TuningState
    checker: CheckerState
    weigher: WeigherState


class TrainingState(Struct, frozen=True):
    """Everything about a job but its replica. The defaults are those of a checkpoint that no fleet wrote."""

    id: str | None = None  # of the history, so that equal copies need not be sent
    span: int | None = None  # loader batches in a global batch
    step: int = 0
    data: list[dict[str, Any]] = []  # each training loader's place
    sync: SyncState = field(default_factory=SyncState)
    live: LiveState | None = None  # not in checkpoints

    def dump(self, to_tensor: Callable[[Array], object]) -> dict[str, Any]:
        stored: dict[str, Any] = {
            "version": VERSION,
            "id": self.id,
            "span": self.span,
            "step": self.step,
            "data": self.data,
        }
        if self.live is None:
            stored["outer_momentum"] = _each(to_tensor, self.sync.outer_momentum)
        else:
            stored |= _each(functools.partial(_each, to_tensor), asdict(self.sync)) | {
                "live": encode(self.live)
            }
        return stored

    @classmethod
    def load(cls, stored: Mapping[str, Any], to_array: Callable[[Any], Array]) -> TrainingState:
        if stored.get("version", VERSION) > VERSION:
            raise UnsupportedError(
                f"This checkpoint's fleet state has format {stored['version']}, and this version of "
                f"lightning-fleet reads up to {VERSION}. Upgrade it."
            )
        live = decode(stored["live"], LiveState) if "live" in stored else None
        sync = SyncState(
            **{key: _each(to_array, stored[key]) for key in SyncState.__struct_fields__ if key in stored}
        )
        return cls(
            stored.get("id"), stored.get("span"), stored.get("step", 0), stored.get("data", []), sync, live
        )


def _each(convert: Callable[[Any], Any], values: Any) -> Any:
    """A dict with its arrays converted. Anything else stays."""
    if not isinstance(values, dict):
        return values
    return {name: value if isinstance(value, int) else convert(value) for name, value in values.items()}
