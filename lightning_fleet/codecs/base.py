"""What a codec is, and the checks that stand between callers and the unchecked kernels."""

from abc import ABC, abstractmethod
from typing import Any, Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray

from lightning_fleet.errors import ProtocolError

BLOCK = 256

Bytes: TypeAlias = NDArray[np.uint8]
Floats: TypeAlias = NDArray[np.floating[Any]]


class Codec(Protocol):
    """A pure function from an array to bytes and back. Any thread may use it at any time.

    Every machine decodes a payload to the same bits. Zeros stay zeros, and an array with a
    non-finite value decodes to one with a non-finite value.
    """

    name: str
    bits: float
    """Expected wire bits per float32 value, scales and indices included."""
    needs_feedback: bool
    """Whether the codec is biased, so that the caller must keep a residual."""

    def encode(self, values: Floats, seed: int = 0) -> Bytes:
        """A new payload for the flat, contiguous `values`. It carries its seed, modulo 2**64."""

    def decode(self, payload: Bytes, out: Floats, *, weight: float = 1.0, add: bool = False) -> None:
        """Set `out` to `weight` times the payload's values, or add them to it.

        Raises ProtocolError, leaving `out` undefined, unless the payload holds `len(out)` values.
        """


class Lossy(ABC):
    """The base of the compiled codecs, which take float32."""

    name: str
    bits: float
    needs_feedback = False

    def encode(self, values: Floats, seed: int = 0) -> Bytes:
        require_flat(values, np.float32)
        return self._encode(values, int(seed) % 2**64)

    def decode(self, payload: Bytes, out: Floats, *, weight: float = 1.0, add: bool = False) -> None:
        require_flat(payload, np.uint8)
        require_flat(out, np.float32)
        if not out.flags.writeable:
            raise ValueError("Cannot decode into a read-only array. Pass a writable one.")
        if not self._decode(payload, out, float(weight), bool(add)):
            raise malformed(self.name, payload, out)

    @abstractmethod
    def _encode(self, values: Floats, seed: int) -> Bytes: ...

    @abstractmethod
    def _decode(self, payload: Bytes, out: Floats, weight: float, add: bool) -> bool:
        """Decode, and say whether the payload was well formed."""


def require_flat(array: NDArray[Any], *dtypes: type[np.generic]) -> None:
    if array.dtype not in dtypes or array.ndim != 1 or not array.flags.c_contiguous:
        raise ValueError(
            f"A codec cannot use this {array.dtype} array of shape {array.shape}. "
            f"Pass a flat, contiguous array of {' or '.join(dtype.__name__ for dtype in dtypes)}."
        )


def malformed(name: str, payload: Bytes, out: Floats) -> ProtocolError:
    return ProtocolError(
        f"A payload of {len(payload)} bytes is not {len(out)} values with compression={name!r}. "
        "Run the same version of lightning-fleet, with the same model, on every machine."
    )
