"""The arithmetic of reductions."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from lightning_fleet.collectives.arrays import Array
from lightning_fleet.errors import UnsupportedError

_UFUNCS: dict[str, np.ufunc] = {
    "sum": np.add,
    "avg": np.add,
    "product": np.multiply,
    "min": np.minimum,
    "max": np.maximum,
    "band": np.bitwise_and,
    "bor": np.bitwise_or,
    "bxor": np.bitwise_xor,
}
OPS = tuple(_UFUNCS)


def check_op(op: str, dtype: np.dtype[Any]) -> None:
    if op not in OPS:
        raise UnsupportedError(f"{op!r} is not a reduction. Use one of {', '.join(OPS)}.")
    if op in ("band", "bor", "bxor") and dtype.kind not in "biu":
        raise UnsupportedError(f"Cannot reduce {dtype.name} values with {op}. It takes integers or bools.")
    if (op, dtype.kind) in (("avg", "b"), ("min", "c"), ("max", "c")):
        raise UnsupportedError(f"Cannot reduce {dtype.name} values with {op}. Cast them to float32 first.")


# Infinities and NaN are ordinary values here: loss scaling finds overflow by reducing them.
@np.errstate(all="ignore")
def combine(op: str, arrays: Sequence[Array]) -> Array:
    """A new array that reduces `arrays` in list order. Floats under 32 bits are rounded once, at the end."""
    dtype = arrays[0].dtype
    check_op(op, dtype)
    total = arrays[0].astype(np.float32 if _is_narrow_float(dtype) else dtype)
    for array in arrays[1:]:
        _UFUNCS[op](total, array.astype(total.dtype, copy=False), out=total)
    if op == "avg":
        _divide(total, len(arrays))
    return total.astype(dtype, copy=False)


@np.errstate(all="ignore")
def fold(op: str, partial: Array, values: Array, count: int, total_count: int) -> None:
    """Fold the `count`th of `total_count` members' `values` into `partial`, which holds those before."""
    if op == "avg" and _is_narrow_float(partial.dtype):
        # A running mean, since the sum may not fit.
        partial[...] = (partial.astype(np.float32) * (count - 1) + values.astype(np.float32)) / count
        return
    _UFUNCS[op](partial, values, out=partial)
    if op == "avg" and count == total_count:
        _divide(partial, count)


def _is_narrow_float(dtype: np.dtype[Any]) -> bool:
    return dtype.kind not in "biu" and dtype.itemsize < 4


def _divide(total: Array, count: int) -> None:
    if total.dtype.kind in "iu":
        total -= np.fmod(total, count)  # Round towards zero, as C does.
        total //= count
    else:
        total /= count
