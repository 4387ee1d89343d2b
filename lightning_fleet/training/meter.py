"""Where a job's time and bytes go."""

from __future__ import annotations

import time

from lightning_fleet.membership import Entry
from lightning_fleet.terminal import count, size
from lightning_fleet.training.rounds import Rounds


class Meter:
    def __init__(self, rounds: Rounds) -> None:
        self._rounds = rounds
        self.steps = 0
        self.compute_seconds = self.wait_seconds = 0.0  # of the last step
        self._ring_bytes = 0.0
        self.start()

    def start(self) -> None:
        self._bytes_before = self._rounds.fleet.mesh.bytes_sent
        self._step_began, self._waited_before = time.perf_counter(), self._rounds.seconds_waited

    def count_step(self, entry: Entry, values: int) -> None:
        now, waited = time.perf_counter(), self._rounds.seconds_waited
        self.wait_seconds = waited - self._waited_before
        self.compute_seconds = now - self._step_began - self.wait_seconds
        self._step_began, self._waited_before = now, waited
        self.steps += 1
        members = len(entry.members)
        self._ring_bytes += 4 * values * 2 * (members - 1) / members

    @property
    def wire_bytes(self) -> int:
        """All that this machine has sent since training began, with framing and encryption."""
        return self._rounds.fleet.mesh.bytes_sent - self._bytes_before

    def scalars(self) -> dict[str, float]:
        return {
            "fleet/members": len(self._rounds.members),
            "fleet/step_time": self.compute_seconds + self.wait_seconds,
            "fleet/compute_time": self.compute_seconds,
            "fleet/wait_time": self.wait_seconds,
            "fleet/wire_bytes": self.wire_bytes,
            "fleet/compression_ratio": self._ring_bytes / max(1, self.wire_bytes),
        }

    def summary(self) -> str:
        sent = f"Sent {size(self.wire_bytes)} in {count(self.steps, 'step')}"
        saved = self._ring_bytes - self.wire_bytes
        if saved <= 0:
            return f"{sent}."
        return f"{sent}: {self._ring_bytes / self.wire_bytes:.1f}x less than float32, {size(saved)} saved."
