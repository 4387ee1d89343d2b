"""Holding off idle sleep. A closed lid still sleeps the machine, and the fleet goes on without it."""

from __future__ import annotations

import contextlib
import ctypes
import os
import platform
import shutil
import subprocess
from collections.abc import Iterator

_ES_CONTINUOUS, _ES_SYSTEM_REQUIRED = 0x80000000, 0x1


def stay_awake() -> contextlib.AbstractContextManager[None]:
    # Both commands end by themselves if this process is killed: one watches it, the other its pipe.
    match platform.system():
        case "Darwin":
            return _while_running("caffeinate", "-i", "-w", str(os.getpid()))
        case "Windows":
            return _execution_state()
        case _:
            return _while_running("systemd-inhibit", "--what=idle", "--why=Working in a fleet", "cat")


@contextlib.contextmanager
def _while_running(program: str, *arguments: str) -> Iterator[None]:
    path = shutil.which(program)
    if path is None:
        yield
        return
    quiet = subprocess.DEVNULL
    with subprocess.Popen([path, *arguments], stdin=subprocess.PIPE, stdout=quiet, stderr=quiet) as process:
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
