"""The readings that psutil provides."""

from __future__ import annotations

import psutil

from lightning_fleet.host.facts import Condition

FAILURES = (OSError, RuntimeError, psutil.Error)


def cpu_cores() -> int | None:
    try:
        return psutil.cpu_count(logical=False)
    except FAILURES:
        return None


def total_memory() -> int | None:
    try:
        return psutil.virtual_memory().total
    except FAILURES:
        return None


def battery() -> Condition:
    try:
        reading = psutil.sensors_battery()
    except FAILURES:
        return Condition()
    if reading is None:
        return Condition(on_battery=False)
    return Condition(
        battery_percent=float(reading.percent) if 0 <= reading.percent <= 100 else None,  # 255 is "unknown"
        on_battery=None if reading.power_plugged is None else not reading.power_plugged,
    )
