"""Stand-ins for other systems: commands on a private PATH, and a private root for /sys and /proc."""

import platform
import shlex
import sys

import psutil
import pytest

from lightning_fleet.host import linux, sources


class Commands:
    def __init__(self, folder):
        self.folder = folder

    def script(self, program, body):
        path = self.folder / program
        path.write_text(f"#!/bin/sh\nPATH=/usr/bin:/bin\n{body}\n")
        path.chmod(0o755)

    def answer(self, program, answers):
        """The program prints these answers to exactly these arguments, and fails on any others."""
        cases = "".join(
            f"{shlex.quote(arguments)}) printf '%s\\n' {shlex.quote(output)};;\n"
            for arguments, output in answers.items()
        )
        self.script(program, f'case "$*" in\n{cases}*) exit 64;;\nesac')


@pytest.fixture
def commands(tmp_path, monkeypatch):
    if sys.platform == "win32":
        pytest.skip("the stand-in commands are shell scripts")
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(sources, "SYSTEM_FOLDERS", ())
    monkeypatch.setattr(sources, "TIME_LIMIT", 30.0)
    return Commands(tmp_path)


@pytest.fixture
def pretend(monkeypatch):
    def pretend(system, battery=None):
        monkeypatch.setattr(platform, "system", lambda: system)
        monkeypatch.setattr(psutil, "sensors_battery", lambda: battery)

    return pretend


@pytest.fixture
def write(tmp_path, monkeypatch, pretend):
    pretend("Linux")
    monkeypatch.setattr(linux, "ROOT", tmp_path)

    def write(folder, **files):
        (tmp_path / folder).mkdir(parents=True, exist_ok=True)
        for name, text in files.items():
            (tmp_path / folder / name).write_text(f"{text}\n", "utf-8", newline="\n")

    return write
