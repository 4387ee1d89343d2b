"""A Mac's chip and condition, from commands that take milliseconds and need no privileges."""

from __future__ import annotations

import psutil
from msgspec.structs import replace

from lightning_fleet.host import portable
from lightning_fleet.host.facts import Condition, Hardware
from lightning_fleet.host.sources import field, label, number, output_of

# `pmset -g therm` says nothing on Apple Silicon, and NSProcessInfo calls heavy throttling "fair".
_THERMAL_KEY = "com.apple.system.thermalpressurelevel"
_PAGE_KINDS = (
    "Pages free",
    "File-backed pages",
    "Pages purgeable",
    "Anonymous pages",
    "Pages occupied by compressor",
)


def read_hardware() -> Hardware:
    return Hardware(
        system="macOS",
        chip=label(_sysctl("machdep.cpu.brand_string")),
        gpu_cores=parse_gpu_cores(output_of("ioreg", "-r", "-c", "AGXAccelerator", "-d", "1"))
        or parse_profiled_gpu_cores(output_of("system_profiler", "SPDisplaysDataType", "-json", slow=True)),
    )


def read_condition() -> Condition:
    return replace(
        portable.battery(),
        thermal_level=parse_thermal_level(output_of("notifyutil", "-g", _THERMAL_KEY)),
        low_power=parse_low_power(output_of("pmset", "-g")),
        memory_pressure=_memory_pressure(),
    )


def available_memory() -> int | None:
    return parse_available_memory(
        output_of("vm_stat"), _memory_pressure(), psutil.Process().memory_info().rss
    )


def _memory_pressure() -> int | None:
    return parse_memory_pressure(_sysctl("kern.memorystatus_vm_pressure_level"))


def _sysctl(name: str) -> str:
    return output_of("sysctl", "-n", name)


def parse_gpu_cores(ioreg: str) -> int | None:
    return number(field(r'"gpu-core-count" = (\d{1,4})$', ioreg)) or None


def parse_profiled_gpu_cores(displays: str) -> int | None:
    return number(field(r'"sppci_cores" *: *"(\d{1,4})"', displays)) or None


def parse_thermal_level(notifyutil: str) -> int | None:
    # The whole line must match: "<key>: Failed with code 2" also ends in a number.
    return number(field(rf"^{_THERMAL_KEY} ([0-4])$", notifyutil))


def parse_low_power(pmset: str) -> bool | None:
    # Macs that have a High Power Mode use the key `powermode`, where 2 is high.
    mode = field(r"^ *(?:low)?powermode +([012])$", pmset)
    return mode == "1" if mode else None


def parse_memory_pressure(sysctl: str) -> int | None:
    return {"1": 0, "2": 1, "4": 2}.get(sysctl)


def parse_available_memory(vm_stat: str, pressure: int | None, own_bytes: int) -> int | None:
    """What is free, what macOS would drop, and what it would gain by compressing other programs.

    Not `kern.memorystatus_level`, which counts all memory in use as free, ours too, until it is compressed.
    """
    page = number(field(r"page size of (\d+) bytes", vm_stat))
    counts = [number(field(rf"^{name}: +(\d+)\.$", vm_stat)) for name in _PAGE_KINDS]
    if page is None or None in counts:
        return None
    free, files, purgeable, anonymous, compressor = (page * (count or 0) for count in counts)
    # macOS reports pressure once the compressor holds as much as everything else that is not wired.
    compressible = min(anonymous - purgeable - own_bytes, free + files + anonymous - compressor)
    gain = max(0, compressible) // 2 if pressure == 0 else 0  # taking it that pages shrink to half
    return free + files + purgeable + gain
