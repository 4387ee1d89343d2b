"""The one thing that a framework implements: its model and optimizer as named, flat arrays."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]


class Variable(Protocol):
    """Called only on the thread that computes. What `read` returns may be the live memory."""

    name: str
    size: int

    @property
    def dtype(self) -> np.dtype[Any]: ...

    def read(self, start: int = 0, stop: int | None = None) -> Array: ...

    def write(self, values: Array) -> None: ...

    def version(self) -> object:
        """Cheap, and different after most writes."""


class Parameter(Variable, Protocol):
    is_double: bool

    @property
    def is_trainable(self) -> bool: ...

    def gradient(self) -> Array | None:
        """May be the live memory."""

    def set_gradient(self, values: Array | None) -> None: ...

    def has_new_gradient(self) -> bool:
        """Whether its gradient has been added to or replaced since `accept_gradient`."""

    def accept_gradient(self) -> None: ...


class Replica(Protocol):
    """Every list has the same order on every machine."""

    def parameters(self) -> Sequence[Parameter]: ...

    def buffers(self) -> Sequence[Variable]:
        """State that the forward pass changes, such as BatchNorm's statistics."""

    def optimizer_state(self) -> Sequence[Variable]: ...
