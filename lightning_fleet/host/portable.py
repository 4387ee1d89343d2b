"""The readings that psutil provides."""

from __future__ import annotations

import psutil

from lightning_fleet.host.facts import Condition

_UNREADABLE = (OSError, RuntimeError, psutil.Error)


def cpu_cores() -> int | None:
    try:
        return psutil.cpu_count(logical=False)
    except _UNREADABLE:
        return None


def memory() -> tuple[int | None, int | None]:
    """Total and available bytes."""
    try:
        reading = psutil.virtual_memory()
    except _UNREADABLE:
        return None, None
    return reading.total, reading.available


def battery() -> Condition:
    try:
        reading = psutil.sensors_battery()
    except _UNREADABLE:
        return Condition()
    if reading is None:
        return Condition(on_battery=False)
    return Condition(
        battery_percent=float(reading.percent) if 0 <= reading.percent <= 100 else None,  # 255 is "unknown"
        on_battery=None if reading.power_plugged is None else not reading.power_plugged,
    )
