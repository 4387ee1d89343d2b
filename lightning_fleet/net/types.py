"""The names that the layers above use for peers and payloads."""

from typing import Literal, TypeAlias

import numpy as np
from numpy.typing import NDArray

PeerId: TypeAlias = str
"""A short hash of a process's throw-away certificate."""

Bytes: TypeAlias = NDArray[np.uint8]
"""A received payload: fresh, writable, aligned to 16 bytes and owned by the receiver."""

Buffer: TypeAlias = bytes | bytearray | memoryview | Bytes

MAX_MESSAGE_BYTES = 16 << 20
MAX_SIGNAL_BYTES = 64 << 10

Address: TypeAlias = tuple[str, int]
"""An IP address and a port."""

Lane: TypeAlias = Literal["control", "data"]
"""Each peer has two connections, so that signals never queue behind bulk data."""
