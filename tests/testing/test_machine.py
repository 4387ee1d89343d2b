import atexit
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch

from lightning_fleet.errors import PeerError
from testbed import MachineError, machine, run_fleet, start, start_command


def eventually(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def double(*arrays):
    return [array * 2 for array in arrays]


def test_tensors_and_arrays_travel_by_value():
    tensor, array = start(double, torch.ones(3, dtype=torch.bfloat16), np.arange(300_000)).result()
    assert tensor.tolist() == [2, 2, 2]
    assert not tensor.is_shared()
    assert array[-1] == 599_998


def lose_a_peer():
    raise PeerError("m1 is gone")


def test_an_exception_keeps_its_type_and_traceback():
    process = start(lose_a_peer)
    with pytest.raises(PeerError, match="m1 is gone") as caught:
        process.result()
    assert "in lose_a_peer" in str(caught.value.__cause__)
    assert process.exitcode == 1


def raise_a_local_class():
    class Local(Exception):
        pass

    raise Local("cannot be pickled")


def test_an_exception_that_cannot_travel_is_still_shown():
    with pytest.raises(MachineError, match="Local: cannot be pickled"):
        start(raise_a_local_class).result()


def test_exit_codes():
    assert start(sys.exit).result() is None
    with pytest.raises(MachineError, match="exited with code 3"):
        start(sys.exit, 3).result()


def finish_slowly():
    atexit.register(print, "handler")
    threading.Timer(0.2, print, ["thread"]).start()
    os.write(2, b"native\n")


def test_threads_are_joined_and_then_exit_handlers_run():
    process = start(finish_slowly)
    process.result()
    assert process.output.split() == ["native", "thread", "handler"]


def load_with_a_worker():
    assert multiprocessing.parent_process() is None
    return [batch.tolist() for batch in torch.utils.data.DataLoader(range(4), batch_size=2, num_workers=1)]


def test_loader_workers_can_start():
    assert start(load_with_a_worker).result() == [[0, 1], [2, 3]]


def idle():
    print("ready")
    time.sleep(100)


@pytest.mark.posix
@pytest.mark.parametrize(("action", "exitcode"), [("kill", -9), ("terminate", -15), ("interrupt", 130)])
def test_signals_have_their_default_effect(action, exitcode):
    process = start(idle)
    process.wait_for_output("ready")
    getattr(process, action)()
    with pytest.raises(MachineError):
        process.result()
    assert process.exitcode == exitcode


@pytest.mark.posix
def test_freeze_and_thaw():
    process = start(idle)
    process.freeze()
    eventually(lambda: psutil.Process(process.pid).status() == psutil.STATUS_STOPPED)
    process.thaw()
    process.wait_for_output("ready")


@pytest.mark.posix
def test_a_timeout_shows_where_the_process_is():
    process = start(idle)
    process.wait_for_output("ready")
    with pytest.raises(TimeoutError, match="still running"):
        process.result(timeout=0.1)
    process.wait_for_output("in idle")


def test_waiting_for_output_stops_when_the_process_does():
    with pytest.raises(MachineError, match="before printing 'never'"):
        start(print, "something else").wait_for_output("never")


def leave_an_orphan():
    return subprocess.Popen([sys.executable, "-c", "import time; time.sleep(100)"]).pid


@pytest.mark.posix
def test_closing_ends_orphans_too():
    with start(leave_an_orphan) as process:
        orphan = process.result()
        assert not is_gone(orphan)
    eventually(lambda: is_gone(orphan))


START_ONE_AND_CRASH = """
import os, testbed
testbed.fork_server.PRELOADED.clear()
process = testbed.start_command(["sh", "-c", "echo ready; sleep 100"])
process.wait_for_output("ready")
print(process.pid)
os.kill(os.getpid(), 9)
"""
SHARE_A_SERVER = """
import os, subprocess, sys, testbed
testbed.fork_server.PRELOADED.clear()
testbed.fork_server.share()
worker = "import os, testbed; testbed.fork_server.join(); print(testbed.start(os.getppid).result())"
subprocess.run([sys.executable, "-c", worker])
print(testbed.start(os.getppid).result())
"""


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux uses a fork server")
def test_a_worker_forks_from_the_server_that_its_parent_shares():
    parent = start_command([sys.executable, "-c", SHARE_A_SERVER], cwd=Path(__file__).parents[2])
    parent.result()
    workers_server, own_server = parent.output.split()
    assert workers_server == own_server


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux ties a child to its parent")
def test_machines_die_with_the_process_that_started_them(tmp_path):
    parent = start_command(
        [sys.executable, "-c", START_ONE_AND_CRASH], cwd=Path(__file__).parents[2], env={"TMPDIR": tmp_path}
    )
    assert parent.wait() == -signal.SIGKILL
    eventually(lambda: is_gone(int(parent.output)))


def test_a_command_gets_its_environment_and_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("UNWANTED", "1")
    script = "import os; print(os.getcwd(), os.environ['ANSWER'], 'UNWANTED' in os.environ); exit(4)"
    process = start_command(
        [sys.executable, "-c", script], env={"ANSWER": 42, "UNWANTED": None}, cwd=tmp_path
    )
    assert process.wait() == 4
    assert process.output.strip() == f"{tmp_path} 42 False"


def test_spawning_works_where_forking_does_not(monkeypatch):
    monkeypatch.setattr(machine, "_context", lambda: multiprocessing.get_context("spawn"))
    process = start(print, "spawned")
    process.result()
    assert process.output == "spawned\n"


def describe_member(index, greeting):
    settings = {name: value for name, value in os.environ.items() if name.startswith("MACFLEET_")}
    draws = torch.rand(4).tolist(), np.random.rand()
    return (index, greeting, torch.get_num_threads()), settings, Path.cwd(), draws


def test_members_share_a_code_and_nothing_else(tmp_path, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "3")
    first, second = run_fleet(describe_member, 2, "hello", folder=tmp_path)
    assert (first[0], second[0]) == ((0, "hello", 1), (1, "hello", 1))
    assert second[1] == {
        "MACFLEET_CODE": first[1]["MACFLEET_CODE"],
        "MACFLEET_NODES": "2",
        "MACFLEET_NAME": "m1",
        "MACFLEET_INTERFACES": "loopback",
        "MACFLEET_SOLO": "off",
    }
    assert (first[2], second[2]) == (tmp_path / "m0", tmp_path / "m1")
    assert all(mine != theirs for mine, theirs in zip(first[3], second[3], strict=True))


def test_preloaded_torch_takes_the_threads_that_the_environment_asks_for():
    (_, _, threads), *_ = start(describe_member, 0, "", env={"OMP_NUM_THREADS": 2}).result()
    assert threads == 2


def second_fails(index, seconds):
    if index == 1:
        lose_a_peer()
    time.sleep(seconds)
    return index


def test_a_failure_is_raised_without_waiting_for_the_others():
    with pytest.raises(PeerError):
        run_fleet(second_fails, 2, 1000)


def test_failures_can_be_returned_but_a_hang_cannot():
    first, second = run_fleet(second_fails, 2, 0, return_exceptions=True)
    assert first == 0
    assert isinstance(second, PeerError)
    with pytest.raises(TimeoutError, match="m0"):
        run_fleet(second_fails, 2, 1000, timeout=0.5, return_exceptions=True)
