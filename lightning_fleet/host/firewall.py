"""Whether a firewall may refuse incoming connections."""

from __future__ import annotations

import platform
from typing import Literal

from lightning_fleet.host import linux
from lightning_fleet.host.sources import field, output_of, text_of

Firewall = Literal["off", "on", "blocks all"]
MAC_TOOL = "/usr/libexec/ApplicationFirewall/socketfilterfw"


def read_firewall() -> Firewall | None:
    states: dict[str, Firewall]
    match platform.system():
        case "Darwin":  # the words vary between releases, and the number does not
            states = {"0": "off", "1": "on", "2": "blocks all"}
            return states.get(field(r"\(State = (\d)\)", output_of(MAC_TOOL, "--getglobalstate")))
        case "Windows":
            states = {"OFF": "off", "ON": "on"}
            return states.get(
                field(r"^State\s+(\w+)", output_of("netsh", "advfirewall", "show", "currentprofile"))
            )
        case _:  # rules of other kinds need root to read
            is_ufw_on = field(r"^ENABLED=(yes)", text_of(linux.ROOT / "etc/ufw/ufw.conf"))
            return "on" if is_ufw_on or output_of("firewall-cmd", "--state") == "running" else None
