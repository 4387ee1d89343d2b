"""Real processes and emulated networks, for tests and benchmarks."""

from lightning_fleet.testing.fleet import fresh_code, member_env, results, run_fleet, start_fleet
from lightning_fleet.testing.host import Host
from lightning_fleet.testing.lab import Lab
from lightning_fleet.testing.machine import PATIENCE, Machine, MachineError, start, start_command, supervise
from lightning_fleet.testing.namespace import LabError, why_no_lab

__all__ = [
    "PATIENCE",
    "Host",
    "Lab",
    "LabError",
    "Machine",
    "MachineError",
    "fresh_code",
    "member_env",
    "results",
    "run_fleet",
    "start",
    "start_command",
    "start_fleet",
    "supervise",
    "why_no_lab",
]
