"""A machine that joined late or sat out has missed saves, yet `best_model_path` must name the right file."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from lightning_fleet.lightning import checkpoints
from lightning_fleet.pytorch.c10d import objects
from lightning_fleet.training import Rounds

_Name = tuple[str, str]  # a callback's key, and a path inside its folder: the same on every machine


class SaveLog:
    """The saves and removals in the checkpoint callbacks' folders that this machine took part in."""

    def __init__(self, trainer: Any, rounds: Rounds) -> None:
        self._trainer = trainer
        self._rounds = rounds
        self._saved: dict[_Name, int] = {}  # at which step
        self._removed: set[_Name] = set()

    def note_save(self, path: str) -> None:
        self._saved |= dict.fromkeys(self._names(path), self._trainer.global_step)

    def note_removal(self, path: str) -> None:
        for name in self._names(path):
            self._saved.pop(name, None)
            self._removed.add(name)

    def catch_up(self) -> None:
        """On all machines, when `fit` ends: get the files that the callbacks name, and drop outdated ones."""
        if not self._trainer.checkpoint_callbacks or self._rounds.is_local:
            return
        mine = self._saved, list(self._removed), list(self._kept())
        notes = self._rounds.exchange("the checkpoints that are kept", objects.dump(mine))
        saved, removed, kept = zip(*map(objects.load, notes), strict=True)
        for name in self._saved.keys() & set().union(*removed) - set().union(*kept):
            self._path(name).unlink(missing_ok=True)
        for name in sorted(set().union(*kept)):
            steps = [each.get(name, -1) for each in saved]
            if min(steps) < max(steps):
                self._copy(name, steps.index(max(steps)))

    def _copy(self, name: _Name, source: int) -> None:
        read = functools.partial(self._read, name)
        step, content = objects.broadcast(self._rounds, "a missed checkpoint", read, source)
        if step > self._saved.get(name, -1):
            checkpoints.write_atomically(self._path(name), lambda partial: partial.write_bytes(content))

    def _read(self, name: _Name) -> tuple[int, bytes]:
        """A checkpoint plugin may have written something other than a file."""
        is_here = name in self._saved and self._path(name).is_file()
        return (self._saved[name], self._path(name).read_bytes()) if is_here else (-1, b"")

    def _kept(self) -> Iterator[_Name]:
        for callback in self._trainer.checkpoint_callbacks:
            named = (getattr(callback, key, "") for key in ("best_model_path", "last_model_path"))
            for path in filter(None, [*named, *getattr(callback, "best_k_models", ())]):
                yield from self._names(path)

    def _names(self, path: str) -> Iterator[_Name]:
        for key, folder in checkpoints.folders(self._trainer).items():
            if "://" not in folder and Path(path).is_relative_to(folder):
                yield key, Path(path).relative_to(folder).as_posix()

    def _path(self, name: _Name) -> Path:
        return Path(checkpoints.folders(self._trainer)[name[0]], name[1])
