"""Who is in the fleet and what it has committed: pure state machines, and the handle that drives them."""

from lightning_fleet.membership.fleet import Fleet, ViewEnded, describe
from lightning_fleet.membership.journal import Entry, Heading, Journal, Position
from lightning_fleet.membership.messages import Phase, View

__all__ = ["Entry", "Fleet", "Heading", "Journal", "Phase", "Position", "View", "ViewEnded", "describe"]
