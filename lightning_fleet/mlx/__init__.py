"""Native MLX training loops on a fleet. Nothing here imports torch."""

from lightning_fleet.mlx.fleet import MLXFleet

__all__ = ["MLXFleet"]
