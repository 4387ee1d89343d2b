"""Holding off idle sleep. A closed lid still sleeps the machine, and the fleet goes on without it."""

from __future__ import annotations

import contextlib
import ctypes
import os
import platform
import shutil
import subprocess
import threading
from collections.abc import Callable, Iterator

_ES_CONTINUOUS, _ES_SYSTEM_REQUIRED = 0x80000000, 0x1
POLL_SECONDS = 5.0
_JOIN_SECONDS = 5.0


def stay_awake() -> contextlib.AbstractContextManager[None]:
    """Hold off idle sleep for a block."""
    # Both commands end by themselves if this process is killed: one watches it, the other its pipe.
    match platform.system():
        case "Darwin":
            return _while_running("caffeinate", "-i", "-w", str(os.getpid()))
        case "Windows":
            return _execution_state()
        case _:
            return _while_running("systemd-inhibit", "--what=idle", "--why=Working in a fleet", "cat")


@contextlib.contextmanager
def stay_awake_while(is_needed: Callable[[], bool]) -> Iterator[None]:
    """Hold off idle sleep for the parts of a block in which `is_needed`, which a thread keeps asking."""
    stop = threading.Event()

    def watch() -> None:
        while not stop.is_set():
            needed = is_needed()
            with stay_awake() if needed else contextlib.nullcontext():
                while not stop.wait(POLL_SECONDS) and is_needed() == needed:
                    pass

    thread = threading.Thread(target=watch, name="macfleet-awake", daemon=True)
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join(_JOIN_SECONDS)


@contextlib.contextmanager
def _while_running(program: str, *arguments: str) -> Iterator[None]:
    path = shutil.which(program)
    if path is None:
        yield
        return
    quiet = subprocess.DEVNULL
    # A session of its own, because interrupting a notebook's cell signals the whole process group.
    with subprocess.Popen(
        [path, *arguments], stdin=subprocess.PIPE, stdout=quiet, stderr=quiet, start_new_session=True
    ) as process:
        try:
            yield
        finally:
            process.terminate()


@contextlib.contextmanager
def _execution_state() -> Iterator[None]:
    set_state = vars(ctypes)["windll"].kernel32.SetThreadExecutionState
    set_state(ctypes.c_uint(_ES_CONTINUOUS | _ES_SYSTEM_REQUIRED))
    try:
        yield
    finally:
        set_state(ctypes.c_uint(_ES_CONTINUOUS))
