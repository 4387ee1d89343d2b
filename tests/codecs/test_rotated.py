"""The rotated codecs as estimators: no bias, independent errors, and no noise where the gradient is zero."""

import numpy as np
import pytest

from lightning_fleet.codecs import BLOCK, codec
from tests.codecs.samples import ROTATED, gaussian, relative_error, round_trip

every_rotated = pytest.mark.parametrize("name", ROTATED)


@every_rotated
@pytest.mark.parametrize("zero_share", [0, 0.5])
def test_the_mean_over_seeds_tends_to_the_input(name, zero_share):
    values = gaussian(2 * BLOCK) + 0.5
    values[np.random.default_rng(1).random(len(values)) < zero_share] = 0
    draws = np.array([round_trip(codec(name), values, seed) for seed in range(1600)], np.float64)
    # Unbiased, independent errors shrink by the square root of their number.
    assert relative_error(draws.mean(axis=0), values) < 1.2 * relative_error(draws[0], values) / 40
    assert draws.mean(axis=0) @ values / (values @ values) == pytest.approx(1, abs=0.0003)


@every_rotated
def test_equal_blocks_get_independent_errors(name):
    row = gaussian(BLOCK)
    rows = round_trip(codec(name), np.tile(row, 400)).reshape(400, BLOCK)
    assert relative_error(rows.mean(axis=0), row) < 1.3 * relative_error(rows[0], row) / 20


@every_rotated
def test_each_block_has_its_own_scale(name):
    small = gaussian(BLOCK) * np.float32(1e-30)
    alone = round_trip(codec(name), small)
    beside = round_trip(codec(name), np.concatenate([small, gaussian(BLOCK) * np.float32(1e30)]))
    np.testing.assert_array_equal(beside[:BLOCK], alone)


@pytest.mark.parametrize(
    ("zeros", "map_bytes"),
    [
        ([], 0),
        ([255], 2),
        ([0, 9, 200], 4),
        (range(64, 128), 3),
        (range(1, 256), 2),
        (range(0, 62, 2), 32),
        (range(0, 256, 2), 33),
    ],
)
def test_zeros_cost_the_shortest_map(zeros, map_bytes):
    values = gaussian(BLOCK)
    values[list(zeros)] = 0
    assert len(codec("2bit").encode(values)) == 8 + 66 + map_bytes
    assert not round_trip(codec("2bit"), values)[list(zeros)].any()


@pytest.mark.parametrize(("blocks", "runs"), [(1, 1), (256, 1), (257, 2), (2000, 8)])
def test_zero_blocks_cost_almost_nothing(blocks, runs):
    values = np.concatenate([np.zeros(blocks * BLOCK, np.float32), gaussian(BLOCK)])
    assert len(codec("2bit").encode(values)) == 8 + 3 * runs + 66
    assert not round_trip(codec("2bit"), values)[:-BLOCK].any()


def train_embedding(width, compress, words=4000, steps=120):
    """Fit an embedding with Adam on Zipf-like tokens, from near its target, as in fine-tuning.

    Returns the squared error that is left on rows that were drawn, and how far the others moved.
    """
    random = np.random.default_rng(0)
    start = 0.02 * gaussian(words * width, 1).reshape(words, width)
    target = start + 0.01 * gaussian(words * width, 2).reshape(words, width)
    frequency = random.permutation(1 / np.arange(1, words + 1))
    table, mean, square, drawn = start.copy(), 0, 0, np.zeros(words, bool)
    for step in range(1, steps + 1):
        tokens = random.choice(words, 64, p=frequency / frequency.sum())
        drawn[tokens] = True
        gradient = np.zeros_like(table)
        np.add.at(gradient, tokens, (table[tokens] - target[tokens]) / 64)
        gradient = compress(gradient.ravel(), step).reshape(words, width)
        mean, square = 0.9 * mean + 0.1 * gradient, 0.999 * square + 0.001 * gradient**2
        table -= 1e-3 * mean / (1 - 0.9**step) / (np.sqrt(square / (1 - 0.999**step)) + 1e-8)
    return np.square(table - target)[drawn].mean(), np.abs(table - start)[~drawn].max()


def test_adam_leaves_unused_embedding_rows_alone():
    def without_maps(gradient, step):
        # Zeros that share a block with other values are made too small to matter, but not zero.
        blocks = gradient.reshape(-1, BLOCK)
        hidden = np.where((blocks == 0) & blocks.any(axis=1, keepdims=True), np.float32(1e-20), blocks)
        return round_trip(codec("2bit"), hidden.ravel(), step)

    loss, moved = train_embedding(192, lambda gradient, step: round_trip(codec("2bit"), gradient, step))
    assert moved == 0
    assert loss < 0.5 * 0.01**2  # The rows in use do learn.
    # Noise alone would move an unused row by more than the weights' own size.
    assert train_embedding(192, without_maps)[1] > 0.02
