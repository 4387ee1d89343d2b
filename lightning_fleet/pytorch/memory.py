"""How many samples a device can hold, from what a forward pass keeps for the backward pass."""

from __future__ import annotations

import psutil
import torch

_MEASURED_STEPS = 3
_HEADROOM = 3.0  # the backward pass needs as much again, and other programs need some too


class Capacity:
    def __init__(self, device: torch.device) -> None:
        self.samples: int | None = None
        self._device = device
        self._steps = 0
        self._before = 0

    def before_forward(self) -> None:
        if self._steps < _MEASURED_STEPS:
            self._before = _used(self._device)

    def after_forward(self, count: int) -> None:
        if self._steps >= _MEASURED_STEPS or not count:
            return
        self._steps += 1
        each = max(1, _used(self._device) - self._before) / count
        fits = count + int(free_bytes(self._device) / _HEADROOM / each)
        self.samples = min(fits, self.samples or fits)


def best_device() -> torch.device:
    return torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")


def _used(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.memory_allocated(device)
    if device.type == "mps":
        return torch.mps.current_allocated_memory()
    return psutil.Process().memory_info().rss


def free_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    available = psutil.virtual_memory().available
    if device.type == "mps":
        return max(0, min(available, torch.mps.recommended_max_memory() - _used(device)))
    return available
