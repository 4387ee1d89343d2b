"""Keeps discovery's random delays out of the script's random stream.

zeroconf draws them from Python's global generator whenever a packet arrives, so two machines would shuffle
differently even after the same `random.seed`. Its compiled modules hold that generator's own methods,
which leaves only the generator to change.
"""

from __future__ import annotations

import functools
import random
import secrets
import threading

_NETWORK_THREAD = "macfleet-net"


@functools.cache
def protect_global_random() -> None:
    generator = vars(random)["_inst"]
    stock = generator._randbelow

    def below(bound: int) -> int:
        is_ours = threading.current_thread().name == _NETWORK_THREAD
        return secrets.randbelow(bound) if is_ours else int(stock(bound))

    generator._randbelow = below
