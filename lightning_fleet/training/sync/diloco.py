"""DiLoCo: local SGD in which an outer optimizer, not a plain mean, merges how far the machines have moved."""

from __future__ import annotations

from collections.abc import Sequence

import ml_dtypes

from lightning_fleet.training.replica import Array, Parameter
from lightning_fleet.training.sync.buckets import one_block
from lightning_fleet.training.sync.local_sgd import LocalSGDSync
from lightning_fleet.training.sync.merge import OuterStep

# Nesterov. The published momentum of 0.9 suits hundreds of steps between merges, and overshoots here.
OUTER_RATE = 0.7
OUTER_MOMENTUM = 0.5
# A mean of several machines has less noise and bears a longer step, if it lands early in the next interval.
_BOLD_RATE, _SEVERAL, _PROMPT = 0.8, 3, 0.1


class DiLoCoSync(LocalSGDSync):
    """Local SGD with outer Nesterov momentum, which is kept in 16 bits."""

    def outer_step(self, parameters: Sequence[Parameter], steps: int, momenta: dict[str, Array]) -> OuterStep:
        from lightning_fleet.training.sync.nesterov import nesterov  # only DiLoCo should wait for numba

        if steps < self.plan.sync_every:  # momentum built on long intervals would carry a short one too far
            return super().outer_step(parameters, steps, momenta)
        plan = self.plan
        is_prompt = max(1, plan.delay / plan.fragments) <= _PROMPT * plan.sync_every
        rate = _BOLD_RATE if is_prompt and self.context.partition.nodes >= _SEVERAL else OUTER_RATE
        before = self.context.state.outer_momentum
        room = one_block([each.size for each in parameters], ml_dtypes.bfloat16)
        momenta.update(zip((each.name for each in parameters), room, strict=True))

        def step(name: str, where: slice, delta: Array) -> Array:
            velocity = before.get(name, momenta[name])[where]
            return nesterov(delta, velocity, momenta[name][where], OUTER_MOMENTUM, rate)

        return step
