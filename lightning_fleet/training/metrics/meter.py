"""Where this machine's time and bytes go."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterator, Sequence

from lightning_fleet.elastic import Rounds
from lightning_fleet.training.data.partition import Portion
from lightning_fleet.utils.terminal import count, size


class Meter:
    """This machine's times and bytes.

    Times whole batches, from fetching to the optimizer, so validation and checkpoints do not count.
    """

    def __init__(self, rounds: Rounds) -> None:
        self._rounds = rounds
        self.compute_seconds = self.wait_seconds = 0.0  # of the last batch
        self._timings: list[tuple[int, float]] = []
        self.steps = self._samples = 0
        self._seconds = self._reported = self._ring_bytes = 0.0
        self._began = self._waited = 0.0
        self._bytes_before = rounds.participant.fleet.mesh.bytes_sent

    def start(self) -> None:
        self._bytes_before = self._rounds.participant.fleet.mesh.bytes_sent

    def begin_batch(self) -> None:
        self._began, self._waited = time.perf_counter(), self._rounds.seconds_waited

    @contextlib.contextmanager
    def synchronising(self) -> Iterator[None]:
        """Within a batch: all this time is the fleet's, be it in a round or not."""
        began, waited = time.perf_counter(), self._rounds.seconds_waited
        yield
        self._waited -= time.perf_counter() - began - (self._rounds.seconds_waited - waited)

    def end_batch(self, portions: Sequence[Portion]) -> None:
        """Several, if they were fetched together."""
        seconds = time.perf_counter() - self._began
        self.wait_seconds = self._rounds.seconds_waited - self._waited
        self.compute_seconds = seconds - self.wait_seconds
        self._timings += [(portion.count, self.compute_seconds / len(portions)) for portion in portions]
        self._samples += sum(portion.total for portion in portions)
        self._seconds += seconds

    @contextlib.contextmanager
    def merging(self) -> Iterator[None]:
        """After a batch, and for its sake."""
        began = time.perf_counter()
        yield
        self.wait_seconds += (seconds := time.perf_counter() - began)
        self._seconds += seconds

    def count_step(self, values: int) -> None:
        members = len(self._rounds.members)
        self.steps += 1
        self._ring_bytes += 4 * values * 2 * (members - 1) / members

    def take_timings(self) -> tuple[list[tuple[int, float]], float]:
        """Since the last call: each batch's samples and seconds of compute, and all their time with waits."""
        timings, self._timings = self._timings, []
        before, self._reported = self._reported, self._seconds
        return timings, self._seconds - before

    @property
    def unreported_seconds(self) -> float:
        """With the batch under way."""
        return self._seconds - self._reported + time.perf_counter() - self._began

    @property
    def samples_per_second(self) -> float:
        return self._samples / self._seconds if self._seconds else 0.0

    @property
    def wire_bytes(self) -> int:
        """All that this machine has sent since training began, with framing and encryption."""
        return self._rounds.participant.fleet.mesh.bytes_sent - self._bytes_before

    def scalars(self) -> dict[str, float]:
        return {
            "fleet/members": len(self._rounds.members),
            "fleet/step_time": self.compute_seconds + self.wait_seconds,
            "fleet/compute_time": self.compute_seconds,
            "fleet/wait_time": self.wait_seconds,
            "fleet/wire_bytes": self.wire_bytes,
            "fleet/compression_ratio": self._ring_bytes / max(1, self.wire_bytes),
        }

    def traffic(self) -> str:
        sent = f"Sent {size(self.wire_bytes)} in {count(self.steps, 'step')}"
        saved = self._ring_bytes - self.wire_bytes
        if saved <= 0 or not self.wire_bytes:
            return f"{sent}."
        return f"{sent}: {self._ring_bytes / self.wire_bytes:.1f}x less than float32, {size(saved)} saved."
