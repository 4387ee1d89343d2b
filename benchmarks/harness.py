"""What the benchmarks share: running a job on a lab's hosts under any strategy, and printing a table."""

import logging
import os
import re
import statistics
import time
import warnings
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain, pairwise
from pathlib import Path
from typing import Any

import lightning as L
import torch
from lightning.pytorch.strategies import DDPStrategy
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook

from lightning_fleet.utils.terminal import recent_messages
from testbed import Lab, run_fleet

HOUR = 3600.0
_FORECAST = re.compile(r"Expect to learn ([\d.]+)x .*? on ([\d.]+)x its samples")


class Local(list[Any]):
    """What one machine saw in its steps. The fleet joins only plain lists."""


@dataclass
class Run:
    """One machine's record. Times are from the first step's start, with evaluation left out."""

    times: list[float] = field(default_factory=Local)
    processor_times: list[float] = field(default_factory=Local)  # of all the process's threads
    shares: list[int] = field(default_factory=Local)
    curve: list[tuple[int, float]] = field(default_factory=list)  # steps done, held-out loss
    plan: str = ""
    forecast: tuple[float, ...] = ()  # the last: of learning, and of samples a second

    def step_seconds(self, skip: int = 0) -> float:
        return (self.times[-1] - self.times[skip]) / (len(self.times) - 1 - skip)

    def processor_step_seconds(self, skip: int = 0) -> float:
        return replace(self, times=self.processor_times).step_seconds(skip)

    def median_step_seconds(self, skip: int = 0) -> float:
        return statistics.median(after - before for before, after in pairwise(self.times[skip:]))

    def steps_to(self, loss: float) -> float | None:
        """Where the curve first falls to `loss`, between two evaluations."""
        for (step, above), (next_step, below) in pairwise(self.curve):
            if below <= loss < above:
                return step + (next_step - step) * (above - loss) / (above - below)
        return None

    def seconds_at(self, steps: float) -> float:
        return self.times[round(steps) - 1]

    def smoothed(self) -> "Run":
        """A constant rate leaves the curve noisy, and a lucky dip must not count as having arrived."""
        curve = []
        for index, (step, _) in enumerate(self.curve):
            reach = min(2, index, len(self.curve) - 1 - index)
            near = self.curve[index - reach : index + reach + 1]
            curve.append((step, statistics.fmean(loss for _, loss in near)))
        return replace(self, curve=curve)


class Recorder(L.Callback):
    """Keeps copies of the weights and evaluates them afterwards, so that evaluation disturbs no timing.

    Under DiLoCo it evaluates the mean of the machines' copies, which is what a save at that step would hold.
    """

    def __init__(self, keep: Callable[[int], bool] = lambda step: False) -> None:
        self.run, self._weights, self._keep, self.began = Run(), {}, keep, 0.0

    def on_train_batch_start(self, trainer: L.Trainer, module: Any, batch: Any, batch_idx: int) -> None:
        self.began = self.began or time.perf_counter()
        self.run.shares.append(len(next(iter(batch.values() if isinstance(batch, dict) else batch))))

    def on_train_batch_end(self, trainer: L.Trainer, module: Any, *_: Any) -> None:
        self.run.times.append(time.perf_counter() - self.began)
        self.run.processor_times.append(time.process_time())
        manager = getattr(getattr(trainer.strategy, "call", None), "manager", None)
        self.run.plan = str(manager.plan) if manager else ""
        if self._keep(trainer.global_step):
            self._weights[trainer.global_step] = _copy(module)

    def on_train_end(self, *_: Any) -> None:
        for found in _FORECAST.findall(" ".join(text for *_, text in recent_messages())):
            self.run.forecast = tuple(map(float, found))

    def evaluate(self, module: Any, loss: Callable[[Any], float]) -> Run:
        """On every machine. Rank 0 gets the curve, whose last point is the model that `fit` returned."""
        trainer, parent = module.trainer, Path.cwd().parent  # beside which the other machines work
        if trainer.world_size > 1:
            torch.save(self._weights, "weights.pt")
            trainer.strategy.barrier()
        if not trainer.is_global_zero:
            return self.run
        everyone = [
            self._weights,
            *map(torch.load, set(parent.glob("*/weights.pt")) - {Path("weights.pt").resolve()}),
        ]
        copies = {step: [each[step] for each in everyone if step in each] for step in self._weights}
        for step, machines in sorted((copies | {len(self.run.times): [_copy(module)]}).items()):
            for name, tensor in _tensors(module):
                tensor.data.copy_(sum(each[name] for each in machines) / len(machines))
            self.run.curve.append((step, loss(module.eval())))
        return self.run


def _tensors(module: nn.Module) -> Iterable[tuple[str, torch.Tensor]]:
    """Not by `state_dict`, which would stop the fleet to make its model whole."""
    return chain(module.named_parameters(), module.named_buffers())


def _copy(module: nn.Module) -> dict[str, torch.Tensor]:
    return {name: each.detach().clone() for name, each in _tensors(module)}


class HookedDDP(DDPStrategy):
    """Lightning registers a communication hook only on CUDA, and silently leaves it out elsewhere."""

    def _register_ddp_hooks(self) -> None:
        self.model.register_comm_hook(self._ddp_comm_state, self._ddp_comm_hook)


def _power_sgd() -> DDPStrategy:
    state = powerSGD_hook.PowerSGDState(None, matrix_approximation_rank=4, start_powerSGD_iter=2)
    # The hook crashes on Gloo with more than one bucket.
    return HookedDDP(ddp_comm_state=state, ddp_comm_hook=powerSGD_hook.powerSGD_hook, bucket_cap_mb=1000)


STRATEGIES: dict[str, Callable[[], Any]] = {
    "alone": lambda: "auto",
    "macfleet": lambda: "macfleet",
    "ddp": DDPStrategy,
    "ddp+fp16": lambda: HookedDDP(ddp_comm_hook=default_hooks.fp16_compress_hook),
    "ddp+powersgd": _power_sgd,
}


def trainer(strategy: str, hosts: int = 1, **options: Any) -> L.Trainer:
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    warnings.simplefilter("ignore")
    quiet = dict.fromkeys(
        ["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False
    )
    place = {"accelerator": "cpu", "devices": 1, "num_nodes": 1 if strategy == "alone" else hosts}
    return L.Trainer(**{"strategy": STRATEGIES[strategy](), **place, **quiet, **options})


def on_hosts(
    function: Callable[..., Any], lab: Lab, *arguments: Any, env: dict[str, Any] | None = None
) -> list[Any]:
    """`function(index, *arguments)` on every host, with what DDP needs to find the others too."""
    environments = [
        {"MASTER_ADDR": lab.hosts[0].address, "MASTER_PORT": 29500, "NODE_RANK": index, "LOCAL_RANK": 0}
        | {"GLOO_SOCKET_IFNAME": host.interfaces[0].name, **(env or {})}
        for index, host in enumerate(lab.hosts)
    ]
    return run_fleet(function, len(lab.hosts), *arguments, env=environments, lab=lab, timeout=HOUR)


def keep_to_core(index: int) -> None:
    """For real compute: a host gets one core, for its network threads too."""
    cores = sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, {cores[index % len(cores)]})


def alone(function: Callable[..., Any], *arguments: Any) -> Any:
    return run_fleet(function, 1, *arguments, timeout=HOUR)[0]


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Markdown, a row at a time as the results come."""
    print("\n| " + " | ".join(header) + " |\n" + "|---" * len(header) + "|", flush=True)
    for row in rows:
        print("| " + " | ".join(map(str, row)) + " |", flush=True)
