"""Recovery as a state machine: where a machine stands with the fleet, and what may happen to it next.

No sockets, threads or clocks. `participant.py` fires the events, and docs/architecture.md shows the table.
"""

from __future__ import annotations

from enum import Enum


class State(Enum):
    """Where a machine gets the result of its next round."""

    MEMBER = "computes it with the other members of its view"
    RECONFIGURING = "waits for a view, and may be handed the round that it was in"
    STANDBY = "computes it alone, outside every view"
    REPLAYING = "reads it from a donor's stream"
    LEFT = "computes it alone, for good"


class Event(Enum):
    """What moves a machine from one state to another."""

    VIEW_ENDED = "the members change"
    VIEW_OPENED = "a view with a quorum has come to one position"
    SUPERSEDED = "the view goes on with another history"
    SUSPENDED = "the tuner finds that the job is faster without this machine"
    DESERTED = "all who trained on have gone, while this machine sat out"
    STREAM_OPENED = "a donor has sent a starting point"
    STREAM_ENDED = "the donor has let it go, or is lost"
    CLOSED = "the script ends or fails"


TRANSITIONS: dict[tuple[State, Event], State] = {
    (State.MEMBER, Event.VIEW_ENDED): State.RECONFIGURING,
    (State.MEMBER, Event.SUSPENDED): State.STANDBY,
    (State.RECONFIGURING, Event.VIEW_OPENED): State.MEMBER,
    (State.RECONFIGURING, Event.SUPERSEDED): State.STANDBY,
    (State.STANDBY, Event.STREAM_OPENED): State.REPLAYING,
    (State.STANDBY, Event.DESERTED): State.RECONFIGURING,
    (State.REPLAYING, Event.STREAM_ENDED): State.RECONFIGURING,
    (State.REPLAYING, Event.SUSPENDED): State.STANDBY,
    **{(state, Event.CLOSED): State.LEFT for state in State},
}


class Fallback(Enum):
    """What a machine does on entering STANDBY. It depends on who owns the loop."""

    SNAPSHOT = "unwinds its loop, and enters it again from a donor's snapshot"
    REPLAY = "asks for the rounds that it missed, and runs its loop through them"
    ALONE = "finishes the call by itself"


def first_state(*, is_founding: bool) -> State:
    """Of a machine that is in the first view, or else has found the fleet running."""
    return State.RECONFIGURING if is_founding else State.STANDBY


def next_state(state: State, event: Event) -> State:
    """An event that the table lacks is a bug of ours, and must not pass for a recovery."""
    if (state, event) not in TRANSITIONS:
        raise AssertionError(f"{event.name} cannot happen to a machine that is {state.name}.")
    return TRANSITIONS[state, event]
