"""Folders listed in sorted order, because each disk has an order of its own."""

from __future__ import annotations

import functools
import os
import sys
from collections.abc import Callable
from typing import Any, Self


class _SortedScan:
    """What `os.scandir` returns, in the order of the names."""

    def __init__(self, scan: Any) -> None:
        with scan:
            self._entries = sorted(scan, key=lambda entry: entry.name, reverse=True)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        if not self._entries:
            raise StopIteration
        return self._entries.pop()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._entries.clear()


class _Sorting:
    """A function of `os` whose result is sorted. Like the built-in, it does not bind as a method."""

    def __init__(self, name: str, sort: Callable[[Any], Any]) -> None:
        self._name, self._stock, self._sort = name, getattr(os, name), sort
        functools.update_wrapper(self, self._stock)
        self.__module__ = "os"

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        return self._sort(self._stock(*arguments, **keywords))

    def __reduce__(self) -> str:
        return self._name


def install() -> None:
    """`glob`, `os.walk` and pathlib all list through these two functions."""
    globber: Any = getattr(sys.modules.get("glob"), "_StringGlobber", None)  # Python 3.13 keeps its own
    for name, sort in (("listdir", sorted), ("scandir", _SortedScan)):
        stock, sorting = getattr(os, name), _Sorting(name, sort)
        setattr(os, name, sorting)
        if stock in os.supports_fd:  # or `shutil.rmtree` would give up its guard against links
            os.supports_fd.add(sorting)
        if getattr(globber, name, None) is stock:
            setattr(globber, name, sorting)
