"""Running the command as a user would."""

import json
import sys

from lightning_fleet.testing import start_command


def macfleet(*arguments, **options):
    env = {"OMP_NUM_THREADS": 1, **options.pop("env", {})}
    return start_command([sys.executable, "-m", "lightning_fleet", *arguments], env=env, **options)


def outcome(*arguments, **options):
    command = macfleet(*arguments, **options)
    return command.wait(200), command.output


def report(*arguments, **options):
    exitcode, output = outcome(*arguments, "--json", **options)
    assert exitcode == 0, output
    return json.loads(output)
