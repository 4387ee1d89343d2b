"""A task on which nothing was tuned, against one machine in the same time: python -m benchmarks.fine_tune

All 22.7M parameters of all-MiniLM-L6-v2 learn which module of Python's standard library a snippet is from,
with warm-up and linear decay, on a shared 100 Mbit/s channel. The fleet runs at the learning rate that is
best for one machine, which is found on the first seed. One machine then takes as many steps as fit in the
fleet's whole `fit`, without waits, which change nothing that it learns.
"""

import argparse
import statistics
import sysconfig
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import lightning as L
import torch
import transformers
from huggingface_hub import snapshot_download
from torch.utils.data import DataLoader, TensorDataset

from benchmarks import harness, room
from testbed import Lab

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
MODULES, WINDOWS, TOKENS = 32, 400, 24  # windows of each module
BATCH_SIZE, HELD_OUT = 8, 640
RATES = (1e-4, 2e-4, 4e-4, 8e-4)
TIMED_STEPS = 12


@dataclass(frozen=True)
class Scene:
    title: str
    hosts: int
    step_seconds: float  # of stand-in compute
    longer: float  # times the fleet's time, for one machine's second run


SCENES = {
    "stand-in": Scene("4 hosts, stand-in compute", 4, 1.0, 1.75),
    "real": Scene("2 hosts, real compute on one core each", 2, 0.0, 1.25),
}


class Classifier(L.LightningModule):
    def __init__(self, folder: str, rate: float, step_seconds: float) -> None:
        super().__init__()
        self.model = transformers.AutoModelForSequenceClassification.from_pretrained(
            folder, num_labels=MODULES
        )
        self.rate, self.seconds_per_sample = rate, step_seconds / BATCH_SIZE

    def training_step(self, batch: list[torch.Tensor]) -> torch.Tensor:
        began = time.perf_counter()
        loss = self.model(batch[0], labels=batch[1]).loss
        return room.stretch(self, loss, began, self.training * self.seconds_per_sample * len(batch[0]))

    def configure_optimizers(self) -> Any:
        optimizer, steps = torch.optim.AdamW(self.parameters(), self.rate, fused=True), self.trainer.max_steps
        schedule = transformers.get_linear_schedule_with_warmup(optimizer, steps // 10, steps)
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]


@dataclass(frozen=True)
class Outcome:
    loss: float
    seconds: float  # all of `fit`
    run: harness.Run


def snippets(folder: str) -> TensorDataset:
    """From the largest modules, shuffled."""
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"), key=lambda file: -file.stat().st_size)
    texts = [file.read_text("utf-8")[:60_000] for file in files[:MODULES]]
    rows = transformers.AutoTokenizer.from_pretrained(folder)(texts, verbose=False).input_ids
    windows = [torch.tensor(row).unfold(0, TOKENS, TOKENS)[:WINDOWS] for row in rows]
    labels = torch.cat([torch.full((len(each),), label) for label, each in enumerate(windows)])
    order = torch.randperm(len(labels), generator=torch.Generator().manual_seed(0))
    return TensorDataset(torch.cat(windows)[order], labels[order])


def train(index: int, folder: str, hosts: int, waits: float, rate: float, steps: int, seed: int) -> Outcome:
    if hosts > 1 and not waits:
        harness.keep_to_core(index)
    data = snippets(folder)
    torch.manual_seed(seed)
    model, recorder = Classifier(folder, rate, waits).train(), harness.Recorder()
    options = {"max_steps": steps, "callbacks": [recorder], "gradient_clip_val": 1.0}
    trainer, began = (
        harness.trainer("macfleet" if hosts > 1 else "alone", hosts, **options),
        time.perf_counter(),
    )
    trainer.fit(model, DataLoader(TensorDataset(*data[HELD_OUT:]), BATCH_SIZE, shuffle=True))
    seconds = time.perf_counter() - began
    with torch.no_grad():
        starts = range(0, 64 if index else HELD_OUT, 64)  # only the first machine's is used
        losses = [model.eval().training_step(data[at : at + 64]) for at in starts]
    return Outcome(statistics.fmean(losses), seconds, recorder.run)


def rows(folder: str, scene: Scene, steps: int, seeds: list[int]) -> Iterator[list[object]]:
    def alone(*cases: tuple[float, float, int, int]) -> list[Outcome]:
        """Two at a time, so that the machine is as busy as under the fleet."""
        with ThreadPoolExecutor(2) as pool:
            return list(pool.map(lambda case: harness.alone(train, folder, 1, *case), cases))

    search = alone(*((0.0, rate, steps, seeds[0]) for rate in RATES))
    rate = RATES[search.index(min(search, key=lambda outcome: outcome.loss))]
    timed = alone((scene.step_seconds, rate, TIMED_STEPS, 0)) if scene.step_seconds else search
    step_seconds = statistics.median(each.run.step_seconds(skip=2) for each in timed)
    print(f"<!-- One machine at {RATES}: {', '.join(f'{each.loss:.3f}' for each in search)} -->")
    for seed in seeds:
        with Lab(scene.hosts, mbit=room.MBIT, shared=True) as lab:
            fleet = harness.on_hosts(train, lab, folder, scene.hosts, scene.step_seconds, rate, steps, seed)[
                0
            ]
        lengths = [round(factor * fleet.seconds / step_seconds) for factor in (1, scene.longer)]
        singles = alone(*((0.0, rate, length, seed) for length in lengths))
        samples = scene.hosts * step_seconds / fleet.run.step_seconds(skip=5)
        yield [
            f"{steps} steps at {rate:g}, seed {seed}: {fleet.run.plan}",
            f"{fleet.loss:.3f} in {fleet.seconds:.0f} s",
            *(f"{each.loss:.3f} in {len(each.run.times)} steps" for each in singles),
            f"{samples:.2f}x ({fleet.run.forecast[1]:g}x)",
        ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scene", choices=SCENES, default="stand-in")
    parser.add_argument("--steps", nargs="+", type=int, default=[30, 100])
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    options = parser.parse_args()
    folder = snapshot_download(MODEL, allow_patterns=["config.json", "model.safetensors", "tokenizer*"])
    scene = SCENES[options.scene]
    header = [scene.title, "The fleet", "One machine, as long", f"{scene.longer}x as long"]
    for steps in options.steps:
        harness.print_table(
            [*header, "Samples a second (forecast)"], rows(folder, scene, steps, options.seeds)
        )


if __name__ == "__main__":
    main()
