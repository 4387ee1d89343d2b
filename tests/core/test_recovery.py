"""The recovery table, and the way of a machine through it."""

import functools
import itertools
import re
from pathlib import Path

import pytest

from lightning_fleet.elastic.recovery import TRANSITIONS, Event, State, next_state
from lightning_fleet.errors import PeerError
from lightning_fleet.training.tuning import plan
from testbed.simulator import Fault, Kind
from testbed.simulator.process import sleep
from tests.core.parts import states, steps, training


def test_the_docs_show_the_table():
    text = (Path(__file__).parents[2] / "docs/architecture.md").read_text("utf-8")
    rows = re.findall(r"^\| `([A-Z]+)` \| `([A-Z_]+)`.*\| `([A-Z]+)` \|$", text, re.MULTILINE)
    shown = {(State[state], Event[event]): State[after] for state, event, after in rows}
    assert shown == {key: after for key, after in TRANSITIONS.items() if key[1] is not Event.CLOSED}


def test_an_event_that_the_table_lacks_is_refused():
    for state, event in set(itertools.product(State, Event)) - TRANSITIONS.keys():
        with pytest.raises(AssertionError, match=f"{event.name} cannot happen"):
            next_state(state, event)


def follow(script):
    """The states that it will pass."""
    participant, way = script.rounds.participant, states([script])
    fire = participant._fire
    participant._fire = lambda event: fire(event) or way.append(participant._state.name)
    return way


@pytest.mark.parametrize("is_own_loop", [False, True], ids=["snapshot", "replay"])
@pytest.mark.parametrize("sync_every", [1, 4])
@pytest.mark.parametrize("sleeper", [0, 2], ids=["leader", "follower"])
def test_a_machine_that_sleeps_comes_back_by_way_of_a_donor(sleeper, sync_every, is_own_loop):
    with training(3, sync_every=sync_every, is_own_loop=is_own_loop) as (simulation, scripts):
        way, other = follow(scripts[sleeper]), scripts[1]
        simulation.inject(Fault(Kind.SLEEP, 0, seconds=12, machines=(sleeper,)))
        assert simulation.run_until(lambda: len(other.rounds.members) == 2, 10)
        assert simulation.run_until(lambda: len(other.rounds.members) == 3, 30), scripts[sleeper].error
        assert way[:6] == ["MEMBER", "RECONFIGURING", "STANDBY", "REPLAYING", "RECONFIGURING", "MEMBER"]
        assert simulation.recover() is not None
        simulation.finish()


@pytest.mark.parametrize("sync_every", [1, 4])
@pytest.mark.parametrize("victim", [0, 2], ids=["leader", "follower"])
@pytest.mark.parametrize("kind", [Kind.FREEZE, Kind.PARTITION])
def test_the_others_go_on_and_the_machine_returns(kind, victim, sync_every):
    links = tuple(link for link in itertools.permutations(range(3), 2) if victim in link)
    where = {"links": links} if kind is Kind.PARTITION else {"machines": (victim,)}
    with training(3, sync_every=sync_every) as (simulation, scripts):
        simulation.inject(Fault(kind, 0, seconds=12, **where))
        assert simulation.run_until(lambda: len(scripts[1].rounds.members) == 2, 10)
        assert simulation.run_until(lambda: len(scripts[1].rounds.members) == 3, 30)
        assert simulation.recover() is not None
        simulation.finish()


@pytest.mark.parametrize("frozen", [0, 1], ids=["leader", "follower"])
def test_one_of_two_goes_on_alone_and_they_merge_again(frozen):
    with training(2) as (simulation, scripts):
        other, before = scripts[1 - frozen], steps(simulation)[0]
        simulation.inject(Fault(Kind.FREEZE, 0, seconds=15, machines=(frozen,)))
        assert simulation.run_until(lambda: other.manager.step > before + 5, 14)
        assert simulation.run_until(lambda: len(other.rounds.members) == 2, 20)
        simulation.finish()


