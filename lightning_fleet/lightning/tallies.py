"""The lists and sums that a script keeps by itself from step to step, outside `self.log` and torchmetrics."""

from __future__ import annotations

import copy
import functools
import importlib
import inspect
import itertools
from collections import deque
from collections.abc import Callable, Collection, Iterator
from types import CodeType, FunctionType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

from lightning_fleet.training.script import is_framework

_COLLECTIVES = {
    "all_gather",
    "all_gather_object",
    "all_reduce",
    "gather_all_tensors",
    "gather_object",
    "world_size",
}
_DEPTH, _WIDTH = 3, 100
_MOST_VALUES = 1 << 20
_SCALARS = (bool, int, float, str, type(None))


def owners(trainer: Any) -> list[object]:
    """The module, and the callbacks that the script has written."""
    return [
        trainer.lightning_module,
        *(each for each in trainer.callbacks if not is_framework(type(each).__module__)),
    ]


def gathers_by_itself(owner: object) -> bool:
    """Whether it was written for several machines, going by the names in its code."""
    names = {name for method in _methods(type(owner)) for name in _names(method.__code__)}
    return not names.isdisjoint(_COLLECTIVES) or {"strategy", "reduce"} <= names


class Tallies:
    """A copy of the plain attributes of some objects, and of the globals that their methods use."""

    def __init__(self, trainer: Any, holders: Collection[object]) -> None:
        self._checks: list[Callable[[], bool]] = []
        self._restorers: list[Callable[[], object]] = []
        self._seen: set[int] = set()
        for holder in holders:
            self._copy_attributes(
                vars(holder), _stock_attributes(trainer.strategy.package).isdisjoint, _DEPTH
            )
            self._copy(getattr(holder, "_buffers", None), _DEPTH)
            for method in _methods(type(holder)):
                used = set(_names(method.__code__))
                self._copy_attributes(method.__globals__, used.issuperset, _DEPTH - 1)
                for value in inspect.getclosurevars(method).nonlocals.values():
                    self._copy(value, _DEPTH - 1)

    def have_changed(self) -> bool:
        return not all(check() for check in self._checks)

    def restore(self) -> None:
        for check, restore in zip(self._checks, self._restorers, strict=True):
            if not check():
                restore()

    def _copy_attributes(
        self, live: dict[Any, Any], includes: Callable[[list[Any]], bool], depth: int
    ) -> None:
        def current() -> dict[Any, Any]:
            return {key: value for key, value in live.items() if includes([key])}

        def is_unchanged() -> bool:
            now = current()
            return now.keys() == saved.keys() and all(_is_same(now[key], saved[key]) for key in saved)

        def restore() -> None:
            for key in current().keys() - saved.keys():
                del live[key]
            for key, value in saved.items():
                live[key] = value

        saved = current()
        self._add(is_unchanged, restore)
        for value in itertools.islice(saved.values(), _WIDTH):
            self._copy(value, depth - 1)

    def _copy(self, live: Any, depth: int) -> None:
        if (
            depth < 0
            or id(live) in self._seen
            or isinstance(live, (*_SCALARS, nn.Module, Dataset, DataLoader))
        ):
            return
        self._seen.add(id(live))
        if isinstance(live, dict):
            self._copy_attributes(live, bool, depth)
        elif isinstance(live, list | deque | set):
            saved = copy.copy(live)
            refill = live.update if isinstance(live, set) else live.extend
            self._add(
                lambda: len(live) == len(saved) and all(map(_is_same, live, saved)),
                lambda: (live.clear(), refill(saved)),
            )
            for item in itertools.islice(saved, _WIDTH):
                self._copy(item, depth - 1)
        elif isinstance(live, Tensor) and live.layout == torch.strided and live.numel() <= _MOST_VALUES:
            values = live.detach().clone()
            self._add(
                lambda: bool(((live == values) | (values != values)).all()), lambda: live.data.copy_(values)
            )
        elif isinstance(live, np.ndarray) and live.size <= _MOST_VALUES and live.dtype.kind in "biuf":
            array = live.copy()
            self._add(lambda: np.array_equal(live, array, equal_nan=True), lambda: np.copyto(live, array))
        elif hasattr(live, "__dict__") and not callable(live) and _is_the_scripts(type(live)):
            self._copy_attributes(vars(live), bool, depth)

    def _add(self, is_unchanged: Callable[[], bool], restore: Callable[[], object]) -> None:
        self._checks.append(is_unchanged)
        self._restorers.append(restore)


def _is_same(now: object, before: object) -> bool:
    return now is before or (isinstance(now, _SCALARS) and isinstance(before, _SCALARS) and now == before)


def _is_the_scripts(kind: type) -> bool:
    """Rather than a library's, whose caches and connections are no tallies."""
    file = getattr(inspect.getmodule(kind), "__file__", None)
    installed = ("site-packages", "dist-packages", inspect.getfile(inspect).removesuffix("inspect.py"))
    return kind.__module__ == "__main__" or not (
        file is None or is_framework(kind.__module__) or any(part in file for part in installed)
    )


@functools.cache
def _stock_attributes(package: str) -> set[str]:
    return {*vars(importlib.import_module(package).LightningModule())}


def _methods(kind: type) -> Iterator[FunctionType]:
    for base in kind.__mro__:
        if not is_framework(base.__module__):
            yield from (
                inspect.unwrap(each) for each in vars(base).values() if isinstance(each, FunctionType)
            )


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _names(inner)
