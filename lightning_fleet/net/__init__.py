"""Authenticated, resumable links to every process that has the code."""

from lightning_fleet.net.types import MAX_MESSAGE_BYTES, Buffer, Bytes, PeerId

__all__ = ["MAX_MESSAGE_BYTES", "Buffer", "Bytes", "PeerId"]
