"""Keeping torch.compile out of our code.

In a compiled step it would follow a backward pass or a collective call into the round, and turn the
numpy code there into tensor operations on whatever bytes came from the network.
"""

from __future__ import annotations

from collections.abc import Callable
from types import FunctionType
from typing import Any, TypeVar, cast

import torch

F = TypeVar("F", bound=Callable[..., Any])
C = TypeVar("C", bound=type)


def eager(function: F) -> F:
    """What it calls is left alone too, unless that was compiled by itself."""
    return cast(F, torch.compiler.disable(function, reason="It talks to the other machines."))


def eager_methods(kind: C) -> C:
    """For a class whose public methods torch calls."""
    for name, value in list(vars(kind).items()):
        if isinstance(value, FunctionType) and not value.__name__.startswith("_"):
            setattr(kind, name, eager(value))
    return kind
