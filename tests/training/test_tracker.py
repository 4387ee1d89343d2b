from itertools import accumulate, chain

from hypothesis import given
from hypothesis import strategies as st

from lightning_fleet.training.data.tracker import SampleTracker

members = st.sampled_from("abcde")
share_tables = st.dictionaries(members, st.sampled_from([1.0, 1.0, 0.1, 2.5]), min_size=1)


@st.composite
def trackers(draw):
    bounds = list(accumulate(draw(st.lists(st.integers(1, 9), min_size=1, max_size=16)), initial=0))
    order = draw(st.permutations(range(bounds[-1])))
    return SampleTracker(order, bounds, draw(st.integers(1, 4)), draw(st.integers(1, 2)), draw(st.booleans()))


def flat(local_batches):
    return list(chain.from_iterable(local_batches))


def deal_the_rest(tracker, shares):
    return [tracker.deal(shares) for _ in range(tracker.step, tracker.steps)]


@given(trackers(), share_tables)
def test_undisturbed_the_global_batches_are_the_loaders_whatever_the_shares(tracker, shares):
    edges = [*tracker.bounds[: -1 : tracker.span], tracker.bounds[-1]]
    batches = [flat(local_batches.values()) for local_batches in deal_the_rest(tracker, shares)]
    assert batches == [tracker.order[edges[step] : edges[step + 1]] for step in range(len(edges) - 1)]


@given(trackers(), st.data())
def test_whoever_is_lost_each_sample_is_trained_on_once_or_still_owed(tracker, data):
    trained = []
    while tracker.step < tracker.steps:
        accumulated = min(data.draw(st.integers(1, 3)), tracker.steps - tracker.step)
        dealt = [tracker.deal(data.draw(share_tables)) for _ in range(accumulated)]
        contributors = data.draw(st.sets(members))
        trained += flat(local_batches.get(member, []) for local_batches in dealt for member in contributors)
        tracker.seal()
        tracker.commit(contributors)
    assert sorted(trained + tracker.returned) == sorted(tracker.order)
    assert set(tracker.returned) <= set(flat(flat(local_batches.values() for local_batches in dealt)))


def test_pending_steps_are_dealt_again_if_their_machine_is_lost_and_committed_ones_are_not():
    tracker = SampleTracker(range(8), range(0, 9, 2), span=1)
    for _ in range(3):
        tracker.deal({"a": 1.0, "b": 1.0})
        tracker.seal()
    tracker.commit(["a", "b"], pending=2)
    tracker.deal({"a": 1.0, "b": 1.0})
    tracker.commit(["a"], pending=1)
    assert (tracker.returned, tracker.outstanding) == ([3, 5, 7], [{"a": [4]}, {"a": [6]}])


@given(trackers(), share_tables, st.sets(members))
def test_a_forecast_comes_true_and_changes_nothing(tracker, shares, contributors):
    tracker.deal(shares)
    tracker.commit(contributors)
    assert list(tracker.forecast(shares)) == deal_the_rest(tracker, shares)


@given(trackers(), share_tables, st.sets(members))
def test_the_committed_position_is_untouched_by_later_deals(tracker, shares, contributors):
    tracker.deal(shares)
    tracker.commit(contributors)
    returned = list(tracker.returned)
    deal_the_rest(tracker, shares)
    assert tracker.committed == (1, returned)


@given(trackers(), share_tables, st.integers(0, 20))
def test_skipped_samples_are_dealt_later_or_still_owed(tracker, shares, step):
    tracker.skip_to(step)
    assert tracker.step == min(step, tracker.steps)
    dealt = flat(flat(local_batches.values() for local_batches in deal_the_rest(tracker, shares)))
    assert sorted(dealt + tracker.returned) == sorted(tracker.order)


def test_a_lost_share_is_repaid_a_little_at_a_time():
    tracker = SampleTracker(range(1600), range(0, 1601, 16), span=1)
    tracker.deal({"a": 1.0, "b": 1.0})
    tracker.commit(["a"])
    assert [len(tracker.deal({"a": 1.0})["a"]) for _ in range(5)] == [18, 18, 18, 18, 16]


def test_composed_batches_stay_whole_among_equal_members():
    tracker = SampleTracker(range(6), [0, 1, 6], span=2, keeps_batches=True)
    assert tracker.deal(dict.fromkeys("abc", 1.0)) == {"a": [0], "b": [1, 2, 3, 4, 5], "c": []}
