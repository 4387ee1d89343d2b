"""What the command and the programs that it starts share: how they print, and how they fail."""

from __future__ import annotations

import contextlib
import io
import sys
from collections.abc import Iterator

from lightning_fleet.errors import FleetError, SettingsError


@contextlib.contextmanager
def program() -> Iterator[None]:
    """An error that names its cause gets no traceback. The exit code is 2 for a user's mistake, else 1."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # on Windows a pipe has a code page, which lacks most names
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        yield
    except BrokenPipeError:
        raise
    except (FleetError, OSError) as error:  # the hub's errors are OSErrors
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, SettingsError) else 1)
