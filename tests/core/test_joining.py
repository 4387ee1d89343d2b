"""Newcomers to a script's own loop, and a job that starts without the machines that are late."""

import dataclasses

import numpy as np
import pytest

from lightning_fleet.elastic import history
from lightning_fleet.errors import PeerError, RendezvousError
from lightning_fleet.membership import Fleet
from lightning_fleet.membership.forming import LATE_VARIABLE
from testbed.simulator import Fault, Kind, Schedule, Simulation, script
from testbed.simulator.process import sleep
from testbed.simulator.referee import Referee
from testbed.simulator.script import BATCH_SIZE, Script
from tests.core.parts import steps, training

LOOPS = pytest.mark.parametrize("is_own_loop", [False, True], ids=["Trainer", "own loop"])


def arrives(machine, when):
    return Fault(Kind.LATE_JOIN, when, machines=(machine,))


@pytest.fixture
def late(tmp_path, monkeypatch):
    monkeypatch.setenv(LATE_VARIABLE, str(path := tmp_path / "late"))
    return path


@pytest.fixture
def _failures_allowed(monkeypatch):
    monkeypatch.setattr(Referee, "stopped", lambda self, me, *_, **__: self.left.add(me))


@pytest.mark.parametrize("sync_every", [1, 4])
def test_a_newcomer_deals_the_data_as_the_members_did_though_they_lost_a_machine(sync_every):
    faults = (Fault(Kind.CRASH, 12.0, machines=(1,)), arrives(3, 17.0))
    with training(4, nodes=3, is_own_loop=True, sync_every=sync_every, faults=faults) as (
        simulation,
        scripts,
    ):
        assert simulation.run_until(lambda: 3 in simulation.scripts, 20)
        missed = scripts[0].manager.step
        assert missed > 12
        assert simulation.recover() is not None  # the referee compares weights and samples at every step
        assert simulation.scripts[3] in simulation.live
        simulation.finish()


def test_a_newcomer_goes_on_with_another_donor():
    with training(4, nodes=3, is_own_loop=True, faults=(arrives(3, 20.0),)) as (simulation, _):
        assert simulation.run_until(lambda: len(found := steps(simulation)) == 4 and found[3] > 2, 30, 0.01)
        assert simulation.scripts[3].rounds.is_fast_forwarding
        simulation.inject(Fault(Kind.CRASH, 0, machines=(0,)))
        assert simulation.recover() is not None
        assert len(simulation.live) == 3
        simulation.finish()


def go_another_way(patch):
    def begin_pass(self, stock=Script._begin_pass):
        if self.rounds.is_fast_forwarding:
            self.rounds.exchange("a barrier")
        return stock(self)

    patch.setattr(Script, "_begin_pass", begin_pass)


def gather_too_much(patch):
    patch.setattr(history, "MAX_BYTES", 2000)


def call_a_trainer(patch):
    def begin_pass(self, stock=Script._begin_pass):
        with self.rounds.finishing_alone():
            return stock(self)

    patch.setattr(Script, "_begin_pass", begin_pass)


def fail_to_save(patch):
    patch.setattr(Script, "take", lambda self, held: 1 / 0)


@pytest.mark.usefixtures("_failures_allowed")
@pytest.mark.parametrize(
    ("trouble", "cause"),
    [
        (go_another_way, "has come to 'a barrier' where theirs came to 'start'"),
        (gather_too_much, "have carried more than 2"),
        (call_a_trainer, "has called Lightning's Trainer"),
        (fail_to_save, "could not be saved (ZeroDivisionError"),
    ],
)
def test_a_newcomer_that_cannot_join_is_refused_alone(trouble, cause, monkeypatch):
    trouble(monkeypatch)
    with training(3, nodes=2, is_own_loop=True, faults=(arrives(2, 6.0),)) as (simulation, scripts):
        assert simulation.run_until(lambda: 2 in simulation.scripts and simulation.scripts[2].error, 15)
        error = simulation.scripts[2].error
        assert isinstance(error, RendezvousError)
        assert cause in str(error)
        assert "all machines together" in str(error)
        assert set(simulation.live) == set(scripts)
        assert len(simulation.referee.views) == 1
        simulation.finish()


@pytest.mark.usefixtures("_failures_allowed")
@pytest.mark.parametrize("founder", [None, 2], ids=["a lender exits", "the owner is told"])
def test_a_newcomer_learns_at_once_that_the_job_has_ended(founder, monkeypatch):
    monkeypatch.setattr(Script, "is_complete", lambda self: False)
    with training(3, nodes=2, is_own_loop=True, faults=(arrives(2, 3.0),)) as (simulation, scripts):
        simulation.clock.run_until(10)
        newcomer = simulation.scripts[2]
        newcomer.fleet.settings = dataclasses.replace(newcomer.fleet.settings, lead=founder == 2)
        for each in scripts:
            each.wants_stop = True
        assert simulation.run_until(lambda: newcomer.fleet.closed, 10)
        assert newcomer.has_come_too_late == (founder is None)
        assert ("job ended" in str(newcomer.error)) == (founder == 2)
        assert all(each.has_finished for each in scripts)


