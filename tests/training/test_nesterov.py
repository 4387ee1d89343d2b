import ml_dtypes
import numpy as np
import pytest

from lightning_fleet.training.sync.nesterov import nesterov


@pytest.mark.parametrize("stored", [ml_dtypes.bfloat16, np.float32])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_it_gives_the_bits_that_numpy_gives(dtype, stored):
    random = np.random.default_rng(0)
    delta, velocity = (random.normal(size=(2, 5000)) * 10.0 ** random.integers(-40, 30, 5000)).astype(
        np.float32
    )
    ties = [1 + 2**-8, 1 + 3 * 2**-8]
    delta[:6], velocity[:6] = [np.nan, np.inf, -np.inf, -0.0, *ties], 0
    delta.view(np.uint32)[6] = 0x7FFF_FFFF  # a NaN that rounding would carry into the sign
    velocity, kept = velocity.astype(ml_dtypes.bfloat16), np.zeros(5000, ml_dtypes.bfloat16)
    expected = velocity.astype(np.float32) * 0.5 + delta

    step = nesterov(delta.astype(dtype), velocity.astype(stored), kept, 0.5, 0.7)

    np.testing.assert_array_equal(step, (expected * 0.5 + delta) * 0.7)
    np.testing.assert_array_equal(kept.astype(np.float32), expected.astype(kept.dtype).astype(np.float32))