@pytest.mark.parametrize("sleeper", [0, 1], ids=["leader", "follower"])
def test_one_of_two_that_stood_still_commits_nothing_by_itself_and_so_returns(sleeper):
    with training(2, is_own_loop=True) as (simulation, scripts):

        def barrier(script):
            if script is scripts[sleeper]:
                sleep(1)  # until the other's note is here, so the round could be completed at once on waking
                simulation.inject(Fault(Kind.FREEZE, 0, seconds=5, machines=(sleeper,)))
                sleep(0)
            script.rounds.exchange("a barrier")

        assert len(set(steps(simulation))) == 1
        for script in scripts:
            script.before_next_step = functools.partial(barrier, script)
        other = scripts[1 - sleeper]
        assert simulation.run_until(lambda: len(other.rounds.members) == 1, 7)
        assert simulation.run_until(lambda: len(other.rounds.members) == 2, 20)
        simulation.finish()
        assert [script.error for script in scripts] == [None] * 2


@pytest.mark.parametrize("kind", [Kind.FREEZE, Kind.SLEEP])
def test_a_loop_comes_back_at_whatever_point_of_a_step_it_slept(kind):
    for hundredths in range(0, 80, 8):
        with training(3, is_own_loop=True, sync_every=2) as (simulation, scripts):
            simulation.clock.run_until(simulation.clock.now + hundredths / 100)
            simulation.inject(Fault(kind, 0, seconds=6, machines=(2,)))
            simulation.clock.run_until(simulation.clock.now + 6)
            assert simulation.recover() is not None
            assert [script.error for script in scripts] == [None] * 3


def test_two_see_a_round_fail_while_the_third_completes_it_and_freezes_through_the_retry():
    with training(3) as (simulation, (a, b, c)):

        def rounds():
            return [script.rounds.position.rounds for script in (a, b, c)]

        def barrier(script):  # a round with no work, which one hop completes
            if script is c:
                sleep(0.2)  # until the others have their step
                simulation.inject(Fault(Kind.ONE_WAY_CUT, 0, seconds=8, links=((2, 0), (2, 1))))
            script.rounds.exchange("a barrier")

        start = rounds()[0] + 1
        assert rounds() == [start - 1] * 3
        for script in (a, b, c):
            script.before_next_step = functools.partial(barrier, script)
        assert simulation.run_until(lambda: rounds() == [start, start, start + 1], 2, glance=0.002)
        simulation.inject(Fault(Kind.FREEZE, 0, seconds=8, machines=(2,)))
        assert simulation.run_until(lambda: rounds() == [start + 1] * 3, 5, glance=0.002)
        assert a.rounds.position == b.rounds.position != c.rounds.position
        assert simulation.run_until(lambda: states([c]) == ["STANDBY"], 8, glance=0.002)
        assert simulation.recover() is not None
        simulation.finish()


@pytest.mark.parametrize("kind", [Kind.CRASH, Kind.SILENT_CRASH, Kind.DEPARTURE])
@pytest.mark.parametrize("lost", [0, 1, 4])
def test_losing_one_machine_sends_no_other_to_stand_by(kind, lost):
    with training(5) as (simulation, scripts):
        journals = [script.rounds.participant.journal for script in scripts]
        simulation.inject(Fault(kind, 0, machines=(lost,)))
        assert simulation.recover() < (4.5 if kind is Kind.SILENT_CRASH else 1.5)
        assert [script.rounds.participant.journal for script in scripts] == journals


@pytest.mark.parametrize(("kind", "goes_on"), [(Kind.DEPARTURE, True), (Kind.CRASH, False)])
def test_one_of_four_goes_on_only_if_the_others_said_goodbye(kind, goes_on):
    with training(4) as (simulation, scripts):
        before = scripts[3].manager.step
        simulation.inject(Fault(kind, 0, machines=(0, 1, 2)))
        assert (simulation.recover() is not None) == goes_on
        simulation.clock.run_until(simulation.clock.now + 3)
        assert (scripts[3].manager.step > before + 1) == goes_on


