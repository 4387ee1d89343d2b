import numpy as np
import pytest

from lightning_fleet.codecs import codec
from tests.codecs import reference
from tests.codecs.samples import decoded, round_trip

EVERY_WORD = np.arange(2**16, dtype=np.uint16).tobytes()


@pytest.mark.parametrize(("name", "header"), [("fp16", bytes(2)), ("bf16", b"")])
def test_every_word_and_every_rounding_boundary(name, header):
    expected = reference.decode(name, header + EVERY_WORD, 2**16)
    np.testing.assert_array_equal(
        decoded(codec(name), np.frombuffer(header + EVERY_WORD, np.uint8), 2**16), expected
    )

    exact = np.unique(expected[np.isfinite(expected)])
    ties = exact[:-1] / 2 + exact[1:] / 2
    values = np.concatenate([exact, ties, np.nextafter(ties, exact[:-1]), np.nextafter(ties, exact[1:])])
    assert codec(name).encode(values).tobytes() == reference.encode(name, values)


@pytest.mark.parametrize("peak", [2.0**-100, 1, 65504, 65520, 2.0**127])
def test_fp16_keeps_its_whole_range_below_the_peak(peak):
    values = np.array([peak, -peak * 2.0**-28, np.inf], np.float32)
    np.testing.assert_allclose(round_trip(codec("fp16"), values), values, rtol=2.0**-11)
