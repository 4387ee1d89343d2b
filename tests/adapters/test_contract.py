"""What every adapter must do, across the hosts of a lab."""

import os
import signal
import time
from collections import Counter
from unittest import mock

import pytest
import torch

from benchmarks.adapter_jobs import ADAPTERS, Job
from lightning_fleet import RendezvousError
from lightning_fleet.training.metrics.meter import Meter
from testbed import Lab, results, run_fleet, start, start_fleet
from tests.lightning.parts import EXACT, assert_one_model
from tests.reliability.staging import let_the_others_finish_the_round

OWN_LOOPS = ["Accelerate", "Fabric", pytest.param("MLXFleet", marks=pytest.mark.mlx)]
NAMES = [*OWN_LOOPS, pytest.param("MLXModule", marks=pytest.mark.mlx)]


def train(index, name, options):
    return ADAPTERS[name](Job(**{"seed": index, **options}))


@pytest.mark.lab
@pytest.mark.parametrize("name", NAMES)
def test_exact_mode_equals_one_machine_on_the_global_batch(name):
    options = {"samples": 98}  # the last batch leaves two machines without a sample
    with Lab(3) as lab, start(train, 0, name, options | {"alone": True, "batch_size": 24}) as alone:
        states = run_fleet(train, 3, name, options, lab=lab, env=EXACT | {"MACFLEET_SHARES": "13,8,3"})
        assert_one_model(states)
        torch.testing.assert_close(states[0], alone.result(), rtol=1e-5, atol=1e-5)


def count_bytes(index, name):
    import psutil

    sent = []
    job = Job(
        samples=160, epochs=1, width=900, on_batch=lambda *_: sent.append(psutil.net_io_counters().bytes_sent)
    )
    state = ADAPTERS[name](job)
    return state, (sent[-1] - sent[2]) / (len(sent) - 3)


@pytest.mark.lab
@pytest.mark.parametrize("name", NAMES)
def test_2bit_sends_a_thirteenth_of_a_float32_ring(name):
    with Lab(2) as lab:
        states, sent = zip(
            *run_fleet(count_bytes, 2, name, lab=lab, env={"MACFLEET_COMPRESSION": "2bit"}), strict=True
        )
    assert_one_model(states)
    ring = 4 * sum(tensor.numel() for tensor in states[0].values())
    assert ring / 17 < sum(sent) / 2 < ring / 13


def suffer(index, name, fault, mended=None):
    """From the fault until the file `mended` exists, the job slows ever more, so that it cannot end."""
    taken = []

    def on_batch(step, indices):
        if (index, step) == (0, 5):
            if mended:  # there is no way back from a round that only this machine completed
                let_the_others_finish_the_round()
            print("struck", flush=True)
            if fault:
                os.kill(os.getpid(), fault)
        if mended and step >= 5 and not mended.exists():
            time.sleep(0.0025 * step * len(indices))  # so a replay, on dummy batches, gains on the others
        taken.append(indices)

    job = Job(samples=960 if mended else 240, epochs=2, seed=index, on_batch=on_batch)
    return ADAPTERS[name](job), taken


@pytest.mark.lab
@pytest.mark.parametrize("name", NAMES)
def test_the_leader_is_killed_and_the_others_train_on_every_sample(name):
    with (
        Lab(3) as lab,
        start_fleet(
            suffer, 3, name, signal.SIGKILL, lab=lab, env=EXACT | {"MACFLEET_BALANCE": "off"}
        ) as machines,
    ):
        states, taken = zip(*results(machines[1:]), strict=True)
    assert_one_model(states)
    others = Counter(
        index for local_batches in taken for local_batch in local_batches for index in local_batch
    )
    # Its last step counts only if its totals left before it died.
    leaders = [[24 * step + offset for step in range(steps) for offset in range(8)] for steps in (4, 5)]
    assert dict.fromkeys(range(240), 2) in [others + Counter(each) for each in leaders]


@pytest.mark.lab
@pytest.mark.parametrize(("name", "sync_every"), [("Accelerate", 1), ("MLXFleet", 4)])
def test_after_an_outage_a_loop_of_ones_own_replays_what_it_missed(name, sync_every, tmp_path):
    env = {"MACFLEET_COMPRESSION": "2bit", "MACFLEET_SYNC_EVERY": sync_every, "MACFLEET_BALANCE": "off"}
    with Lab(3) as lab, start_fleet(suffer, 3, name, None, tmp_path / "mended", lab=lab, env=env) as machines:
        machines[0].wait_for_output("struck")
        lab.hosts[0].link_down()
        machines[1].wait_for_output("Going on with 2 machines")
        time.sleep(1)
        lab.hosts[0].link_up()
        machines[1].wait_for_output("m0 joined")
        (tmp_path / "mended").touch()
        states, taken = zip(*results(machines), strict=True)
    assert_one_model(states)
    assert [len(local_batches) for local_batches in taken] == [80] * 3
    assert len(taken[0][-2]) == 8


@pytest.mark.posix
def test_one_of_two_survives_a_frozen_partner_which_then_replays(tmp_path):
    with start_fleet(
        suffer, 2, "Fabric", signal.SIGSTOP, tmp_path / "mended", env=EXACT | {"MACFLEET_BALANCE": "off"}
    ) as machines:
        machines[1].wait_for_output("Going on with 1 machine")
        time.sleep(1)
        machines[0].thaw()
        machines[1].wait_for_output("m0 joined")
        (tmp_path / "mended").touch()
        states, _ = zip(*results(machines), strict=True)
    assert_one_model(states)


def leave_in_mid_interval(index, name):
    return ADAPTERS[name](Job(samples=800, seed=index, on_batch=lambda step, _: step == 21))


@pytest.mark.parametrize("name", NAMES)
def test_diloco_ends_with_one_trained_model_even_after_a_break(name):
    states = run_fleet(
        leave_in_mid_interval, 2, name, env={"MACFLEET_SYNC_EVERY": 6, "MACFLEET_COMPRESSION": "2bit"}
    )
    assert_one_model(states)
    with start(train, 0, name, {"alone": True, "epochs": 0}) as untrained:
        assert all(not torch.equal(before, states[0][key]) for key, before in untrained.result().items())


def train_unequally(index, name):
    """The meter is told what each batch took, so the load on this computer does not matter."""
    taken, measured = [], Meter.take_timings

    def timings(meter):
        batches, seconds = measured(meter)
        return [(count, count * 0.003 * 3**index) for count, _ in batches], seconds

    with mock.patch.object(Meter, "take_timings", timings):
        ADAPTERS[name](Job(16, 640, 1, on_batch=lambda _, indices: taken.append(len(indices))))
    return taken


@pytest.mark.parametrize("name", OWN_LOOPS)
def test_shares_follow_speed(name):
    fast, slow = run_fleet(train_unequally, 2, name, env=EXACT)
    assert fast[0] == slow[0] == 16
    assert fast[-1] >= 20
    assert fast[-1] + slow[-1] == 32


@pytest.mark.parametrize(("nodes", "timeout"), [(2, 1), (None, 4)])
def test_an_absent_peer_is_an_error_and_never_solo_training(nodes, timeout):
    with pytest.raises(RendezvousError, match=f"did not form within {timeout} s"):
        run_fleet(train, 1, "Accelerate", {}, env={"MACFLEET_NODES": nodes, "MACFLEET_TIMEOUT": timeout})
