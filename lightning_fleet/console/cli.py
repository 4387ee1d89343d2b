"""The `macfleet` command. Each command imports what it needs, so that the quick ones start quickly."""

from __future__ import annotations

import signal
import sys
from typing import Any

import click

from lightning_fleet.console import fleet_commands, job_commands, machine_commands
from lightning_fleet.console.serve_command import serve
from lightning_fleet.errors import FleetError, SettingsError
from lightning_fleet.terminal import show_messages

_INTERRUPTED = 130


class _Commands(click.Group):
    def invoke(self, context: click.Context) -> Any:
        for name in ("SIGTERM", "SIGHUP"):  # clean up as for Ctrl-C, when a terminal closes too
            if hasattr(signal, name) and signal.getsignal(getattr(signal, name)) != signal.SIG_IGN:
                signal.signal(getattr(signal, name), signal.default_int_handler)
        show_messages()
        try:
            return super().invoke(context)
        except BrokenPipeError:
            raise
        except (FleetError, OSError) as error:
            click.echo(f"Error: {error}", err=True)
            sys.exit(2 if isinstance(error, SettingsError) else 1)
        except KeyboardInterrupt:
            click.echo("Stopped.", err=True)
            sys.exit(_INTERRUPTED)


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="lightning-fleet")
def main() -> None:
    """Train and serve models on the machines in a room.

    \b
    With the script:  macfleet run --nodes 3 train.py
    On the others:    macfleet join CODE
    """


for _command in (*fleet_commands.COMMANDS, *job_commands.COMMANDS, *machine_commands.COMMANDS, serve):
    main.add_command(_command)
main.add_command(machine_commands.doctor, "diagnose")
