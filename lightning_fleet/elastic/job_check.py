"""What must be the same on every machine, and how a difference is put to the user."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from lightning_fleet.config.settings import Settings
from lightning_fleet.errors import MismatchError
from lightning_fleet.net import PeerId
from lightning_fleet.utils.terminal import printable

Job = dict[str, str]
SHARED_SETTINGS = ("compression", "topk_ratio", "sync_every", "balance", "solo", "shares", "split_batches")
_SHOWN = 3


def shared_settings(settings: Settings) -> Job:
    return {f"the setting {name}": str(getattr(settings, name)) for name in SHARED_SETTINGS}


def differences(ours: Job, theirs: Job, here: str, there: str) -> str:
    """A sentence on the first few differences, or an empty string."""
    found = [
        printable(f"{key} is {theirs.get(key, 'absent')} on {there} but {ours.get(key, 'absent')} on {here}")
        for key in {**ours, **theirs}
        if ours.get(key) != theirs.get(key)
    ]
    more = f"; and {len(found) - _SHOWN} more" if len(found) > _SHOWN else ""
    return "; ".join(found[:_SHOWN]) + more


def require_same(name: Callable[[PeerId], str], members: Sequence[PeerId], jobs: Sequence[Job]) -> None:
    for member, job in zip(members, jobs, strict=True):
        if found := differences(jobs[0], job, name(members[0]), name(member)):
            raise MismatchError(
                f"The machines disagree about the job: {found}. "
                "Run the same script, with the same data and settings, on every machine."
            )
