"""A step of Nesterov's method with its velocity in bfloat16, in one pass. In numpy it takes eight."""

from __future__ import annotations

import ml_dtypes
import numpy as np

from lightning_fleet.codecs.jit import FLOAT, FLOATS_OUT, WORDS_IN, WORDS_OUT, kernel
from lightning_fleet.training.replica import Array

_NAN = 0x7FC0


def nesterov(delta: Array, velocity: Array, new_velocity: Array, momentum: float, rate: float) -> Array:
    """What to take off the weights. It may be written over `delta`."""
    step, velocity = delta.astype(np.float32, copy=False), velocity.astype(ml_dtypes.bfloat16, copy=False)
    _advance(step, velocity.view(np.uint16), new_velocity.view(np.uint16), momentum, rate)
    return step


@kernel(FLOATS_OUT, WORDS_IN, WORDS_OUT, FLOAT, FLOAT)
def _advance(delta: Array, before: Array, after: Array, momentum: float, rate: float) -> None:
    for index in range(len(delta)):
        velocity = np.uint32(before[index] << 16).view(np.float32) * momentum + delta[index]
        bits = np.float32(velocity).view(np.uint32)
        after[index] = _NAN if np.isnan(velocity) else (bits + 0x7FFF + (bits >> 16 & 1)) >> 16  # to even
        delta[index] = (velocity * momentum + delta[index]) * rate
