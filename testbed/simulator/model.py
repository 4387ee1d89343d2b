"""A model that remembers its data: it has a weight for each sample, which only that sample moves."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from lightning_fleet.training.replica import Array, Parameter, Staging, Variable


class Layer:
    """A `Parameter` in a numpy array."""

    is_double = False
    is_trainable = True
    dtype = np.dtype(np.float32)

    def __init__(self, name: str, values: Array) -> None:
        self.name = name
        self.size = len(values)
        self.values = values
        self.grad: Array | None = None
        self.is_new = False

    def read(self) -> Array:
        return self.values

    def write(self, values: Array) -> None:
        self.values[:] = values

    def version(self) -> object:
        return self.values.tobytes()

    def gradient(self) -> Array | None:
        return self.grad

    def sparse_rows(self) -> None:
        return None

    def set_gradient(self, values: Array | None, sparse_rows: Array | None = None) -> None:
        self.grad = values

    def scale_gradient(self, factor: float) -> None:
        if self.grad is not None:
            self.grad *= factor

    def has_new_gradient(self) -> bool:
        return self.is_new

    def accept_gradient(self) -> None:
        self.is_new = False


class Model:
    """A `Replica` whose loss is minus the mean of its batch's weights, under SGD with a rate of 1.

    Each layer has a weight for every sample, so that each fragment shows what it has taken in.
    """

    def __init__(self, samples: int, layers: int) -> None:
        self.staging = Staging()
        self.on_gradient: Callable[[Parameter], None] = lambda parameter: None
        self.weights = np.zeros((layers, samples), Layer.dtype)
        self.layers = [Layer(f"layer {index}", row) for index, row in enumerate(self.weights)]

    def parameters(self) -> Sequence[Parameter]:
        return self.layers

    def buffers(self) -> Sequence[Variable]:
        return []

    optimizer_state = buffers

    def backward(self, keys: Sequence[int], factor: float) -> None:
        for layer in self.layers:
            layer.grad = np.zeros(layer.size, layer.dtype) if layer.grad is None else layer.grad
            layer.grad[keys] -= factor / len(keys)
            layer.is_new = True
            self.on_gradient(layer)

    def step(self) -> None:
        for layer in self.layers:
            if layer.grad is not None:
                layer.values -= layer.grad
        self.zero_grad()

    def zero_grad(self) -> None:
        for layer in self.layers:
            layer.grad = None
