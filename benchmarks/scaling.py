"""Bytes, time and memory as the fleet and the model grow: python -m benchmarks.scaling

Except in the whole run, which is the room job's, the model does next to no arithmetic, so a step is mostly
synchronisation. Links are uncapped.
"""

import argparse
import resource
import tracemalloc
from collections.abc import Iterator
from typing import Any

import lightning as L
import psutil
import torch
from lightning.pytorch.callbacks import LambdaCallback
from torch import nn
from torch.utils.data import DataLoader

from benchmarks import harness, room
from lightning_fleet import codecs
from lightning_fleet.training.sync.buckets import SMALL_TENSOR
from lightning_fleet.training.tuning.plan import bits_for
from testbed import Lab

TENSOR_VALUES = 1_000_000
WARM_STEPS, MEASURED_STEPS, LONG_STEPS = 2, 3, 300
MEMORY_MILLIONS = 200


class Weights(L.LightningModule):
    def __init__(self, millions: int) -> None:
        super().__init__()
        pattern = torch.randn(TENSOR_VALUES, generator=torch.Generator().manual_seed(0))
        self.weights = nn.ParameterList(pattern.clone() for _ in range(millions))
        self.sent = harness.Local()

    def on_train_batch_start(self, *_: Any) -> None:
        self.sent.append(psutil.net_io_counters().bytes_sent)

    def training_step(self, batch: Any) -> torch.Tensor:
        direction = torch.randn(TENSOR_VALUES)
        return torch.stack([weight.dot(direction) for weight in self.weights]).sum()

    def configure_optimizers(self) -> Any:
        return torch.optim.SGD(self.parameters(), 1e-3)


def train(index: int, strategy: str, millions: int, steps: int) -> tuple[float, float, int]:
    """A step's seconds and bytes by the interface's counter, and the peak of resident memory."""
    model, recorder = Weights(millions), harness.Recorder()
    trainer = harness.trainer(strategy, max_steps=steps, callbacks=[recorder])
    trainer.fit(model, DataLoader([[0.0]] * 10_000, 2))
    sent = (model.sent[-1] - model.sent[WARM_STEPS - 1]) / (steps - WARM_STEPS)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    return recorder.run.median_step_seconds(WARM_STEPS - 1), sent, peak


def fixed(codec: str, every: int = 1) -> dict[str, object]:
    return {"MACFLEET_COMPRESSION": codec, "MACFLEET_SYNC_EVERY": every, "MACFLEET_BALANCE": "off"}


def fleet(members: int, millions: int, codec: str) -> tuple[float, float]:
    with Lab(members) as lab:
        runs = harness.on_hosts(
            train, lab, "macfleet", millions, WARM_STEPS + MEASURED_STEPS, env=fixed(codec)
        )
    return max(seconds for seconds, _, _ in runs), sum(sent for _, sent, _ in runs) / members


def by_members() -> Iterator[list[object]]:
    for members in (2, 4, 8, 16):
        cells = []
        for codec in ("none", "2bit"):
            payload = len(codecs.codec(codec).encode(torch.randn(4 * TENSOR_VALUES).numpy(), 0))
            sent = fleet(members, 4, codec)[1]
            cells.append(f"{sent / 1e6:.2f} MB ({sent / (payload * 2 * (members - 1) / members):.2f}x)")
        yield [members, *cells]


def send(index: int) -> float:
    """How many times fewer bytes than float32 this machine has sent, with all that is not gradients."""
    model, ratios = room.RoomJob(0), harness.Local()

    def note(trainer: L.Trainer, *_: Any) -> None:
        ratios.append(trainer.strategy.call.manager.scalars()["fleet/compression_ratio"])

    trainer = harness.trainer("macfleet", max_steps=LONG_STEPS, callbacks=[LambdaCallback(on_train_end=note)])
    trainer.fit(model, room.train_loader(1))
    return ratios[0]


def whole_run() -> Iterator[list[object]]:
    sizes = [each.numel() for each in room.RoomJob().parameters()]
    bits = sum(size * (16 if size < SMALL_TENSOR else bits_for("2bit")) for size in sizes)
    with Lab(3) as lab:
        ratios = harness.on_hosts(send, lab, env={"MACFLEET_COMPRESSION": "2bit"})
    yield [f"{ratio:.1f}x" for ratio in (32 / bits_for("2bit"), 32 * sum(sizes) / bits, min(ratios))]


def by_size() -> Iterator[list[object]]:
    for millions in (1, 10, 100, 500):
        seconds = fleet(2, millions, "2bit")[0]
        yield [f"{millions}M", f"{seconds:.3f} s", f"{seconds / millions * 1e3:.1f} ms"]


def trace(index: int, strategy: str, steps: int) -> tuple[int, int]:
    """The peaks of numpy's arrays, which is what we allocate, and of resident memory."""
    tracemalloc.start()
    resident = train(index, strategy, MEMORY_MILLIONS, steps)[2]
    return tracemalloc.get_traced_memory()[1], resident


def memory() -> Iterator[list[object]]:
    plain, gradients = harness.alone(trace, "alone", 5), 4 * MEMORY_MILLIONS * TENSOR_VALUES
    for name, codec, every in (("Exact", "none", 1), ("2bit", "2bit", 1), ("DiLoCo, 2bit", "2bit", 2)):
        with Lab(2) as lab:
            peaks = zip(
                *harness.on_hosts(trace, lab, "macfleet", 2 * every + 1, env=fixed(codec, every)), strict=True
            )
        yield [
            name,
            *(f"{(max(ours) - base) / gradients:.2f}x" for ours, base in zip(peaks, plain, strict=True)),
        ]


TABLES = {
    "members": (["Members, 4M parameters", "Exact, sent in a step (of 2(N-1)/N)", "2bit"], by_members),
    "run": (["Fewer bytes: 2bit", "With small tensors in 16 bits", f"Sent in {LONG_STEPS} steps"], whole_run),
    "size": (["Parameters, 2 members, 2bit", "A step", "For each million"], by_size),
    "memory": (
        [f"{MEMORY_MILLIONS}M parameters, 2 members", "Arrays, of the gradients", "Resident memory"],
        memory,
    ),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tables", nargs="+", choices=TABLES, default=list(TABLES))
    for header, rows in map(TABLES.get, parser.parse_args().tables):
        harness.print_table(header, rows())


if __name__ == "__main__":
    main()
