"""Keeping buffers equal: those that changed ride with the round's notes, exactly, and are averaged."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from lightning_fleet.training.replica import Array, Replica, Variable

Changes = dict[str, bytes]
_COMPARED_VALUES = 1 << 16  # larger buffers are mostly constant tables, not worth reading at each step


class Buffers:
    def __init__(self, replica: Replica) -> None:
        self._replica = replica
        self._agreed: dict[str, object] = {}

    def accept(self) -> None:
        """Take the buffers as they are now to be the same everywhere."""
        self._agreed = {buffer.name: _mark(buffer) for buffer in self._replica.buffers()}

    def agreed_values(self) -> list[tuple[Variable, Array]]:
        """Of the buffers that are small enough to be remembered."""
        marks = ((buffer, self._agreed.get(buffer.name)) for buffer in self._replica.buffers())
        arrays = (
            (buffer, np.frombuffer(mark, buffer.read(0, 0).dtype))
            for buffer, mark in marks
            if isinstance(mark, bytes)
        )
        return [(buffer, array) for buffer, array in arrays if len(array) == buffer.size]

    def changes(self) -> Changes:
        return {
            buffer.name: buffer.read().tobytes()
            for buffer in self._replica.buffers()
            if _mark(buffer) != self._agreed.get(buffer.name)
        }

    def merge(self, changes: Sequence[Changes], weights: Sequence[float]) -> None:
        if not any(changes):
            return
        for buffer in self._replica.buffers():
            offers = [
                (theirs[buffer.name], weight)
                for theirs, weight in zip(changes, weights, strict=True)
                if buffer.name in theirs
            ]
            if offers:
                own = buffer.read(0, 0)
                counted = [offer for offer in offers if offer[1]] or offers[:1]
                arrays = [np.frombuffer(data, own.dtype) for data, _ in counted]
                # A cache that grows with the input, such as a rotary table, is each machine's own affair.
                if all(len(array) == buffer.size for array in arrays):
                    buffer.write(_mean(arrays, [weight for _, weight in counted]))
                self._agreed[buffer.name] = _mark(buffer)


def _mark(buffer: Variable) -> object:
    # BatchNorm's kernels write their statistics without counting a version, hence the comparison.
    return buffer.read().tobytes() if buffer.size <= _COMPARED_VALUES else buffer.version()


def _mean(arrays: Sequence[Array], weights: Sequence[float]) -> Array:
    """The same bits on every processor, and values on which all agree stay exactly as they are."""
    first = arrays[0]
    if first.dtype.kind in "biu" or len(arrays) == 1:
        return first
    total = sum(array.astype(np.float64) * weight for array, weight in zip(arrays, weights, strict=True))
    same = np.logical_and.reduce([array == first for array in arrays])
    return np.where(same, first, np.divide(total, sum(weights)).astype(first.dtype))
