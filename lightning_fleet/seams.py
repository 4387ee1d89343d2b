"""Reaching into other packages, with a clear error when a release has moved what we reach for."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from types import ModuleType
from typing import Any

from lightning_fleet.errors import UnsupportedError


def find(owner: object, path: str) -> Any:
    try:
        return operator.attrgetter(path)(owner)
    except AttributeError:
        kind = owner if isinstance(owner, type | ModuleType) else type(owner)
        package = getattr(kind, "__module__", kind.__name__).partition(".")[0]
        raise UnsupportedError(
            f"This version of {package} has no {kind.__name__}.{path}, which lightning-fleet relies on. "
            "Upgrade lightning-fleet, or go back to a version that it supports."
        ) from None


def patch(owner: object, name: str, around: Callable[..., Any]) -> None:
    """From now on, the function or method calls `around(stock, *arguments)`."""
    stock = find(owner, name)

    @functools.wraps(stock)
    def patched(*arguments: Any, **keywords: Any) -> Any:
        return around(stock, *arguments, **keywords)

    setattr(owner, name, patched)
