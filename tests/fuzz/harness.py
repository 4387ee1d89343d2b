"""Property tests that are short and seeded in the suite, and run afresh for FUZZ_SECONDS each if that is set.

A target passes if it gives a value or one of our own errors, without a huge allocation.
"""

import contextlib
import functools
import inspect
import os
import time
import tracemalloc

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

SECONDS = float(os.environ.get("FUZZ_SECONDS") or 0)
MAX_BYTES = 48 << 20  # Room for a frame of the largest size, and a copy.
_BATCH = 100
_HANG_SECONDS = 3  # Of processor time for one example, and in long runs only.
_EDGES = [b"\0", b"\x7f", b"\x80", b"\xff", b"\xff" * 4, b"\xff" * 8, bytes(4)]


def fuzz(examples=40, **strategies):
    """In place of `given`. Fixtures are shared by all the examples."""

    def decorate(target):
        lenient = settings(suppress_health_check=list(HealthCheck), max_examples=examples)
        test = given(**strategies)(_watched(target))
        if not SECONDS:
            return lenient(test)
        batch = settings(lenient, max_examples=_BATCH, derandomize=False)(test)

        def repeat(**fixtures):
            deadline, count = time.monotonic() + SECONDS, 0
            while time.monotonic() < deadline:
                batch(**fixtures)
                count += _BATCH
            print(f"{count} examples")

        repeat.__signature__ = inspect.signature(batch)
        return pytest.mark.timeout(SECONDS + 600)(repeat)

    return decorate


def _watched(target):
    @functools.wraps(target)
    def run(**arguments):
        began = time.thread_time()
        tracemalloc.start()
        try:
            target(**arguments)
            peak = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
        assert peak < MAX_BYTES
        assert not SECONDS or time.thread_time() - began < _HANG_SECONDS

    return run


@contextlib.contextmanager
def may_refuse(*kinds):
    """Lets these errors pass, if they are fit for a terminal."""
    message = "none"
    try:
        yield
    except kinds as error:
        message = str(error)
    assert message.isprintable()
    assert 0 < len(message) < 1500


def damaged(samples, tokens=(), repeats=(1, 1, 1, 1, 1, 1, 2, 70, 5000)):
    """One of the `samples`, in which a few stretches are replaced by `tokens` or noise, repeated at times."""
    pieces = st.sampled_from([*map(_as_bytes, tokens or _EDGES), b""]) | st.binary(max_size=3)
    cuts = st.sampled_from([0, 1, 4, 30, None])  # None overwrites, which keeps lengths and offsets right
    edits = st.tuples(st.integers(0, 1 << 16), cuts, pieces, st.sampled_from(repeats))
    return st.builds(_edited, st.sampled_from(list(map(_as_bytes, samples))), st.lists(edits, max_size=4))


def _as_bytes(piece):
    return piece.encode() if isinstance(piece, str) else piece


def _edited(data, edits):
    for position, cut, piece, times in edits:
        start, piece = position % (len(data) + 1), piece * times
        data = data[:start] + piece + data[start + (len(piece) if cut is None else cut) :]
    return data
