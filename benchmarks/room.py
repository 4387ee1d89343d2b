"""The room job: the reference workload, for four laptops that share a 100 Mbit/s channel.

A lab's hosts share a few cores, so waits stand in for each laptop's GPU. They are deadlines that absorb
the real compute; added on top of it, they would measure contention for the cores. They also absorb
whatever a strategy does on the training thread during the backward pass, as far as it fits.
"""

import time

import torch
from torch import nn
from torch.utils.data import DataLoader

from examples.language_model import LanguageModel, load_windows

HOSTS = 4
MBIT = 100
BATCH_SIZE = 8
SECONDS_PER_SAMPLE = 0.030
FORWARD_SHARE = 1 / 3


class RoomJob(LanguageModel):
    """The language model on stand-in compute. `seconds_per_sample` may change in mid-run; 0 adds no waits."""

    def __init__(self, seconds_per_sample: float = SECONDS_PER_SAMPLE, seed: int = 0) -> None:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            super().__init__()
        self.seconds_per_sample = seconds_per_sample

    def training_step(self, batch: list[torch.Tensor]) -> torch.Tensor:
        seconds = self.seconds_per_sample * len(batch[0])
        began = time.perf_counter()
        loss = super().training_step(batch)
        return stretch(self, loss, began, seconds)


def stretch(model: nn.Module, loss: torch.Tensor, began: float, seconds: float) -> torch.Tensor:
    """Make the forward pass that `began` and the backward pass from `loss` last `seconds` together."""
    if seconds:
        wait_until(began + FORWARD_SHARE * seconds)
        _stretch_backward(model, loss, (1 - FORWARD_SHARE) * seconds)
    return loss


def train_loader(batch_size: int = BATCH_SIZE, seed: int = 0) -> DataLoader:
    train_set, _ = load_windows()
    return DataLoader(train_set, batch_size, shuffle=True, generator=torch.Generator().manual_seed(seed))


def held_out_loader() -> DataLoader:
    _, held_out_set = load_windows()
    return DataLoader(held_out_set, 64)


@torch.no_grad()
def held_out_loss(model: LanguageModel) -> float:
    """Nats per byte on all held-out windows, on this machine alone and with no waits."""
    _, held_out_set = load_windows()
    windows = held_out_set.tensors[0].to(model.device)
    return sum(model.loss(part).item() * len(part) for part in windows.split(64)) / len(windows)


def _stretch_backward(model: nn.Module, loss: torch.Tensor, seconds: float) -> None:
    """Make the backward pass from `loss` last `seconds`, shared among the layers by their size.

    A parameter's hook runs after its gradient is computed and before any strategy can see it.
    """
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    seconds_per_value = seconds / sum(parameter.numel() for parameter in parameters)
    hooks = []
    deadline = 0.0

    def begin(_: torch.Tensor) -> None:
        nonlocal deadline
        deadline = time.perf_counter()
        hooks.extend(parameter.register_hook(hold) for parameter in parameters)
        torch.autograd.Variable._execution_engine.queue_callback(end)

    def hold(gradient: torch.Tensor) -> None:
        nonlocal deadline
        deadline += seconds_per_value * gradient.numel()
        wait_until(deadline)

    def end() -> None:
        for hook in hooks:
            hook.remove()

    loss.register_hook(begin)


def wait_until(deadline: float) -> None:
    if (remaining := deadline - time.perf_counter()) > 0:
        time.sleep(remaining)
