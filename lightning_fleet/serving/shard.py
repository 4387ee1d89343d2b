"""What an engine must provide: one machine's running part of one model."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from lightning_fleet.collectives import Group
from lightning_fleet.serving.messages import Step


@dataclass(frozen=True)
class Crew:
    """The machines of one deployment. Rank 0 is the head."""

    group: Group
    tell: Callable[[int, Step], None]  # puts a step in a rank's queue

    def tell_others(self, step: Step) -> None:
        for rank in self.group.others if self.group.rank == 0 else ():
            self.tell(rank, step)


class Shard(Protocol):
    weight_bytes: int

    @property
    def cached_requests(self) -> int: ...

    def run(self, step: Step) -> Tensor | None:
        """Do our part and pass the step on. The head gets the logits once all have done theirs."""

    def forget(self, request: int) -> None: ...

    def close(self) -> None:
        """From any thread. It makes a `run` that waits for another machine raise."""
