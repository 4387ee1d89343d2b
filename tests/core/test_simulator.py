"""Random schedules of faults, and proof that the simulator notices a broken rule."""

import os
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor

import pytest
from msgspec.structs import replace

from lightning_fleet.config.settings import MAX_NODES
from lightning_fleet.elastic import handover
from lightning_fleet.elastic.state_transfer import Donor
from lightning_fleet.membership.election import Membership
from lightning_fleet.membership.journal import Position, decide
from lightning_fleet.training import Manager, TrainingState
from lightning_fleet.training.data.tracker import SampleTracker
from lightning_fleet.training.tuning import plan, state
from testbed.simulator import Fault, Kind, Schedule, simulate

# Chance seldom has a newcomer ask just while a delta is in flight, so some come at every step of an interval.
JOINS = [
    Schedule(seed, 3, (Fault(Kind.LATE_JOIN, 2 + seed / 4, machines=(2,)),), nodes=2, sync_every=4)
    for seed in range(20)
]
SCHEDULES = JOINS + [schedule for schedule in map(Schedule.draw, range(200)) if schedule.size <= 10]


def violation_of(seed):
    return simulate(Schedule.draw(seed)).violation


def test_hundreds_of_schedules_break_no_rule():
    reports = [simulate(schedule) for schedule in SCHEDULES]
    assert {report.schedule.seed: report.violation for report in reports if report.violation} == {}
    assert {fault.kind for schedule in SCHEDULES for fault in schedule.faults} == set(Kind)
    assert sum(report.recovery_seconds is not None for report in reports) > 0.85 * len(reports)


@pytest.mark.parametrize("seed", [3116, 3545, 9788, 78331, 86431])
def test_schedules_that_have_found_a_fault(seed):
    assert violation_of(seed) is None


@pytest.mark.slow
@pytest.mark.timeout(4 * 3600)
def test_a_hundred_thousand_schedules_break_no_rule():
    with ProcessPoolExecutor() as pool:
        found = pool.map(violation_of, range(100_000), chunksize=50)
        assert {seed: violation for seed, violation in enumerate(found) if violation} == {}


@pytest.mark.parametrize("size", [16, pytest.param(MAX_NODES, marks=pytest.mark.slow)])
def test_a_large_fleet_survives_its_leader(size):
    report = simulate(Schedule(0, size, (Fault(Kind.CRASH, 2.0, machines=(0,)),), nodes=size))
    assert report.violation is None
    assert report.recovery_seconds is not None


def test_a_seed_gives_one_trace_whatever_the_hash_seed():
    script = (
        "from testbed.simulator import Schedule, simulate\n"
        "for seed in range(8): print(simulate(Schedule.draw(seed, size=4)).trace)"
    )
    env = os.environ | {"PYTHONHASHSEED": "1"}
    theirs = subprocess.check_output([sys.executable, "-c", script], env=env, text=True).split()
    assert theirs == [simulate(Schedule.draw(seed, size=4)).trace for seed in range(8)]
    assert len(set(theirs)) == 8


# Each of these breaks one rule of the real code, which the simulator must notice.


def trust_step_numbers(patch):
    after = Position.after
    patch.setattr(
        Position, "after", lambda self, heading: replace(after(self, heading), digest=b"", samples=0)
    )


def ignore_the_quorum(patch):
    def lenient(standings):
        return decide({peer: replace(at, electorate=(peer,)) for peer, at in standings.items()})

    patch.setattr(handover, "decide", lenient)


def commit_with(patch, arguments):
    commit = SampleTracker.commit
    patch.setattr(SampleTracker, "commit", lambda self, *given: commit(self, *arguments(self, *given)))


def forget_lost_samples(patch):
    commit_with(patch, lambda self, _, pending: (set().union(*self.outstanding), pending))


def deal_trained_samples_again(patch):
    commit_with(patch, lambda self, contributors, pending: (contributors[1:], pending))


def commit_steps_that_a_fragment_lacks(patch):
    commit_with(patch, lambda self, contributors, pending: (contributors, max(0, pending - 1)))


def leave_the_outer_momentum_out_of_a_snapshot(patch):
    dump = TrainingState.dump
    patch.setattr(TrainingState, "dump", lambda self, convert: dump(self, convert) | {"outer_momentum": {}})


def take_a_snapshot_while_a_delta_is_in_flight(patch):
    patch.setattr(plan, "_MOST_FRAGMENTS", 1)  # which are in flight for longer
    patch.setattr(state, "_ASSUMED_STEP_SECONDS", 0.1)
    patch.setattr(Manager, "serve_snapshots", lambda self, snapshots: self._joining.serve(snapshots))


def never_take_a_machine_back(patch):
    patch.setattr(Membership, "get_ready", lambda self: None)


def never_end_a_stream(patch):
    patch.setattr(Donor, "release", lambda self, peers=None: None)


@pytest.mark.parametrize(
    ("mistake", "complaint"),
    [
        (trust_step_numbers, "different states"),
        (ignore_the_quorum, "under half"),
        (forget_lost_samples, "was dropped"),
        (deal_trained_samples_again, "counts twice"),
        (commit_steps_that_a_fragment_lacks, "was dropped"),
        (leave_the_outer_momentum_out_of_a_snapshot, "different states"),
        (take_a_snapshot_while_a_delta_is_in_flight, "was dropped"),
        (never_take_a_machine_back, "No recovery"),
        (never_end_a_stream, "No recovery"),
    ],
)
def test_a_broken_rule_is_caught(mistake, complaint, monkeypatch):
    mistake(monkeypatch)
    assert any(complaint in (simulate(schedule).violation or "") for schedule in SCHEDULES)
