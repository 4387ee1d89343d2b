"""Jobs that cannot gain from pooling, against one machine: python -m benchmarks.losing

Compute is real. A job is one pass over its data, and its time is all of `fit`: forming the fleet, finding out
that it loses, and bringing the model to every machine at the end.
"""

import argparse
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from benchmarks import harness
from benchmarks.quality_tasks import Supervised
from examples.language_model import LanguageModel, load_windows
from testbed import Lab

HOSTS = 3


def small_transformer() -> tuple[Any, TensorDataset]:
    return LanguageModel(layers=2, width=64), TensorDataset(load_windows()[0].tensors[0][:72_000])


def tiny_perceptron() -> tuple[Any, TensorDataset]:
    inputs = torch.randn(720_000, 16)
    net = nn.Sequential(nn.Linear(16, 64), nn.Tanh(), nn.Linear(64, 2))
    return Supervised(net, "adam"), TensorDataset(inputs, (inputs[:, 0] > 0).long())


@dataclass(frozen=True)
class Job:
    make: Callable[[], tuple[Any, TensorDataset]]
    batch_size: int
    mbit: float | None


JOBS = {
    "Transformer of 135,000 parameters, shared 3 Mbit/s": Job(small_transformer, 8, 3),
    "Perceptron of 1,200 parameters, uncapped": Job(tiny_perceptron, 32, None),
}


def train(index: int, job: Job, strategy: str, batches: int = 1) -> tuple[float, harness.Run]:
    torch.manual_seed(0)
    (model, data), recorder = job.make(), harness.Recorder()
    trainer, began = harness.trainer(strategy, HOSTS, max_epochs=1, callbacks=[recorder]), time.perf_counter()
    trainer.fit(model, DataLoader(data, batches * job.batch_size))
    return time.perf_counter() - began, recorder.run


def measure(name: str) -> list[str]:
    job = JOBS[name]
    script, whole = (harness.alone(train, job, "alone", batches)[0] for batches in (1, HOSTS))
    with Lab(HOSTS, mbit=job.mbit, shared=job.mbit is not None) as lab:
        seconds, run = harness.on_hosts(train, lab, job, "macfleet")[0]
    times = f"{script:.1f} s", f"{whole:.1f} s", f"{seconds:.1f} s"
    solo = run.shares.count(HOSTS * job.batch_size) / len(run.shares)
    return [name, *times, f"{seconds / script:.2f}x", f"{seconds / whole:.2f}x", f"{solo:.0%}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", nargs="+", type=int, default=range(len(JOBS)), help="their places, from 0")
    header = [f"{HOSTS} hosts", "The script alone", "Alone, on the global batch", "The fleet"]
    names = [list(JOBS)[index] for index in parser.parse_args().jobs]
    harness.print_table([*header, "Of the first", "Of the second", "Steps alone"], map(measure, names))


if __name__ == "__main__":
    main()
