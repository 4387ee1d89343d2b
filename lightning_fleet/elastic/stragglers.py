"""Making machines that are suspended or behind members again, as at the end of a job."""

from __future__ import annotations

import time
from collections.abc import Callable, Collection

from lightning_fleet.elastic.rounds import Rounds
from lightning_fleet.elastic.suspension import recall
from lightning_fleet.net import PeerId

_LAST_CALL_SECONDS = 10.0
_POLL_SECONDS = 0.05


def gather_stragglers(rounds: Rounds, serve: Callable[[], None], suspended: Collection[PeerId]) -> None:
    """Hold empty rounds until they are in, so that they get the result and take part in what follows.

    A straggler calls it too, and replays those rounds.
    """
    participant, began = rounds.participant, time.monotonic()
    fleet, donor = participant.fleet, participant.donor
    if rounds.rank == 0:
        recall(fleet, set(suspended) - set(rounds.members), rounds.position.rounds)
    while True:
        serve()
        waited, outside = (
            time.monotonic() - began,
            participant.superseded.union(suspended) - set(rounds.members),
        )
        is_called = waited < _LAST_CALL_SECONDS and any(map(fleet.reaches, outside))
        is_fed = waited < fleet.settings.timeout and donor.is_streaming
        if not any(note[0] for note in rounds.exchange("the end of the job", bytes([is_called or is_fed]))):
            return
        if not participant.is_behind:
            time.sleep(_POLL_SECONDS)
