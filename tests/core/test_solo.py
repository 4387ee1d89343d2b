"""A fleet whose rounds take longer than its steps, so that one machine should carry on alone."""

import contextlib
import itertools

import numpy as np
import pytest

from lightning_fleet.training.tuning.solo import Mode
from testbed.simulator import Fault, Kind, Schedule, Simulation
from testbed.simulator.script import BATCH_SIZE
from tests.core.parts import states, steps

LAG = 0.4  # seconds for a message, at most


@contextlib.contextmanager
def losing(slowness=(0.1, 0.14, 0.14), lag_seconds=1000, seed=0, late=None, **options):
    size = len(slowness) + (late is not None)
    faults = [
        Fault(Kind.DELAY, 0, lag_seconds, links=tuple(itertools.permutations(range(size), 2)), strength=LAG)
    ]
    faults += [Fault(Kind.LATE_JOIN, late, machines=(size - 1,))] if late else []
    options = {"may_suspend": not options.get("is_own_loop"), "may_go_solo": True} | options
    with Simulation(Schedule(seed, size, tuple(faults), len(slowness), **options)) as simulation:
        simulation.clock.run_until(0.5)
        scripts = [simulation.scripts[index] for index in range(len(slowness))]
        for script, factor in zip(scripts, slowness, strict=True):
            script.slowness = factor
        yield simulation, scripts


def mode(script):
    return script.is_training and script.manager.state([], live=True).live.tuning.solo.mode


def await_solo(simulation, script):
    assert simulation.run_until(lambda: mode(script) is Mode.SOLO and len(script.rounds.members) == 1, 60)


def assert_one_machines_result(script, machines=3):
    batch = machines * BATCH_SIZE
    expected = np.where(np.arange(script.model.weights.shape[1]) < script.manager.step * batch, 1 / batch, 0)
    np.testing.assert_allclose(script.model.weights[0], expected, rtol=1e-5)


@pytest.mark.parametrize("slowness", [(0.1, 0.2, 0.2), (0.1, 0.1, 0.05)])
def test_rank_zero_takes_the_global_batch_and_all_end_with_one_machines_result(slowness):
    with losing(slowness) as (simulation, scripts):
        await_solo(simulation, scripts[0])
        assert states(scripts) == ["MEMBER", "STANDBY", "STANDBY"]
        assert "pooling does not pay" in scripts[0].rounds.participant.fleet.responder.progress().plan
        before = steps(simulation)[0]
        simulation.run_until(lambda: False, 3)
        assert steps(simulation)[0] - before > 3 / (2 * 0.7 * 0.1)  # its slowest step on that batch
        simulation.finish()
        assert_one_machines_result(scripts[1])


def test_a_fleet_that_pays_stays_together():
    with losing((1, 1, 1), lag_seconds=0) as (simulation, scripts):
        assert not simulation.run_until(lambda: mode(scripts[0]) not in (False, Mode.POOLED), 40)


def test_the_setting_keeps_a_losing_fleet_together():
    with losing(may_go_solo=False) as (simulation, scripts):
        assert not simulation.run_until(lambda: mode(scripts[0]) not in (False, Mode.POOLED), 40)


@pytest.mark.parametrize("kind", [Kind.CRASH, Kind.SILENT_CRASH, Kind.DEPARTURE])
def test_those_who_wait_take_over_from_a_lost_soloist(kind):
    with losing() as (simulation, scripts):
        await_solo(simulation, scripts[0])
        stopped_at = scripts[1].manager.step
        simulation.inject(Fault(kind, 0, machines=(0,)))
        assert simulation.run_until(lambda: max(steps(simulation)[1:]) > stopped_at + 5, 40)
        simulation.finish()
        assert_one_machines_result(scripts[2])


def test_a_soloist_that_only_slept_and_those_who_took_over_come_to_one_model():
    with losing() as (simulation, scripts):
        await_solo(simulation, scripts[0])
        simulation.inject(Fault(Kind.SLEEP, 0, seconds=21, machines=(0,)))
        simulation.run_until(lambda: False, 24)
        simulation.finish()
        assert_one_machines_result(scripts[0])


def test_they_come_back_when_the_steps_grow_longer():
    with losing() as (simulation, scripts):
        await_solo(simulation, scripts[0])
        simulation.run_until(lambda: False, 2)
        for script in scripts:
            script.slowness = 4
        assert simulation.run_until(lambda: len(scripts[0].rounds.members) == 3, 120)
        assert not simulation.run_until(lambda: len(scripts[0].rounds.members) < 3, 30)
        simulation.finish()
        assert_one_machines_result(scripts[1])


def test_a_newcomer_has_pooling_tried_again():
    with losing(late=1000) as (simulation, scripts):
        await_solo(simulation, scripts[0])
        simulation.start(3)
        assert simulation.run_until(lambda: len(scripts[0].rounds.members) == 4, 30)
        simulation.finish()
        assert_one_machines_result(simulation.scripts[3])


@pytest.mark.parametrize("kind", [None, Kind.CRASH])
def test_in_a_loop_of_ones_own_the_others_stay_as_idle_members(kind):
    with losing(is_own_loop=True) as (simulation, scripts):
        assert simulation.run_until(lambda: scripts[1].is_training and scripts[1].manager.plan.is_solo, 60)
        assert list(scripts[1].manager.shares().values()) == [1, 0, 0]
        simulation.run_until(lambda: False, 3)
        if kind:
            simulation.inject(Fault(kind, 0, machines=(0,)))
            assert simulation.run_until(lambda: scripts[1].manager.shares().get("m01"), 20)
        simulation.finish()
        if not kind:
            assert_one_machines_result(scripts[2])


@pytest.mark.parametrize("kind", [Kind.CRASH, Kind.FREEZE, Kind.SLEEP])
def test_a_fault_at_any_moment_around_the_change_breaks_no_rule(kind):
    for seed in range(12):
        with losing(seed=seed) as (simulation, scripts):
            assert simulation.run_until(lambda: mode(scripts[0]) not in (False, Mode.POOLED), 60, glance=0.01)
            simulation.inject(Fault(kind, 0, seconds=5, machines=(seed % 3,)))
            simulation.run_until(lambda: False, 5 + seed % 2)
            simulation.finish()
