"""What being installed adds to `import torch`: python -m benchmarks.import_time

The difference between two whole imports would drown in their noise, so this times what torch does for
us: it imports the entry point and calls it.
"""

import os
import statistics
import subprocess
import sys

from benchmarks import harness

TRIALS = 9
_SCRIPT = """
import sys, time
began = time.perf_counter()
import torch
from importlib import metadata
imported = time.perf_counter()
[ours] = metadata.entry_points(group="torch.backends", name="macfleet")
assert "lightning_fleet" not in sys.modules
found = time.perf_counter()
ours.load()()
print(imported - began, time.perf_counter() - found)
"""


def measure() -> list[float]:
    env = os.environ | {"TORCH_DEVICE_BACKEND_AUTOLOAD": "0"}
    return list(map(float, subprocess.check_output([sys.executable, "-c", _SCRIPT], env=env).split()))


def main() -> None:
    torch, ours = map(statistics.median, zip(*(measure() for _ in range(TRIALS)), strict=True))
    harness.print_table(
        ["`import torch`", "Our part", "Of the whole"],
        [[f"{torch * 1e3:,.0f} ms", f"{ours * 1e3:.1f} ms", f"{ours / (torch + ours):.2%}"]],
    )


if __name__ == "__main__":
    main()
