import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from lightning_fleet.codecs import codec, warmup_ratio
from lightning_fleet.errors import SettingsError
from tests.codecs import reference
from tests.codecs.samples import gaussian, gradients, quick, round_trip


@pytest.mark.parametrize("ratio", [2, 4, 20, 200, 10_000])
def test_the_ratio_is_true_to_within_one_entry(ratio):
    values = gaussian(2**19)
    assert 0 <= values.nbytes / ratio - len(codec("topk", ratio).encode(values)) < 5


@quick
@given(values=gradients, ratio=st.floats(1, 300))
def test_any_ratio_matches_the_reference(values, ratio):
    payload = reference.encode("topk", values, ratio=ratio)
    assert codec("topk", ratio).encode(values).tobytes() == payload
    assert (
        round_trip(codec("topk", ratio), values).tobytes()
        == reference.decode("topk", payload, len(values)).tobytes()
    )


def test_the_largest_values_are_kept():
    values = gaussian(10_000)
    kept = round_trip(codec("topk"), values) != 0
    assert kept.mean() > 0.07
    assert np.abs(values[kept]).min() >= np.abs(values[~kept]).max()


def test_a_receiver_need_not_know_the_ratio():
    values, out = gaussian(1000), np.empty(1000, np.float32)
    codec("topk", 200).decode(codec("topk", 4).encode(values), out)
    np.testing.assert_array_equal(out, round_trip(codec("topk", 4), values))


@pytest.mark.parametrize("ratio", [0, -3, np.nan, np.inf])
def test_an_impossible_ratio_is_refused(ratio):
    with pytest.raises(SettingsError, match="topk_ratio"):
        codec("topk", ratio)


def test_warm_up_rises_to_the_target_and_stays():
    assert [warmup_ratio(20, step) for step in (0, 49, 50, 100, 150, 10**9)] == [4, 4, 8, 16, 20, 20]
    assert warmup_ratio(2, 0) == 2
