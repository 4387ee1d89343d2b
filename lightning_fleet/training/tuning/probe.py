"""Measuring the network as training will load it: with every machine sending at once."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Sequence

from lightning_fleet.collectives.group import Group
from lightning_fleet.elastic import Rounds
from lightning_fleet.net import Bytes
from lightning_fleet.net.rpc import decode, encode
from lightning_fleet.training.tuning.plan import Network

_FIRST_BYTES = 32 << 10
_LAST_BYTES = 128 << 10, 16 << 20
_ENOUGH_SECONDS = 0.08
_HOPS = 4
_MOST_TRIES, _ALIKE = 4, 1.15


def measure(rounds: Rounds, step_bytes: int) -> Network:
    """Takes a few tenths of a second, and sends at most a few times the `step_bytes`."""

    def work(group: Group, tag: str, notes: Sequence[Bytes]) -> list[Bytes]:
        if group.size == 1:
            return group.exchange(tag, encode(Network(1e12, 0.0, is_shared=False)))
        latency = min(_slowest(group, tag, senders=0, size=0) for _ in range(_HOPS)) / 2
        size, most = _FIRST_BYTES, min(max(step_bytes, _LAST_BYTES[0]), _LAST_BYTES[1])
        while (seconds := _slowest(group, tag, group.size, size)) < _ENOUGH_SECONDS + 8 * latency:
            if size >= most:
                break
            size = min(most, size * (4 if seconds < _ENOUGH_SECONDS / 4 else 2))
        seconds = _least_confirmed(seconds, lambda: _slowest(group, tag, group.size, size))
        # One sender alone is done `group.size` times sooner on a shared channel, and no sooner on a switch.
        sooner = seconds / math.sqrt(group.size)
        is_shared = any(_slowest(group, tag, 1, size) < sooner for _ in range(2))
        network = Network(size / max(seconds - 2 * latency, seconds / 2), latency, is_shared)
        return group.exchange(tag, encode(network))[:1]

    return decode(rounds.agree("measuring the network", work=work).results[0], Network)


def _least_confirmed(first: float, again: Callable[[], float]) -> float:
    """A lost packet or a busy processor only ever adds time, so go on until the best has come up twice."""
    times = [first]
    while len(times) < _MOST_TRIES:
        times = sorted([*times, again()])
        if times[1] < _ALIKE * times[0]:
            break
    return times[0]


def _slowest(group: Group, tag: str, senders: int, size: int) -> float:
    """Seconds until the first `senders` have each spread `size` bytes over the others, and all know it."""
    began = time.perf_counter()
    if group.rank < senders:
        for rank in group.others:
            group.send_blob(rank, tag, bytes(size // (group.size - 1)))
    for rank in group.others:
        if rank < senders:
            group.receive_blob(rank, tag)
    if not senders:
        group.exchange(tag, b"")
    group.exchange(tag, b"")
    return max(decode(note, float) for note in group.exchange(tag, encode(time.perf_counter() - began)))
