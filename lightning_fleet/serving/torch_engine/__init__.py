"""Models from transformers, split over our own links."""

from lightning_fleet.serving.torch_engine.parallel import build_shard
from lightning_fleet.serving.torch_engine.skeleton import skeleton

__all__ = ["build_shard", "skeleton"]
