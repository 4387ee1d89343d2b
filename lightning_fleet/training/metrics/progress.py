"""A job's progress for those who watch it. The training thread writes it, and the mesh's reads it."""

from __future__ import annotations

import math
import statistics
from collections.abc import Mapping

from lightning_fleet.membership.presence import Event, Point, Progress, Worker
from lightning_fleet.net import PeerId
from lightning_fleet.training.data.partition import BatchPartition
from lightning_fleet.training.tuning.solo import Mode
from lightning_fleet.training.tuning.state import Report, TuningState
from lightning_fleet.utils.terminal import recent_messages

_HISTORY_VALUES = 480  # with names of any length, that fits in one signal


class ProgressReporter:
    """Keeps the latest reports and a thinned history, for dashboards."""

    def __init__(self) -> None:
        self._latest: tuple[int, Mapping[PeerId, Report], BatchPartition, TuningState] | None = None
        self._history: list[Point] = []
        self._losses: list[float] = []
        self._rounds, self._stride = 0, 1

    def note(
        self, step: int, reports: Mapping[PeerId, Report], partition: BatchPartition, tuning: TuningState
    ) -> None:
        self._latest = step, reports, partition, tuning
        self._losses += [report.loss for report in reports.values() if report.loss is not None]
        self._rounds += 1
        if self._rounds % self._stride:
            return
        loss, self._losses = sum(self._losses) / len(self._losses) if self._losses else math.nan, []
        shares = {partition.rounds.name_of(peer): share for peer, share in partition.fractions().items()}
        self._history = [*self._history, Point(step, loss if math.isfinite(loss) else None, shares)]
        if sum(1 + len(point.shares) for point in self._history) > _HISTORY_VALUES:
            self._history, self._stride = self._history[::-2][::-1], 2 * self._stride

    def progress(self) -> Progress | None:
        if self._latest is None:
            return None
        step, reports, partition, tuning = self._latest
        name, shares, network = (
            partition.rounds.name_of,
            partition.fractions(),
            tuning.planner.network,
        )
        workers = [
            Worker(
                peer,
                name(peer),
                shares.get(peer, 0.0),
                tuning.health.get(peer),
                statistics.fmean([seconds for _, seconds in report.timings] or [0.0]),
                report.wait / max(1, len(report.timings)),
            )
            for peer, report in reports.items()
        ]
        steps = int(tuning.limits.steps) if math.isfinite(tuning.limits.steps) else None
        events = [Event(*message) for message in recent_messages()]
        return Progress(
            step,
            steps,
            "alone, since pooling does not pay"
            if tuning.solo.mode is Mode.SOLO
            else str(tuning.planner.plan),
            network.rate if network else None,
            workers,
            self._history,
            events,
        )
