"""What several commands share."""

from __future__ import annotations

import json
import re
from typing import Any

import click
import msgspec

from lightning_fleet.errors import SettingsError
from lightning_fleet.invitation import Code
from lightning_fleet.settings import MAX_NODES, Settings

as_json = click.option("--json", "as_json", is_flag=True, help="Report as JSON.")
code_argument = click.argument(
    "code", nargs=-1, callback=lambda context, parameter, words: " ".join(words) or None
)
code_option = click.option(
    "--code", help="The fleet's code. [default: MACFLEET_CODE, else the saved pairing]"
)
_COUNT = click.IntRange(1, MAX_NODES)
nodes = click.option(
    "--nodes", "-n", type=_COUNT, help="Machines to wait for, this one included. [default: those lent now]"
)
local = click.option("--local", type=_COUNT, help="Run so many processes on this machine instead.")


class Quantity(click.ParamType):  # type: ignore[type-arg]  # older releases take no argument
    """A number such as 125M or 1.5GB."""

    name = "amount"

    def convert(self, value: Any, parameter: click.Parameter | None, context: click.Context | None) -> float:
        match = re.fullmatch(r"(\d+\.?\d*(?:e\d)?) *(k|m|g|b)?b?", str(value).strip().lower())
        if not match or not float(match[1]):
            self.fail(f"{value!r} is not a number such as 125M or 1.5G.", parameter, context)
        return float(match[1]) * {"k": 1e3, "m": 1e6, "g": 1e9, "b": 1e9}.get(match[2], 1)


def with_code(code: str | None) -> Settings:
    settings = Settings.resolve(code=code)
    if settings.code is None:
        raise SettingsError("Give the fleet's code, such as 7-amber-fox-river. `macfleet up` makes one.")
    return settings


def invitation(code: Code) -> str:
    return f"The fleet is open. On the other machines, run:\n\n    macfleet join {code.reveal()}\n"


def print_json(value: object, *, indent: int | None = 2) -> None:
    click.echo(json.dumps(json.loads(msgspec.json.encode(value, enc_hook=str)), indent=indent))
