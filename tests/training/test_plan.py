"""The automatic plan, as arithmetic."""

import random
from dataclasses import replace
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lightning_fleet.config.settings import Settings
from lightning_fleet.training.tuning.plan import Network, Plan, Situation, choose, explain
from lightning_fleet.training.tuning.planner import Limits, Planner, options

AUTO = options(Settings(), Limits())
EXACT = "exact gradients at every step"


def room(mbit, shared=True, values=1_900_000, compute=0.25, members=4):
    network = Network(mbit * 1e6 / 8 / (members if shared else 1), 0.001, shared)
    return Situation(members, values, compute, members, network)


def wire_bits(plan):
    return room(100).transfer_seconds(plan.compression) / plan.sync_every


def test_a_fast_link_gets_exact_gradients_and_wifi_gets_local_steps():
    assert str(choose(room(10_000, shared=False), AUTO)) == EXACT
    assert choose(room(1000, shared=False), AUTO).sync_every == 1
    wifi = choose(room(100), AUTO)
    assert wifi.sync_every > 1
    assert room(100).overhead(wifi) < 0.1 * 0.25


@given(st.floats(1, 10_000), st.integers(10**4, 10**9), st.floats(0.01, 10), st.integers(2, 16))
def test_the_choice_is_close_to_the_best_and_never_slower_than_exact(mbit, values, compute, members):
    situation = room(mbit, True, values, compute, members)
    gains = [situation.gain(situation.plan(*option)) for option in AUTO]
    choice = choose(situation, AUTO)
    if situation.carries_exact_gradients:
        assert str(choice) == EXACT
    else:
        assert situation.gain(choice) >= max(gains[0], 0.97 * max(gains))


@pytest.mark.parametrize("latency", [0.0001, 0.005, 0.05])
@pytest.mark.parametrize("current", [None, Plan("2bit", 10)])
def test_round_trips_and_a_busy_processor_are_no_reason_to_lose_precision(latency, current):
    tiny = Situation(2, 42, 0.002, 2, Network(3e9 / 8, latency, is_shared=False))
    assert str(choose(tiny, AUTO, current)) == EXACT


def test_a_link_that_carries_exact_gradients_during_the_backward_pass_gets_them():
    assert str(choose(room(1000, shared=False), AUTO)) == EXACT
    assert str(choose(room(300, shared=False), AUTO)) != EXACT


def test_a_coarse_codec_is_not_free_when_one_machine_does_nearly_all_the_work():
    lopsided = replace(room(200, False, values=67_000, compute=0.01, members=2), strength=1.03, overlap=0)
    every_step = [option for option in AUTO if option[1] == 1]
    assert choose(lopsided, every_step).compression not in ("2bit", "1bit")


def test_slower_links_get_fewer_bytes():
    bits = [wire_bits(choose(room(mbit), AUTO)) for mbit in (3000, 300, 30, 3)]
    assert bits == sorted(set(bits), reverse=True)


@pytest.mark.parametrize("mbit", [10 * 1.5**step for step in range(18)], ids=round)
def test_noisy_measurements_do_not_move_the_plan_to_and_fro(mbit):
    chance, plans = random.Random(0), [choose(room(mbit), AUTO)]
    for _ in range(200):
        noisy = room(mbit * chance.uniform(0.97, 1.03), compute=0.25 * chance.uniform(0.98, 1.02))
        plans.append(choose(noisy, AUTO, plans[-1]))
    assert sum(before != after for before, after in pairwise(plans)) <= 2


def test_the_plan_becomes_exact_again_when_a_cable_arrives():
    assert str(choose(room(20_000, shared=False), AUTO, choose(room(100), AUTO))) == EXACT


def test_the_line_says_what_why_and_how_much():
    line = explain(room(100), Plan("2bit"))
    assert line.startswith("Plan: 2bit gradients at every step. A step computes for 0.25 s")
    assert "exact gradients take 3.6 s on a shared 100 Mbit/s channel. Expect to learn" in line
    assert f"{room(100).gain(Plan('2bit')):.1f}x as fast" in line
    assert "will not pay" not in line


