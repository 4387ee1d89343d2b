"""How a model is cut into fragments, which are merged in turn so that traffic is even (Streaming DiLoCo)."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

from lightning_fleet.training.replica import Parameter
from lightning_fleet.training.tuning.plan import Plan


@dataclass(frozen=True)
class Fragment:
    """Neighbouring parameters that are merged together, once in each interval."""

    parameters: Sequence[Parameter]
    turn: int  # it leaves after so many steps of an interval
    delay: int  # and lands so many steps later, at the latest when the next one leaves


def cut(parameters: Sequence[Parameter], plan: Plan) -> list[Fragment]:
    """Tensors stay whole. One that is larger than a fragment takes the following turns too."""
    total, interval = sum(each.size for each in parameters) or 1, plan.sync_every
    starts = accumulate((each.size for each in parameters), initial=0)
    by_turn = defaultdict[int, list[Parameter]](list)
    for parameter, start in zip(parameters, starts, strict=False):
        slot = min(start * plan.fragments // total + 1, plan.fragments)
        by_turn[slot * interval // plan.fragments].append(parameter)
    fragments, turns = [], list(by_turn)
    for turn, following in zip(turns, [*turns[1:], *(first + interval for first in turns[:1])], strict=True):
        needed = math.ceil(plan.delay * sum(each.size for each in by_turn[turn]) / total)
        fragments.append(Fragment(by_turn[turn], turn, max(1, min(needed, following - turn, interval // 2))))
    return fragments
