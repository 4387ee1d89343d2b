"""The headline: time to the held-out loss that one machine reaches in 1,800 steps.

    python -m benchmarks.time_to_loss [--seeds 0 1 2] [--plot docs/time_to_loss.png]

The fleet runs from start to end. Waits and links do not change what one machine or exact DDP learns in a
step, so their curves come from runs without waits, and their step times from short runs with them. Weights
are kept and evaluated afterwards, and curves are smoothed over five evaluations.

Stand-in compute holds only while the cores have room for all hosts' real arithmetic. On a processor that is
F times too slow for that, `--dilation F` makes the waits F times longer and the links F times slower.
"""

import argparse
import itertools
import statistics
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace

from matplotlib.figure import Figure

from benchmarks import harness, room
from testbed import Lab

TARGET_STEPS, SINGLE_STEPS, EXACT_STEPS = 1800, 1950, 700
SKIPPED_STEPS = 3


@dataclass(frozen=True)
class Contender:
    strategy: str
    steps: int
    every: int = 0  # steps between evaluations
    seed: int = 0


@dataclass(frozen=True)
class Scene:
    title: str
    hosts: int
    mbit: float
    shared: bool
    seconds_per_sample: float
    fleet: Contender
    ddp_steps: int = 0  # to time; DDP takes the exact curve

    def dilated(self, factor: float) -> "Scene":
        if factor == 1:
            return self
        return replace(
            self,
            title=f"{self.title}, dilated {factor:g}x",
            mbit=self.mbit / factor,
            seconds_per_sample=self.seconds_per_sample * factor,
        )


SCENES = {
    "wifi": Scene(
        "4 hosts, shared 100 Mbit/s, stand-in compute", 4, 100, True, room.SECONDS_PER_SAMPLE,
        Contender("macfleet", 750, 50), 6,
    ),
    "switched": Scene(
        "4 hosts, switched 1 Gbit/s, stand-in compute", 4, 1000, False, room.SECONDS_PER_SAMPLE,
        Contender("macfleet", 700, 50), 20,
    ),
    "real": Scene(
        "2 hosts, shared 100 Mbit/s, real compute on one core each", 2, 100, True, 0.0,
        Contender("macfleet", 1300, 100),
    ),
}  # fmt: skip


def train(index: int, who: Contender, hosts: int, seconds_per_sample: float, batches: int = 1) -> harness.Run:
    if not seconds_per_sample and hosts > 1:
        harness.keep_to_core(index)
    model = room.RoomJob(seconds_per_sample, who.seed)
    recorder = harness.Recorder(lambda step: who.every > 0 and step % who.every == 0)
    trainer = harness.trainer(who.strategy, hosts, max_steps=who.steps, callbacks=[recorder])
    trainer.fit(model, room.train_loader(batches * room.BATCH_SIZE, who.seed))
    return recorder.evaluate(model, room.held_out_loss).smoothed() if who.every else recorder.run


def paced(curve: harness.Run, *timed: harness.Run) -> harness.Run:
    """One run's learning at another's speed."""
    seconds = statistics.fmean(run.step_seconds(SKIPPED_STEPS) for run in timed)
    times = [seconds * (step + 1) for step in range(len(curve.times))]
    return replace(curve, times=times, processor_times=timed[0].processor_times)


def race(scene: Scene, seed: int, single: harness.Run, exact: harness.Run | None) -> dict[str, harness.Run]:
    def time_alone() -> harness.Run:
        return harness.alone(
            train, Contender("alone", 15 if scene.seconds_per_sample else 200), 1, scene.seconds_per_sample
        )

    def on_hosts(who: Contender) -> harness.Run:
        with Lab(scene.hosts, mbit=scene.mbit, shared=scene.shared) as lab:
            return harness.on_hosts(train, lab, who, scene.hosts, scene.seconds_per_sample)[0]

    before, runs = time_alone(), {"macfleet": on_hosts(replace(scene.fleet, seed=seed))}
    if exact and scene.ddp_steps:
        runs["DDP"] = paced(exact, on_hosts(Contender("ddp", scene.ddp_steps)))
    return {"One machine": paced(single, before, time_alone()), **runs}  # a processor's speed drifts


def rows(runs: dict[str, harness.Run]) -> Iterator[list[str]]:
    single = runs["One machine"]
    for name, run in runs.items():
        # One that never got there is judged at the best loss that it did reach.
        loss = max(dict(single.curve)[TARGET_STEPS], min(loss for _, loss in run.curve))
        steps = run.steps_to(loss)
        seconds = run.seconds_at(steps)
        yield [
            f"{name}: {run.plan}" if run.plan else name,
            f"{seconds / steps:.3f} s",
            f"{run.processor_step_seconds(SKIPPED_STEPS) * 1e3:.0f} ms",
            f"{loss:.3f}",
            f"{steps:,.0f}",
            f"{seconds:,.0f} s",
            f"{single.seconds_at(single.steps_to(loss)) / seconds:.2f}x",
            f"{run.forecast[0]:g}x" if run.forecast else "",
        ]


def plot(races: dict[str, dict[str, harness.Run]], path: str) -> None:
    figure = Figure(figsize=(4.6 * len(races), 3.6), layout="constrained")
    for axes, (title, runs) in zip(
        figure.subplots(1, len(races), squeeze=False)[0], races.items(), strict=True
    ):
        for name, run in runs.items():
            points = [(run.seconds_at(step), loss) for step, loss in run.curve]
            axes.plot(*zip(*points, strict=True), label=name, linewidth=2.5 if name == "macfleet" else 1.2)
        axes.axhline(dict(runs["One machine"].curve)[TARGET_STEPS], color="grey", linestyle=":")
        axes.set(xlim=(0, runs["One machine"].times[-1]), xlabel="Seconds", ylabel="Held-out loss")
        axes.set_title(f"{title}\n(emulated links)", fontsize=9)
        axes.legend(fontsize=8)
    figure.savefig(path, dpi=90)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scenes", nargs="+", choices=SCENES, default=list(SCENES))
    parser.add_argument(
        "--seeds", nargs="+", type=int, default=[0], help="only the first has DDP and real compute"
    )
    parser.add_argument("--dilation", type=float, default=1.0, help="how much to slow waits and links")
    parser.add_argument("--plot", help="a PNG file to write")
    options = parser.parse_args()
    first, races = options.seeds[0], {}
    with ThreadPoolExecutor() as pool:  # untimed, so they may share the machine

        def learn(steps: int, every: int, seed: int, batches: int = 1) -> Future[harness.Run]:
            return pool.submit(harness.alone, train, Contender("alone", steps, every, seed), 1, 0.0, batches)

        exact = learn(EXACT_STEPS, 50, first, room.HOSTS)
        singles = {seed: learn(SINGLE_STEPS, 75, seed) for seed in options.seeds}
    for seed, name in itertools.product(options.seeds, options.scenes):
        scene = SCENES[name].dilated(options.dilation)
        if seed != first and not scene.seconds_per_sample:
            continue
        runs = race(scene, seed, singles[seed].result(), exact.result() if seed == first else None)
        header = ["A step", "Its processor time", "Loss", "Steps", "Time", "Sooner", "Forecast"]
        harness.print_table([f"{scene.title}, seed {seed}", *header], rows(runs))
        races.setdefault(scene.title, runs)
    if options.plot:
        plot(races, options.plot)


if __name__ == "__main__":
    main()
