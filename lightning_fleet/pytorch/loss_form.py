"""Reading off a loss's graph whether it is a sum, or what it is a mean over.

Only the last operations are read, and only forms that leave no doubt. Anything else is a mean over samples.
"""

from __future__ import annotations

import enum
import itertools
import math
from typing import Any

from torch import Tensor

from lightning_fleet.pytorch.backward import nodes_of
from lightning_fleet.training.collect import Step
from lightning_fleet.training.weighing import LossForm

_DEPTH, _LAST_OPERATIONS = 12, 200
_MEAN, _SUM = 1, 2  # torch's numbers for `reduction`
_UNCHANGED = ("ToCopy", "Clone", "Neg", "Squeeze", "Unsqueeze", "View")


class _Total(enum.Enum):
    OF_LOSSES = enum.auto()  # of one loss for each sample or token
    OF_ANYTHING = enum.auto()  # perhaps of terms that were divided before


_Form = float | _Total | None  # a float is what a mean is over


def read(loss: Tensor, samples: int, step: Step, machines: int) -> LossForm:
    if _is_divided_by(loss, [total / parts for total in step.totals for parts in (1, machines)]):
        return LossForm(summed_with=1 / machines)  # as scripts do for DDP, which takes the machines' mean
    if step.has_gathered_rows or not samples:  # each machine may have the whole loss
        return LossForm()
    form = _form(loss.grad_fn, samples, _DEPTH)
    if isinstance(form, float):
        return LossForm(count=form) if 0 <= form < math.inf else LossForm()
    return LossForm(summed_with=1.0 if form is _Total.OF_LOSSES else None)


def _form(node: Any, samples: int, depth: int) -> _Form:
    if node is None or not depth:
        return None
    kind, inputs = _kind(node), [earlier for earlier, _ in node.next_functions if earlier is not None]
    if (reduction := getattr(node, "_saved_reduction", None)) is not None:
        return (
            _Total.OF_LOSSES
            if reduction == _SUM
            else _constant(node, "total_weight")
            if reduction == _MEAN
            else None
        )
    if kind in ("Sum", "Mean") and node.name().endswith("0"):  # over all dimensions
        return _reduced(kind, getattr(node, "_saved_self_sym_sizes", ()), _kind(inputs[0]), samples)
    forms = (
        {_form(earlier, samples, depth - 1) for earlier in inputs}
        if kind in ("Add", "Sub", "Mul", "Div", *_UNCHANGED)
        else {None}
    )
    form = _Total.OF_LOSSES if forms == set(_Total) else forms.pop() if len(forms) == 1 else None
    if kind not in ("Mul", "Div"):
        return form
    number = (
        _constant(node, "other")
        if node.next_functions[0][0]
        else _constant(node, "self")
        if kind == "Mul"
        else None
    )
    if number is None or len(inputs) > 1:
        return None
    if not isinstance(form, _Total):
        return form
    if kind == "Div":
        return number
    is_no_division = abs(number) > 1 or (abs(number) == 0.5 and samples > 2)  # unlike `* (1 / count)`
    return form if is_no_division else _Total.OF_ANYTHING


def _reduced(kind: str, sizes: tuple[int, ...], source: str, samples: int) -> _Form:
    is_selected = source in ("Index", "MaskedSelect")
    if kind == "Mean":
        return float(math.prod(sizes)) if is_selected else None
    if source == "Mean" or not (is_selected or (sizes and sizes[0] % samples == 0)):
        return None
    return _Total.OF_LOSSES if source in ("Pow", "Abs") and sizes[0] == samples else _Total.OF_ANYTHING


def _is_divided_by(loss: Tensor, divisors: list[float]) -> bool:
    divisors = [divisor for divisor in divisors if divisor > 0 and divisor != 1]
    for node in itertools.islice(nodes_of(loss), _LAST_OPERATIONS) if divisors else ():
        if _kind(node) == "Div":
            found = [_constant(node, "other")]
        else:
            factors = [_constant(node, side) for side in ("other", "self")] if _kind(node) == "Mul" else []
            found = [1 / factor for factor in factors if factor]
        if any(math.isclose(each or 0, divisor, rel_tol=1e-3) for each in found for divisor in divisors):
            return True
    return False


def _kind(node: Any) -> str:
    return str(node.name().partition("Backward")[0])


def _constant(node: Any, name: str) -> float | None:
    """A number that the node has saved, unless unpacking it would run a checkpointed block again."""
    if getattr(getattr(node, f"_raw_saved_{name}", None), "unpack_hook", None) is not None:
        return None
    value = getattr(node, f"_saved_{name}", None)
    is_constant = isinstance(value, Tensor) and value.numel() == 1 and not value.requires_grad
    return float(value) if is_constant or isinstance(value, int | float) else None  # type: ignore[arg-type]
