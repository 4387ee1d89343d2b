"""What the requirements and the pinned versions give each platform."""

import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement

ROOT = Path(__file__).parents[1]
PYTHONS = ["3.11", "3.12", "3.13", "3.14", "3.15"]


def torch_in(lines, platform, python):
    requirements = [Requirement(line) for line in lines if not line.startswith("#")]
    environment = {"sys_platform": platform, "python_version": python}
    [torch] = [
        each.specifier
        for each in requirements
        if each.name == "torch" and (each.marker is None or each.marker.evaluate(environment))
    ]
    return torch


@pytest.mark.parametrize("platform", ["darwin", "linux", "win32"])
def test_each_platform_has_one_pinned_torch_in_its_range_and_no_mac_gets_2_13(platform):
    declared = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]["dependencies"]
    pins = (ROOT / "constraints.txt").read_text("utf-8").splitlines()
    for python in PYTHONS:
        allowed, [pin] = torch_in(declared, platform, python), torch_in(pins, platform, python)
        assert pin.version in allowed
        assert ("2.13.9" in allowed) == (platform != "darwin")