def test_a_follower_that_slept_is_told_that_its_stream_has_ended():
    with training(3, nodes=2, faults=(Fault(Kind.LATE_JOIN, 4.0, machines=(2,)),)) as (simulation, scripts):
        donors = [script.rounds.participant.donor for script in scripts]
        assert simulation.run_until(lambda: any(donor.is_streaming for donor in donors), 5, glance=0.002)
        simulation.inject(Fault(Kind.SLEEP, 0, seconds=5, machines=(2,)))
        assert simulation.run_until(lambda: not any(donor.is_streaming for donor in donors), 5)
        assert simulation.recover() is not None


def test_a_loop_that_has_trained_on_by_itself_cannot_replay():
    with training(2, is_own_loop=True) as (simulation, scripts):
        simulation.inject(Fault(Kind.PARTITION, 0, seconds=8, links=((0, 1), (1, 0))))
        assert simulation.run_until(lambda: len(simulation.live) == 1, 15)
        assert sorted(type(script.error).__name__ for script in scripts) == ["NoneType", PeerError.__name__]
        assert any("trained on by itself" in str(script.error) for script in scripts)
        simulation.finish()


def test_a_machine_that_is_superseded_in_the_last_step_still_gets_the_result():
    with training(2) as (simulation, scripts):
        simulation.inject(Fault(Kind.PARTITION, 0, seconds=6, links=((0, 1), (1, 0))))
        assert simulation.run_until(lambda: all(len(each.rounds.members) == 1 for each in scripts), 5)
        assert simulation.run_until(lambda: len(scripts[0].fleet.view.members) == 2, 8, glance=0.002)
        simulation.finish()


def test_a_machine_that_only_slows_the_fleet_is_suspended_and_called_back_at_the_end():
    with training(3, may_suspend=True) as (simulation, scripts):
        scripts[1].slowness = 8
        assert simulation.run_until(lambda: states(scripts)[1] == "STANDBY", 120)
        away = steps(simulation)[0]
        assert simulation.run_until(lambda: steps(simulation)[0] > away + 10, 20), (
            away,
            steps(simulation),
            states(scripts),
        )
        assert states(scripts)[1] == "STANDBY"
        simulation.finish()


def test_rank_zero_is_never_suspended_since_it_writes_the_results():
    with training(3, may_suspend=True) as (simulation, scripts):
        scripts[0].slowness = 8
        assert not simulation.run_until(lambda: "STANDBY" in states(scripts), 120)


def test_a_machine_may_replay_the_decision_to_suspend_it(monkeypatch):
    """It sleeps through a long validation, after the merge that has shown it to be too slow."""
    monkeypatch.setattr(plan, "_MOST_FRAGMENTS", 1)  # or the next step would bring newer reports
    ways = []
    for step in (18, 19, 20):
        with training(3, sync_every=4, may_suspend=True) as (simulation, scripts):
            scripts[1].slowness = 8
            ways.append(follow(scripts[1]))

            def validate(script, step=step, simulation=simulation, slow=scripts[1]):
                if script.manager.step < step:
                    script.before_next_step = functools.partial(validate, script)
                    return
                script.manager.settle()
                if script is slow:
                    simulation.inject(Fault(Kind.SLEEP, 0, seconds=8, machines=(1,)))
                for _ in range(30):
                    sleep(0.5)
                    script.rounds.exchange("a long validation")

            for script in scripts:
                script.before_next_step = functools.partial(validate, script)
            assert simulation.run_until(lambda step=step: scripts[0].manager.step > step + 8, 200)
            simulation.finish()
    assert any(("REPLAYING", "STANDBY") in itertools.pairwise(way) for way in ways)
