import ctypes
import os
from unittest import mock

import psutil
import pytest

from lightning_fleet.host.awake import stay_awake
from tests.host.waiting import wait_for


@pytest.mark.parametrize(
    ("system", "program", "expected"),
    [
        ("Darwin", "caffeinate", "-i -w {pid}"),
        ("Linux", "systemd-inhibit", "--what=idle --why=Working in a fleet cat"),
    ],
)
def test_the_inhibitor_lives_as_long_as_the_block(commands, pretend, system, program, expected):
    pretend(system)
    record = commands.folder / "record"
    commands.script(program, f"echo $$ $* > '{record}.new'; mv '{record}.new' '{record}'; exec sleep 600")
    with stay_awake():
        wait_for(record.exists)
        pid, arguments = record.read_text().strip().split(maxsplit=1)
        assert arguments == expected.format(pid=os.getpid())
        assert psutil.Process(int(pid)).status() != psutil.STATUS_ZOMBIE
    assert not psutil.pid_exists(int(pid))


@pytest.mark.parametrize("body", [None, "exit 1", "exec sleep 600"])
def test_the_blocks_own_error_comes_through_whatever_the_inhibitor_does(commands, pretend, body):
    pretend("Darwin")
    if body:
        commands.script("caffeinate", body)
    children = set(psutil.Process().children())
    with pytest.raises(KeyError, match="training"), stay_awake():
        raise KeyError("training")
    assert set(psutil.Process().children()) <= children


def test_windows_sets_and_clears_the_execution_state(monkeypatch, pretend):
    pretend("Windows")
    states, windll = [], mock.Mock()
    windll.kernel32.SetThreadExecutionState = lambda state: states.append(state.value)
    monkeypatch.setattr(ctypes, "windll", windll, raising=False)
    with stay_awake():
        assert states == [0x80000001]
    assert states == [0x80000001, 0x80000000]
