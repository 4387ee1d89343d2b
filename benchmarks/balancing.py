"""Three unequal machines, of which the fastest later slows down: python -m benchmarks.balancing

Compute is a stand-in: a wait for each sample. The ideal rate is the sum of the machines' own rates.
"""

import argparse
import time
from dataclasses import dataclass, field
from typing import Any

import lightning as L
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from benchmarks import harness
from benchmarks.room import wait_until
from testbed import Lab

BATCH_SIZE = 32
FASTEST_SECONDS_PER_SAMPLE = 0.004
SETTLING_STEPS, MEASURED_STEPS = 30, 10
PHASE_STEPS = SETTLING_STEPS + MEASURED_STEPS
UNEQUAL = ((1, 0.5, 0.25), (0.25, 0.5, 0.25))
EQUAL = ((0.5, 0.5, 0.5),)


@dataclass(frozen=True)
class Case:
    phases: tuple[tuple[float, ...], ...] = UNEQUAL  # each machine's speed
    strategy: str = "macfleet"
    workers: int = 0
    env: dict[str, object] = field(default_factory=dict)


CASES = {
    "Lightning DDP": Case(UNEQUAL[:1], strategy="ddp"),
    "default": Case(),
    "DiLoCo, H=5": Case(env={"MACFLEET_SYNC_EVERY": 5}),
    "two loader workers": Case(workers=2),
    "equal machines": Case(EQUAL),
    "equal machines, balance off": Case(EQUAL, env={"MACFLEET_BALANCE": "off"}),
}


class Model(L.LightningModule):
    def __init__(self, speeds: list[float]) -> None:
        super().__init__()
        self.net = nn.Sequential(nn.Linear(16, 128), nn.Tanh(), nn.Linear(128, 1))
        self.speeds = speeds

    def training_step(self, batch: list[torch.Tensor]) -> torch.Tensor:
        speed = self.speeds[self.global_step // PHASE_STEPS]
        deadline = time.perf_counter() + len(batch[0]) * FASTEST_SECONDS_PER_SAMPLE / speed
        loss = nn.functional.mse_loss(self.net(batch[0]), batch[0][:, :1].sin())
        wait_until(deadline)
        return loss

    def configure_optimizers(self) -> Any:
        return torch.optim.SGD(self.parameters(), 0.01)


def train(index: int, case: Case) -> harness.Run:
    torch.manual_seed(0)
    recorder, steps = harness.Recorder(), PHASE_STEPS * len(case.phases)
    loader = DataLoader(TensorDataset(torch.randn(20_000, 16)), BATCH_SIZE, num_workers=case.workers)
    trainer = harness.trainer(case.strategy, 3, max_steps=steps, callbacks=[recorder])
    trainer.fit(Model([speeds[index] for speeds in case.phases]), loader)
    return recorder.run


def measure(name: str) -> list[str]:
    case, cells = CASES[name], ["-", "-"]
    with Lab(3, mbit=1000) as lab:
        runs = harness.on_hosts(train, lab, case, env=case.env)
    for phase, speeds in enumerate(case.phases):
        last = (phase + 1) * PHASE_STEPS - 1
        seconds = max(run.times[last] - run.times[last - MEASURED_STEPS] for run in runs) / MEASURED_STEPS
        ideal = 3 * BATCH_SIZE * FASTEST_SECONDS_PER_SAMPLE / sum(speeds)
        cells[phase] = f"{ideal / seconds:.0%} ({'/'.join(str(run.shares[last]) for run in runs)})"
    return [name, *cells, str(max(len(set(run.shares)) for run in runs))]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    header = ["Of the ideal rate (shares)", "Steps 31-40", "31-40 after the slowdown", "Most batch shapes"]
    harness.print_table(header, map(measure, parser.parse_args().cases))


if __name__ == "__main__":
    main()
