import pytest

from lightning_fleet.membership.gossip import CUT_AFTER, DEAD_AFTER, PROBE_AFTER, Liveness
from lightning_fleet.membership.messages import Probe, Vouch


def having_heard(**times):
    liveness = Liveness()
    for peer, time in times.items():
        liveness.heard(peer, time)
    return liveness


def test_a_peer_is_given_up_after_silence_and_comes_back_with_one_heartbeat():
    liveness = having_heard(a=0)
    assert liveness.reachable(DEAD_AFTER - 0.01) == {"a"}
    assert liveness.reachable(DEAD_AFTER) == set()
    liveness.heard("a", 60)
    assert liveness.reachable(60) == {"a"}


@pytest.mark.parametrize(("pause", "is_waking"), [(2, False), (DEAD_AFTER - 0.25, True), (60, True)])
def test_a_pause_that_the_others_may_have_noticed_leaves_time_for_their_news(pause, is_waking):
    liveness = Liveness()
    liveness.advance(0)
    assert liveness.is_waking(pause) == is_waking  # before the network's thread has run again
    liveness.advance(pause)
    assert liveness.is_waking(pause + 0.4) == is_waking
    assert not liveness.is_waking(pause + 0.6)


def test_the_word_of_a_witness_buys_time_but_not_for_ever():
    liveness = having_heard(a=0)
    liveness.vouched(Vouch("a", seconds_ago=0.1), CUT_AFTER - 1)
    assert liveness.reachable(CUT_AFTER - 0.01) == {"a"}
    assert liveness.reachable(CUT_AFTER) == set()


def test_a_witness_that_heard_no_more_than_we_did_buys_none():
    liveness = having_heard(a=0)
    liveness.vouched(Vouch("a", seconds_ago=1.4), 1.4)
    assert liveness.reachable(DEAD_AFTER) == set()


def test_word_of_a_forgotten_peer_does_not_bring_it_back():
    liveness = having_heard(a=0)
    liveness.forget("a")
    liveness.vouched(Vouch("a", 0), 1)
    assert liveness.reachable(1) == set()


def test_only_quiet_peers_are_probed_and_witnesses_take_turns():
    now = PROBE_AFTER + 0.1
    liveness = having_heard(quiet=0, long_gone=-60, **dict.fromkeys("abcde", now))
    first, second = list(liveness.probes(now)), list(liveness.probes(now))
    assert [probe for _, probe in first] == [Probe("quiet")] * 3
    assert {witness for witness, _ in first + second} == set("abcde")


def test_a_witness_vouches_only_for_a_peer_that_it_heard_lately():
    liveness = having_heard(a=0)
    assert liveness.answer(Probe("a"), 0.5) == Vouch("a", 0.5)
    assert liveness.answer(Probe("a"), PROBE_AFTER) is None
    assert liveness.answer(Probe("stranger"), 0) is None


def test_our_own_pause_is_not_held_against_others():
    liveness = having_heard(a=0)
    liveness.advance(0.5)
    liveness.advance(30.5)
    assert liveness.silence("a", 30.5) == pytest.approx(0.5)
