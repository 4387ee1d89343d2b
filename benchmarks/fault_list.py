"""The faults of the drill. Each strikes one machine, and is later undone so that the machine returns."""

from collections.abc import Callable
from dataclasses import dataclass

from benchmarks.drill import Drill


@dataclass(frozen=True)
class Fault:
    strike: Callable[[Drill, int], object]
    undo: Callable[[Drill, int], object] | None = None  # None if the machine need not drop out at all
    seconds: float = 0.0  # how long the benchmark lets it last

    @property
    def is_fatal(self) -> bool:
        return self.undo is _restart


def _on_host(action: str) -> Callable[[Drill, int], object]:
    return lambda drill, victim: getattr(drill.lab.hosts[victim], action)()


def _on_process(action: str) -> Callable[[Drill, int], object]:
    return lambda drill, victim: getattr(drill.machines[victim], action)()


def _restart(drill: Drill, victim: int) -> None:
    drill.machines[victim].wait()
    drill.start(victim)


FAULTS = {
    "connections reset": Fault(_on_host("reset_connections")),
    "process killed": Fault(_on_process("kill"), _restart),
    "SIGTERM": Fault(_on_process("terminate"), _restart),
    "Ctrl-C": Fault(_on_process("interrupt"), _restart),
    "link down": Fault(_on_host("link_down"), _on_host("link_up"), seconds=15),
    "frozen": Fault(_on_process("freeze"), _on_process("thaw"), seconds=30),
    "address changed": Fault(_on_host("change_address")),
    "vanished": Fault(_on_host("vanish"), _on_host("reappear"), seconds=10),
}
