"""The probes for whichever system this is. They block, so keep them off the training thread."""

from __future__ import annotations

import platform

from msgspec.structs import replace

from lightning_fleet.host import linux, macos, macos_links, portable, windows
from lightning_fleet.host.facts import Cable, Condition, Hardware, Interface, Rdma


def read_hardware() -> Hardware:
    probes = {"Darwin": macos.read_hardware, "Linux": linux.read_hardware, "Windows": windows.read_hardware}
    hardware = probes.get(platform.system(), Hardware)()
    total, _ = portable.memory()
    return replace(hardware, cpu_cores=portable.cpu_cores(), memory_bytes=total)


def read_condition() -> Condition:
    probes = {
        "Darwin": macos.read_condition,
        "Linux": linux.read_condition,
        "Windows": windows.read_condition,
    }
    condition = probes.get(platform.system(), Condition)()
    _, available = portable.memory()
    return replace(condition, free_memory_bytes=available)


def read_interfaces() -> dict[str, Interface] | None:
    """By the names that `psutil.net_if_addrs` uses."""
    probes = {
        "Darwin": macos_links.read_interfaces,
        "Linux": linux.read_interfaces,
        "Windows": windows.read_interfaces,
    }
    return probes.get(platform.system(), lambda: None)()


def read_thunderbolt() -> list[Cable] | None:
    """The cables that lead to other computers. This can take seconds on a Mac."""
    probes = {"Darwin": macos_links.read_thunderbolt, "Linux": linux.read_thunderbolt}
    return probes.get(platform.system(), lambda: None)()


def read_rdma() -> Rdma:
    if platform.system() == "Darwin":
        return macos_links.read_rdma()
    return Rdma(False, "RDMA over Thunderbolt needs a Mac with Thunderbolt 5 and macOS 26.2 or later.")
