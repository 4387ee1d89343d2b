"""Python objects between members, who trust each other. Tensors arrive on the CPU."""

from __future__ import annotations

import io
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np
import torch

from lightning_fleet.net import Buffer
from lightning_fleet.training.rounds import Rounds

T = TypeVar("T")


def dump(value: object) -> Buffer:
    file = io.BytesIO()
    torch.save(value, file)
    return file.getbuffer()


def load(data: Buffer) -> Any:
    return torch.load(io.BytesIO(np.frombuffer(data, np.uint8).data), map_location="cpu", weights_only=False)


def gather(rounds: Rounds, label: str, value: T) -> list[T]:
    return [load(note) for note in rounds.exchange(label, dump(value))]


def broadcast(rounds: Rounds, label: str, make: Callable[[], T], source: int = 0) -> T:
    value: T = load(rounds.broadcast(label, lambda: dump(make()), source).results[0])
    return value
