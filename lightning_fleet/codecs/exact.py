"""The codec `none`. Its payload is the array's own bytes, float32 or float64."""

import numpy as np

from lightning_fleet.codecs.base import Bytes, Floats, malformed, require_flat


class Exact:
    """The codec that does not compress."""

    name = "none"
    bits = 32.0
    needs_feedback = False

    def encode(self, values: Floats, seed: int = 0) -> Bytes:
        require_flat(values, np.float32, np.float64)
        return values.copy().view(np.uint8)

    def decode(self, payload: Bytes, out: Floats, *, weight: float = 1.0, add: bool = False) -> None:
        require_flat(payload, np.uint8)
        require_flat(out, np.float32, np.float64)
        if len(payload) != out.nbytes:
            raise malformed(self.name, payload, out)
        values = payload.view(out.dtype)
        # Overflowed gradients are routine under mixed precision, and the optimizer's business.
        with np.errstate(all="ignore"):
            if add:
                out += values if weight == 1 else values * out.dtype.type(weight)
            else:
                np.multiply(values, out.dtype.type(weight), out=out)
