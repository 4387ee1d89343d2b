import ml_dtypes
import numpy as np
import pytest

from lightning_fleet.collectives import combine
from lightning_fleet.errors import UnsupportedError


@pytest.mark.parametrize(
    ("op", "expected"),
    [
        ("sum", [26, -5]),
        ("avg", [8, -1]),
        ("product", [504, 20]),
        ("min", [6, -5]),
        ("max", [14, 2]),
        ("band", [6, 2]),
        ("bor", [14, -1]),
        ("bxor", [14, 7]),
    ],
)
def test_each_op_leaves_its_inputs_alone(op, expected):
    rows = [[6, -5], [14, 2], [6, -2]]
    arrays = [np.int32(row) for row in rows]
    assert combine(op, arrays).tolist() == expected
    assert [array.tolist() for array in arrays] == rows


def test_list_order_decides_the_rounding():
    large, one = np.float32([1e8]), np.float32([1])
    assert combine("sum", [large, one, -large]) == 0
    assert combine("sum", [large, -large, one]) == 1


def test_narrow_floats_are_rounded_once():
    assert combine("sum", [np.array([value], ml_dtypes.bfloat16) for value in (256, 1, 1)]) == 258
    assert combine("avg", [np.float16([60000])] * 3) == 60000


def test_one_array_is_copied_and_scalars_stay_arrays():
    array = np.array(3.0)
    result = combine("avg", [array])
    assert (result.shape, result) == ((), 3)
    assert not np.shares_memory(result, array)


@pytest.mark.filterwarnings("error")
def test_overflow_is_a_value_and_not_a_warning():
    result = combine("sum", [np.float16([60000, np.inf]), np.float16([60000, -np.inf])])
    np.testing.assert_equal(result, [np.inf, np.nan])


@pytest.mark.parametrize(("op", "dtype"), [("mean", "f4"), ("bor", "f4"), ("avg", "?"), ("max", "c8")])
def test_meaningless_reductions_are_refused(op, dtype):
    with pytest.raises(UnsupportedError, match=op):
        combine(op, [np.zeros(1, dtype)])