def test_it_warns_when_pooling_will_not_pay():
    situation = room(5, values=10**9)
    assert "Pooling will not pay: try a cable" in explain(situation, choose(situation, AUTO))


@pytest.mark.parametrize(
    ("arguments", "limits", "codecs", "intervals"),
    [
        ({"compression": "int8"}, Limits(), {"int8"}, {1}),
        ({"compression": "int8", "sync_every": 7}, Limits(longest_interval=2), {"int8"}, {7}),
        (
            {"compression": "4bit", "sync_every": "auto"},
            Limits(longest_interval=12),
            {"4bit"},
            {1, 2, 3, 5, 10},
        ),
        ({}, Limits(must_repeat=True), {"none"}, {1}),
        ({"compression": "4bit", "sync_every": 3}, Limits(must_repeat=True), {"4bit"}, {3}),
        ({}, Limits(exact_only=True), {"none"}, {1}),
    ],
)
def test_what_the_user_names_is_kept(arguments, limits, codecs, intervals):
    found = options(Settings.resolve({}, **arguments), limits)
    assert [set(column) for column in zip(*found, strict=True)] == [codecs, intervals]


def test_the_network_is_measured_again_after_a_surprise_a_new_member_or_a_long_time():
    def planner_after(waits):
        planner = Planner.of(AUTO)
        planner.measured(room(100).network, members=4)
        for wait in waits:
            planner.observe(wait, 0.25 + wait)
        return planner

    assert not planner_after([0.01] * 20 + [3.0] + [0.01] * 5).wants_probe(4)
    assert planner_after([0.01] * 20 + [0.5] * 5).wants_probe(4)
    assert planner_after([0.01]).wants_probe(3)
    assert planner_after([0.01] * 500).wants_probe(4)


def test_the_plan_of_a_run_that_must_repeat_does_not_follow_the_network():
    def plans(**options):
        for mbit in (10, 20_000):
            (planner := Planner.of([("int8", 20)], **options)).reconsider(room(mbit), is_timed=True)
            yield planner.plan

    assert (len(set(plans())), len(set(plans(must_repeat=True)))) == (2, 1)


def on_local_steps(situation):
    planner = Planner.of(options(Settings(), Limits()))
    planner.measured(situation.network, situation.members)
    planner.reconsider(situation, is_timed=True)
    planner.is_announced = True
    assert planner.plan.sync_every > 1
    return planner


@pytest.mark.parametrize(("rounds", "has_changed"), [(1, False), (7, True)])
def test_local_steps_get_some_rounds_before_they_are_judged(rounds, has_changed):
    planner = on_local_steps(room(100))
    for _ in range(rounds):
        planner.observe(0.0, 0.25)
    planner.reconsider(room(100, compute=20), is_timed=True)
    assert planner.plan.is_exact == has_changed


@pytest.mark.parametrize(("steps", "has_changed"), [(2, False), (1000, True)])
def test_a_change_must_repay_the_merge_that_it_waits_for(steps, has_changed):
    planner = on_local_steps(room(100))
    before = planner.plan
    planner.reconsider(room(30), is_timed=True, steps_to_go=steps)
    assert (planner.plan != before) == has_changed


def test_buckets_grow_with_the_link():
    sizes = [room(mbit, values=20_000_000).plan("fp16", 1).bucket_size for mbit in (10, 200, 20_000)]
    assert sizes[0] == 1 << 16 < sizes[1] < sizes[2] == 1 << 20
    assert room(20_000).plan("none", 1).bucket_size > room(1000).plan("none", 1).bucket_size


def test_gradients_that_come_all_at_once_cannot_hide_their_traffic():
    plan = room(500).plan("fp16", 1)
    assert replace(room(500), overlap=0).overhead(plan) > room(500).overhead(plan) + 0.1


def test_the_overlap_is_the_usual_measured_one_and_at_most_a_backward_pass():
    planner = Planner.of(AUTO)
    assert planner.overlap(compute=1.0) == 0
    for seconds in (0.1, 5.0, 0.1):
        planner.observe_head_start(seconds)
    assert (planner.overlap(compute=1.0), planner.overlap(compute=0.1)) == (0.2, 2 / 3)
