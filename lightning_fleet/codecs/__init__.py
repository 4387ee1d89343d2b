"""Arrays to bytes and back. Each codec's module describes its payload; all are little-endian."""

import numpy as np

from lightning_fleet.codecs.base import BLOCK, Codec
from lightning_fleet.codecs.exact import Exact
from lightning_fleet.errors import SettingsError

__all__ = ["BLOCK", "NAMES", "Codec", "codec", "warm_up", "warmup_ratio"]

NAMES = ("none", "fp16", "bf16", "int8", "4bit", "2bit", "1bit", "topk")
_FIRST_RATIO = 4.0
_STEPS_PER_DOUBLING = 50


def codec(name: str, topk_ratio: float = 20.0) -> Codec:
    """The codec called `name`. Cheap: its kernels are compiled when they are first used."""
    if name == "none":
        return Exact()
    if name not in NAMES:
        raise SettingsError(f"{name!r} is not a codec. Give one of {', '.join(NAMES)}.")

    # These import numba, which a job that compresses nothing should not wait for.
    from lightning_fleet.codecs import halves, int8, rotated, topk

    match name:
        case "fp16":
            return halves.Fp16()
        case "bf16":
            return halves.Bf16()
        case "int8":
            return int8.Int8()
        case "topk":
            return topk.TopK(topk_ratio)
        case _:
            return rotated.Rotated(int(name.removesuffix("bit")))


def warmup_ratio(target: float, step: int) -> float:
    """Top-k's ratio at an optimizer step: 4x while gradients change fastest, doubling up to `target`."""
    doublings = min(step // _STEPS_PER_DOUBLING, 64)
    return min(target, _FIRST_RATIO * 2.0**doublings)


def warm_up(codec: Codec) -> None:
    """Compile the codec's kernels, or load them from the cache, so that no step has to wait for it."""
    values = np.ones(BLOCK, np.float32)
    codec.decode(codec.encode(values), values)
