"""A fleet of one against plain Lightning, in turns in one process: python -m benchmarks.overhead"""

import statistics

from benchmarks import harness, room
from examples.language_model import LanguageModel

TURNS, STEPS = 10, 25
MODELS = {"The room job's model, real compute": (4, 192), "2 layers of width 64": (2, 64)}


def take_turns(index: int, layers: int, width: int) -> list[tuple[float, float]]:
    harness.keep_to_core(index)
    loader = room.train_loader()

    def step_seconds(strategy: str) -> float:
        recorder = harness.Recorder()
        harness.trainer(strategy, max_steps=STEPS, callbacks=[recorder]).fit(
            LanguageModel(layers, width), loader
        )
        return recorder.run.median_step_seconds(skip=4)

    return [(step_seconds("alone"), step_seconds("macfleet")) for _ in range(TURNS)]


def measure(name: str) -> list[str]:
    turns = harness.alone(take_turns, *MODELS[name])
    medians = [f"{statistics.median(seconds) * 1e3:.1f} ms" for seconds in zip(*turns, strict=True)]
    return [name, *medians, f"{statistics.median(ours / plain for plain, ours in turns) - 1:+.1%}"]


def main() -> None:
    harness.print_table(["A step", "Lightning", "A fleet of one", "Median difference"], map(measure, MODELS))


if __name__ == "__main__":
    main()
