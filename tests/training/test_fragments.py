"""Cutting a model into fragments."""

from types import SimpleNamespace

from hypothesis import given
from hypothesis import strategies as st

from lightning_fleet.training.sync.fragments import cut
from lightning_fleet.training.tuning.plan import Plan


def tensors(sizes):
    return [SimpleNamespace(name=str(index), size=size) for index, size in enumerate(sizes)]


@given(st.lists(st.integers(0, 10**6), min_size=1, max_size=40), st.integers(2, 50), st.data())
def test_every_tensor_leaves_once_in_an_interval_and_lands_before_the_next_leaves(sizes, interval, data):
    plan = Plan("2bit", interval, data.draw(st.integers(1, interval)), data.draw(st.integers(0, interval)))
    fragments = cut(tensors(sizes), plan)
    assert [each for fragment in fragments for each in fragment.parameters] == tensors(sizes)
    turns = [*(fragment.turn for fragment in fragments), fragments[0].turn + interval]
    for fragment, following in zip(fragments, turns[1:], strict=True):
        assert 1 <= fragment.turn <= interval
        assert 1 <= fragment.delay <= min(following - fragment.turn, interval // 2)


def test_a_large_tensor_gets_the_time_that_it_needs():
    fragments = cut(tensors([400, 100, 100, 100, 100]), Plan("2bit", 8, fragments=8, delay=8))
    assert [(each.turn, each.delay) for each in fragments] == [(1, 4), (5, 1), (6, 1), (7, 1), (8, 1)]
