"""A compressed sum as part of a round: begun early, and begun again in each new view until one commits."""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Iterable, Iterator

from lightning_fleet.collectives.group import Group
from lightning_fleet.elastic import Rounds
from lightning_fleet.membership import Entry, ViewEnded
from lightning_fleet.net import Bytes
from lightning_fleet.training.replica import Array
from lightning_fleet.training.sync.averaging import Averager, Contribution, Reduction
from lightning_fleet.training.sync.buckets import Segment


class Summation:
    """A sum that outlasts views. All members create it between the same two rounds."""

    def __init__(self, rounds: Rounds, averager: Averager, mine: Contribution) -> None:
        self.averager = averager
        self.mine = mine
        self.everything = range(len(averager.buckets))
        self._tag, self._on_everyone_here = rounds.reserve()
        self._attempt: Reduction | None = None

    def offer(self, group: Group, buckets: Iterable[int]) -> None:
        if self._attempt is None or self._attempt.group is not group:
            self._attempt = Reduction(self.averager, group, self._tag, self.mine, self._on_everyone_here)
            self._attempt.start()
        with contextlib.suppress(ViewEnded):  # the round will find out, and retry
            for index in buckets:
                self._attempt.offer(index)

    def finish(self, buckets: Collection[int]) -> list[Bytes]:
        assert self._attempt is not None
        return self._attempt.finish(buckets)

    def unpack(self, entry: Entry, buckets: Collection[int], scale: float) -> Iterator[tuple[Segment, Array]]:
        """Once `entry` is committed: `scale` times the sum, piece by piece."""
        if self._attempt is not None and self._attempt.group.channel.name == entry.heading.view:
            self._attempt.feed_back()
        return self.averager.unpack(entry.results, buckets, self.mine.codec, scale)
