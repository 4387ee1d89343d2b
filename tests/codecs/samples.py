"""Inputs and small helpers for the codec tests."""

import numpy as np
from hypothesis import settings
from hypothesis import strategies as st

from lightning_fleet.codecs import BLOCK, NAMES

LOSSY = NAMES[1:]
ROTATED = ("4bit", "2bit", "1bit")

quick = settings(max_examples=60, deadline=None, derandomize=True, database=None)
seeds = st.integers(0, 2**64 - 1)


def gaussian(count, seed=0):
    return np.random.default_rng(seed).standard_normal(count, np.float32)


def decoded(codec, payload, count):
    out = np.full(count, 7, np.float32)
    codec.decode(payload, out)
    return out


def round_trip(codec, values, seed=0):
    return decoded(codec, codec.encode(values, seed), len(values))


def relative_error(actual, expected):
    expected = expected.astype(np.float64)
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


@st.composite
def pieces(draw):
    """A stretch of gradient: light or heavy tails or ties, at any scale, with zeros in runs of any width."""
    random = np.random.default_rng(draw(st.integers(0, 2**32)))
    count = draw(st.sampled_from([BLOCK, 2 * BLOCK]) | st.integers(0, 3 * BLOCK))
    values = draw(st.sampled_from([lambda x: x, lambda x: x**5, np.rint]))(random.standard_normal(count))
    width, zero_share = draw(st.sampled_from([1, 3, 64, 192])), draw(st.sampled_from([0, 0.01, 0.12, 0.5, 1]))
    kept = np.repeat(random.random(count) >= zero_share, width)[:count]
    return (values * kept * 10.0 ** draw(st.integers(-44, 33))).astype(np.float32)


gradients = st.lists(pieces(), min_size=1, max_size=3).map(np.concatenate)


def fixed_gradient():
    """Every kind of record, from integer arithmetic alone, so that it is the same on any machine."""
    index = np.arange(7 * BLOCK + 100)
    values = ((index**3 * 7919 + index * 31) % 2003 - 1001.5).astype(np.float32) / np.float32(3000)
    blocks = values[: 7 * BLOCK].reshape(7, BLOCK)
    blocks[1, [0, 77, 255]] = blocks[2, 64:128] = blocks[3, ::3] = blocks[4:6] = 0
    blocks[6] *= np.float32(2.0**-100)
    return values
