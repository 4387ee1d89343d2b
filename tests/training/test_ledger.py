from itertools import accumulate, chain

from hypothesis import given
from hypothesis import strategies as st

from lightning_fleet.training.ledger import Ledger

members = st.sampled_from("abcde")
share_tables = st.dictionaries(members, st.sampled_from([1.0, 1.0, 0.1, 2.5]), min_size=1)


@st.composite
def ledgers(draw):
    bounds = list(accumulate(draw(st.lists(st.integers(1, 9), min_size=1, max_size=16)), initial=0))
    order = draw(st.permutations(range(bounds[-1])))
    return Ledger(order, bounds, draw(st.integers(1, 4)), draw(st.integers(1, 2)), draw(st.booleans()))


def flat(hands):
    return list(chain.from_iterable(hands))


def deal_the_rest(ledger, shares):
    return [ledger.deal(shares) for _ in range(ledger.step, ledger.steps)]


@given(ledgers(), share_tables)
def test_undisturbed_the_global_batches_are_the_loaders_whatever_the_shares(ledger, shares):
    edges = [*ledger.bounds[: -1 : ledger.span], ledger.bounds[-1]]
    batches = [flat(hands.values()) for hands in deal_the_rest(ledger, shares)]
    assert batches == [ledger.order[edges[step] : edges[step + 1]] for step in range(len(edges) - 1)]


@given(ledgers(), st.data())
def test_whoever_is_lost_each_sample_is_trained_on_once_or_still_owed(ledger, data):
    trained = []
    while ledger.step < ledger.steps:
        accumulated = min(data.draw(st.integers(1, 3)), ledger.steps - ledger.step)
        dealt = [ledger.deal(data.draw(share_tables)) for _ in range(accumulated)]
        contributors = data.draw(st.sets(members))
        trained += flat(hands.get(member, []) for hands in dealt for member in contributors)
        ledger.commit(contributors)
    assert sorted(trained + ledger.returned) == sorted(ledger.order)
    assert set(ledger.returned) <= set(flat(flat(hands.values() for hands in dealt)))


@given(ledgers(), share_tables, st.sets(members))
def test_a_forecast_comes_true_and_changes_nothing(ledger, shares, contributors):
    ledger.deal(shares)
    ledger.commit(contributors)
    assert list(ledger.forecast(shares)) == deal_the_rest(ledger, shares)


@given(ledgers(), share_tables, st.sets(members))
def test_the_committed_position_is_untouched_by_later_deals(ledger, shares, contributors):
    ledger.deal(shares)
    ledger.commit(contributors)
    returned = list(ledger.returned)
    deal_the_rest(ledger, shares)
    assert ledger.committed == (1, returned)


@given(ledgers(), share_tables, st.integers(0, 20))
def test_skipped_samples_are_dealt_later_or_still_owed(ledger, shares, step):
    ledger.skip_to(step)
    assert ledger.step == min(step, ledger.steps)
    dealt = flat(flat(hands.values() for hands in deal_the_rest(ledger, shares)))
    assert sorted(dealt + ledger.returned) == sorted(ledger.order)


def test_a_lost_share_is_repaid_a_little_at_a_time():
    ledger = Ledger(range(1600), range(0, 1601, 16), span=1)
    ledger.deal({"a": 1.0, "b": 1.0})
    ledger.commit(["a"])
    assert [len(ledger.deal({"a": 1.0})["a"]) for _ in range(5)] == [18, 18, 18, 18, 16]


def test_composed_batches_stay_whole_among_equal_members():
    ledger = Ledger(range(6), [0, 1, 6], span=2, keeps_batches=True)
    assert ledger.deal(dict.fromkeys("abc", 1.0)) == {"a": [0], "b": [1, 2, 3, 4, 5], "c": []}