def test_a_newcomer_never_runs_past_the_end_of_the_loop_without_the_weights(monkeypatch):
    def run_own_loop(self, stock=Script._run_own_loop):
        stock(self)
        for _ in range(20):  # a long evaluation, during which the newcomer arrives
            self.rounds.exchange("a test")
            sleep(0.5)

    monkeypatch.setattr(Script, "_run_own_loop", run_own_loop)
    monkeypatch.setattr(
        Script, "wants_stop", property(lambda self: self.manager.step > 8, lambda *_: None), False
    )
    with training(3, nodes=2, is_own_loop=True, faults=(arrives(2, 9.0),)) as (simulation, scripts):
        assert simulation.run_until(
            lambda: 2 in simulation.scripts and simulation.scripts[2].fleet.closed, 30
        )
        newcomer = simulation.scripts[2]
        assert newcomer.has_come_too_late
        assert 4 < newcomer.manager.step < scripts[0].manager.step
        assert all(each.has_finished for each in scripts)


def test_a_long_history_comes_in_excerpts(monkeypatch):
    monkeypatch.setattr(history, "_EXCERPT_BYTES", 300)
    with training(3, nodes=2, is_own_loop=True, faults=(arrives(2, 6.0),)) as (simulation, _):
        assert simulation.run_until(lambda: 2 in simulation.scripts, 10)
        assert simulation.run_until(lambda: len(simulation.scripts[0].rounds.members) == 3, 40)
        simulation.finish()


@LOOPS
def test_the_job_starts_without_the_late_and_has_the_global_batch_of_all(is_own_loop, late):
    faults = (arrives(1, 8.0), arrives(2, 14.0))
    with Simulation(Schedule(0, 3, faults, nodes=3, founder=0, is_own_loop=is_own_loop)) as simulation:
        for when, text in enumerate(["", "two", "-1", "1"], 1):
            late.write_text(text)
            simulation.clock.run_until(when)
            assert simulation.scripts[0].fleet.first_view is None
        late.write_text("2\n")
        simulation.clock.run_until(8)
        assert steps(simulation)[0] > 0
        simulation.clock.run_until(14)
        assert simulation.recover() is not None
        assert len(simulation.live) == 3
        simulation.finish()
        lead = simulation.scripts[0]
        trained = lead.model.weights[0, : lead.manager.step * 3 * BATCH_SIZE]
        np.testing.assert_allclose(trained, 1 / (3 * BATCH_SIZE), rtol=1e-5)


@pytest.mark.parametrize("options", [{"fixed": True}, {"needs_all": lambda: True}], ids=["fixed", "by rank"])
def test_a_fleet_that_needs_all_waits_for_the_late(options, late, monkeypatch):
    late.write_text("1")
    monkeypatch.setattr(script, "Fleet", lambda settings, **given: Fleet(settings, **given | options))
    monkeypatch.setattr(Script, "main", lambda self: self.fleet.open())
    with Simulation(Schedule(0, 2, (arrives(1, 5.0),), nodes=2, founder=0)) as simulation:
        simulation.clock.run_until(7)
        assert len(simulation.scripts[0].fleet.first_view.members) == 2


def test_nobody_gives_up_on_a_machine_that_is_still_fetching(late, monkeypatch):
    late.write_text("1")
    monkeypatch.setattr(
        script, "Fleet", lambda settings, **_: Fleet(dataclasses.replace(settings, timeout=2), fixed=True)
    )
    monkeypatch.setattr(Script, "main", lambda self: self.fleet.open())
    with Simulation(Schedule(0, 3, (arrives(2, 9.0),), nodes=3, founder=0)) as simulation:
        simulation.clock.run_until(11)
        assert len(simulation.scripts[1].fleet.first_view.members) == 3


def test_a_lender_that_was_away_longer_than_the_backlog_falls_out_and_joins_afresh(monkeypatch):
    monkeypatch.setattr("lightning_fleet.elastic.backlog.MAX_BYTES", 20_000)
    with training(4, nodes=3, is_own_loop=True, faults=(arrives(3, 22.0),)) as (simulation, scripts):
        simulation.inject(Fault(Kind.FREEZE, 0, seconds=15, machines=(2,)))
        simulation.clock.run_until(22)
        assert isinstance(scripts[2].error, PeerError)
        assert simulation.recover() is not None
        assert len(simulation.live) == 3
        simulation.finish()
