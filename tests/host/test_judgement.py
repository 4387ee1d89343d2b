import math

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from lightning_fleet.host import Condition, concerns, health


@pytest.mark.parametrize(
    "condition",
    [
        Condition(),
        Condition(0, 21.0, True, False, 0, 1),
        Condition(battery_percent=3.0, on_battery=False),
        Condition(battery_percent=3.0),
        Condition(on_battery=True),
    ],
)
def test_nothing_is_held_against_a_well_or_unknown_machine(condition):
    assert concerns(condition) == []
    assert health(condition) == 1


@pytest.mark.parametrize(
    "worsening",
    [
        [Condition(thermal_level=level) for level in range(5)],
        [Condition(memory_pressure=level) for level in range(3)],
        [Condition(battery_percent=percent, on_battery=True) for percent in (21, 20, 0)],
        [Condition(low_power=low) for low in (False, True)],
    ],
)
def test_each_step_for_the_worse_lowers_health(worsening):
    scores = [health(condition) for condition in worsening]
    assert scores == sorted(set(scores), reverse=True)


def test_concerns_add_up_and_the_gravest_comes_first():
    condition = Condition(2, 8.0, True, True, 2)
    assert [(concern.key, concern.reason) for concern in concerns(condition)] == [
        ("battery", "the battery is at 8%"),
        ("memory", "memory pressure is critical"),
        ("heat", "thermal pressure is heavy"),
        ("low_power", "low-power mode is on"),
    ]
    assert health(condition) == pytest.approx(0.25 * 0.5 * 0.75 * 0.8)


def test_slowing_down_lowers_health_at_a_nominal_thermal_level():
    assert [health(Condition(0), trend) for trend in (0.7, 1.3, math.nan)] == [0.7, 1, 1]


@given(
    st.builds(Condition, st.integers(), st.floats(), st.booleans(), st.booleans(), st.integers()), st.floats()
)
def test_any_report_from_a_peer_scores_within_range(condition, trend):
    assert 0 <= health(condition, trend) <= 1
    assert all(0 < concern.load < 1 and concern.advice for concern in concerns(condition))


def test_a_condition_is_small_on_the_wire():
    condition = Condition(2, 83.0, True, False, 1, 2**36)
    encoded = msgspec.msgpack.encode(condition)
    assert len(encoded) <= 32
    assert msgspec.msgpack.decode(encoded, type=Condition) == condition
