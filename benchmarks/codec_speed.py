"""Speed, true ratio and error of every codec on one core: python -m benchmarks.codec_speed

Speeds are float32 bytes a second, and a share of np.copyto's speed on the same array. The copy and
the codec take turns, and each keeps its best time, so that other load affects both alike.
"""

import argparse
import time
from collections.abc import Callable

import numpy as np

from lightning_fleet import codecs
from lightning_fleet.codecs.base import Floats

TARGET = 0.4  # Of a copy's speed, for 2bit on the large array.
LARGE, CACHED = 2**24, 2**16


def best_seconds(actions: list[Callable[[], object]], rounds: int) -> list[float]:
    best = [float("inf")] * len(actions)
    for _ in range(rounds):
        for index, action in enumerate(actions):
            start = time.perf_counter()
            action()
            best[index] = min(best[index], time.perf_counter() - start)
    return best


def measure(codec: codecs.Codec, values: Floats, rounds: int) -> list[float]:
    """Print one row, and return the speeds of encode, decode and add as shares of a copy's."""
    payload, out = codec.encode(values, seed=1), np.empty_like(values)
    codec.decode(payload, out)
    error = np.sqrt(np.square(out - values).sum() / np.square(values).sum())
    copy, *times = best_seconds(
        [
            lambda: np.copyto(out, values),
            lambda: codec.encode(values, seed=1),
            lambda: codec.decode(payload, out),
            lambda: codec.decode(payload, out, weight=0.25, add=True),
        ],
        rounds,
    )
    speeds = "".join(f"{values.nbytes / seconds / 1e9:9.1f} {copy / seconds:4.0%}" for seconds in times)
    ratio = values.nbytes / len(payload)
    print(f"{codec.name:6}{ratio:7.2f}x{error:9.2g}{values.nbytes / copy / 1e9:11.1f}{speeds}")
    return [copy / seconds for seconds in times]


def table(title: str, names: list[str], values: Floats, rounds: int) -> dict[str, list[float]]:
    print(f"\n{title}, {values.nbytes / 2**20:g} MiB")
    print(f"{'codec':6}{'ratio':>8}{'error':>9}{'copy GB/s':>11}{'encode':>14}{'decode':>14}{'add':>14}")
    return {name: measure(codecs.codec(name), values, rounds) for name in names}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--codec", action="append", choices=codecs.NAMES, help="repeatable; default: all")
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()
    names = options.codec or list(codecs.NAMES)

    print("Seconds to compile or load (set NUMBA_CACHE_DIR to an empty folder to compile):")
    for name in names:
        start = time.perf_counter()
        codecs.warm_up(codecs.codec(name))
        print(f"  {name:6}{time.perf_counter() - start:5.2f}")

    random = np.random.default_rng(0)
    values = random.standard_normal(LARGE, np.float32)
    large = table("Gaussian", names, values, options.rounds)
    table("Gaussian, in cache", names, values[:CACHED], 20 * options.rounds)
    if "2bit" in names:
        for title, width, share in (("Rows of 192", 192, 0.9), ("Values", 1, 0.02), ("Values", 1, 0.5)):
            kept = np.repeat(random.random(LARGE // width + 1, np.float32) >= share, width)[:LARGE]
            table(f"{title}, {share:.0%} of them zero", ["2bit"], values * kept, options.rounds)
        encode, decode, _ = large["2bit"]
        verdict = "met" if min(encode, decode) >= TARGET else "missed"
        print(f"\n2bit encodes at {encode:.0%} and decodes at {decode:.0%} of a copy: {TARGET:.0%} {verdict}")


if __name__ == "__main__":
    main()
