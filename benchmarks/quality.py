"""What each codec and each DiLoCo interval costs in learning, on a real fleet of four over loopback.

"Worth" is how many times more steps one machine needs to reach the same held-out loss.
"""

import argparse
import pickle

import torch
from torch.utils.data import DataLoader

from benchmarks import harness
from benchmarks.quality_tasks import TASKS, Task
from testbed import run_fleet

MACHINES = 4
LONGER = 4  # times the steps, for the one machine
SETTINGS = [
    *((codec, 1) for codec in ("none", "fp16", "bf16", "int8", "4bit", "2bit", "1bit", "topk")),
    *(("2bit", steps) for steps in (2, 3, 5, 10, 20)),
]


def train(index: int, pickled: bytes, strategy: str, steps: int, every: int) -> harness.Run:
    task: Task = pickle.loads(pickled)
    recorder = harness.Recorder(lambda step: step % every == 0)
    loader = DataLoader(task.train, task.batch_size, shuffle=True, generator=torch.Generator().manual_seed(0))
    harness.trainer(strategy, MACHINES, max_steps=steps, callbacks=[recorder]).fit(task.model, loader)
    return recorder.evaluate(task.model, task.held_out_loss)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--settings", nargs="+", help="such as 2bit/1 2bit/5")
    options = parser.parse_args()
    settings = [tuple(item.split("/")) for item in options.settings] if options.settings else SETTINGS
    tasks = [TASKS[name]() for name in options.tasks]
    singles = [
        harness.alone(train, pickle.dumps(task), "alone", LONGER * task.steps, task.steps // 8).smoothed()
        for task in tasks
    ]

    def cell(task: Task, single: harness.Run, codec: str, interval: object) -> str:
        env = {"MACFLEET_COMPRESSION": codec, "MACFLEET_SYNC_EVERY": interval, "MACFLEET_BALANCE": "off"}
        arguments = pickle.dumps(task), "macfleet", task.steps, task.steps
        loss = run_fleet(train, MACHINES, *arguments, env=env, timeout=harness.HOUR)[0].curve[-1][1]
        steps = single.steps_to(loss)
        worth = (
            f"{steps / task.steps:.1f}" if steps else f"> {LONGER}" if loss < single.curve[-1][1] else "< 0.2"
        )
        return f"{loss:.3f} ({worth})"

    def rows():
        pairs = list(zip(tasks, singles, strict=True))
        yield "One machine", *(f"{dict(single.curve)[task.steps]:.3f} (1.0)" for task, single in pairs)
        for codec, interval in settings:
            yield f"{codec}, H={interval}", *(cell(*pair, codec, interval) for pair in pairs)

    harness.print_table(["Held-out loss (worth)", *options.tasks], rows())


if __name__ == "__main__":
    main()
