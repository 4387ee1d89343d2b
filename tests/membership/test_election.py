import random
from itertools import permutations

import pytest

from lightning_fleet.membership.election import QUIET_SECONDS, Membership
from lightning_fleet.membership.messages import Goodbye, Phase, Profile, View

TICK = 0.05


class Room:
    """State machines wired together. Messages take one tick, unless their link is cut or stalled."""

    def __init__(self, names, **profile):
        self.now = 0.0
        self.members = {}
        self.cut = set()
        self.stalled = set()
        self._mail = []
        for name in names:
            self.add(name, **profile)

    def __getitem__(self, name):
        return self.members[name]

    def add(self, name, **profile):
        self.members[name] = Membership(name, Profile(name, **profile), self.now)

    def run(self, seconds):
        for _ in range(round(seconds / TICK)):
            self.now += TICK
            mail, self._mail = self._mail, []
            for link, message in mail:
                if link in self.stalled:
                    self._mail.append((link, message))
                elif link not in self.cut and link[1] in self.members:
                    self._post(link[1], self[link[1]].receive(link[0], message, self.now))
            for name, member in self.members.items():
                self._post(name, member.tick(self.now))
                strangers = [other for other in self.members if other != name and other not in member.peers]
                self._post(name, [(other, member.heartbeat()) for other in strangers])
        return self

    def view_of(self, names):
        """The members of the one view that all of `names` hold."""
        (view,) = {self[name].view for name in names}
        return view and "".join(view.members)

    def _post(self, sender, outgoing):
        self._mail += [((sender, peer), message) for peer, message in outgoing]


def formed(names, **profile):
    room = Room(names, nodes=len(names), **profile).run(1)
    assert {member.view for member in room.members.values()} == {View(1, tuple(names))}
    return room


def one_way(senders, receivers):
    return {(a, b) for a in senders for b in receivers}


def between(side, other):
    return one_way(side, other) | one_way(other, side)


def test_one_that_hears_of_the_first_view_at_second_hand_does_not_take_the_lead():
    room = Room("abc").run(1)
    room.run(QUIET_SECONDS - 1.5).stalled = {("a", "b")}
    assert room.run(1).view_of("abc") == "abc"
    room.stalled = set()
    assert room.run(1)["b"].view == View(1, tuple("abc"))


@pytest.mark.parametrize("was_frozen", [False, True])
def test_a_returning_leader_takes_the_others_in_together_whichever_link_comes_back_first(was_frozen):
    for chance in map(random.Random, range(60)):
        room = formed("abc")
        if was_frozen:
            room.stalled, frozen = between("a", "bc"), room.members.pop("a")
            room.run(6).members["a"] = frozen
        else:
            room.cut = between("a", "bc")
            room.run(6).cut = set()
        back_at = {link: chance.randrange(12) for link in permutations("abc", 2)}
        for tick in range(60):
            room.stalled = {link for link, when in back_at.items() if tick < when}
            assert room.run(TICK).view_of("a") in (None if was_frozen else "a", "abc")
        assert room.view_of("abc") == "abc"


@pytest.mark.parametrize("sleeper", "ab")
def test_one_of_two_that_wakes_never_goes_on_alone(sleeper):
    room = formed("ab")
    room.stalled, frozen = between("a", "b"), room.members.pop(sleeper)
    room.run(6).members[sleeper] = frozen
    room.stalled = set()
    assert {room.run(TICK).view_of(sleeper) for _ in range(20)} == {None, "ab"}
    assert room.view_of("ab") == "ab"


def test_a_leader_that_wakes_unheard_goes_on_alone_in_the_end():
    room = formed("ab")
    room.stalled, frozen = between("a", "b"), room.members.pop("a")
    room.run(6).members["a"] = frozen
    room.stalled = one_way("a", "b")
    assert room.run(1).view_of("a") is None
    assert room.run(2).view_of("a") == "a"


def test_a_senior_newcomer_that_lacks_a_link_does_not_displace_a_member():
    room = formed("ac")
    room.cut = between("b", "ac")
    room.add("b", nodes=1)
    room.run(1).cut = between("b", "c")
    assert {room.run(TICK).view_of("a") for _ in range(20)} == {"ac"}


def test_guests_start_nothing_until_the_founder_comes():
    room = Room("ab", nodes=2, guest=True).run(10)
    assert room.view_of("ab") is None
    room.add("z", nodes=3, founder=True)
    assert room.run(1).view_of("abz") == "zab"


def test_the_founder_leads_whatever_its_name():
    room = Room("ab", nodes=3)
    room.add("z", nodes=3, founder=True)
    assert room.run(1).view_of("abz") == "zab"


def test_the_first_view_waits_for_the_most_that_anyone_asks_for():
    room = Room("a")
    room.add("b", nodes=3)
    assert room.run(10).view_of("ab") is None
    room.add("c")
    assert room.run(1).view_of("abc") == "abc"


def test_without_a_count_the_fleet_starts_when_nobody_new_has_come():
    room = Room("a").run(QUIET_SECONDS - 0.5)
    room.add("b")
    assert room.run(QUIET_SECONDS - 0.5).view_of("ab") is None
    assert room.run(1).view_of("ab") == "ab"


def test_a_latecomer_stands_by_and_then_ranks_last():
    room = formed("bc")
    room.add("a")
    assert room.run(1)["a"].phase is Phase.STANDBY
    assert room["b"].view == View(1, ("b", "c"))
    room["a"].get_ready()
    assert room.run(1).view_of("abc") == "bca"


def test_a_fixed_fleet_keeps_its_view_and_takes_nobody_in():
    room = formed("abc", fixed=True)
    del room.members["a"]
    room.add("d", fixed=True)
    assert room.run(10).view_of("bc") == "abc"
    assert room["d"].phase is Phase.FORMING


@pytest.mark.parametrize("stalled", [between("a", "b"), between("c", "abd"), between("abcd", "abcd")])
def test_a_link_that_stalls_250_ms_every_few_seconds_drops_nobody(stalled):
    room = formed("abcd")
    for _ in range(20):
        room.stalled = stalled
        room.run(0.25).stalled = set()
        room.run(2.85)
    assert {member.view for member in room.members.values()} == {View(1, tuple("abcd"))}


@pytest.mark.parametrize("silent", "abd")
def test_a_silent_member_is_out_within_three_and_a_half_seconds(silent):
    room, rest = formed("abcd"), "abcd".replace(silent, "")
    del room.members[silent]
    assert room.run(2.5).view_of(rest) == "abcd"
    assert room.run(1).view_of(rest) == rest


@pytest.mark.parametrize("gone", "ac")
def test_a_goodbye_ends_the_view_at_once(gone):
    room, rest = formed("abc"), "abc".replace(gone, "")
    del room.members[gone]
    for name in rest:
        room[name].receive(gone, Goodbye(None), room.now)
    assert room.run(0.2).view_of(rest) == rest


def test_witnesses_carry_a_member_over_a_cut_of_one_link():
    room = formed("abc")
    room.cut = between("a", "c")
    room.run(3.8).cut = set()
    assert room.run(5)["a"].view == View(1, tuple("abc"))


def test_of_two_that_cannot_hear_each_other_the_junior_is_left_out():
    room = formed("abcd")
    room.cut = between("b", "c")
    assert room.run(6).view_of("abd") == "abd"
    assert room["c"].view is None


def test_the_sides_of_a_split_each_elect_and_then_merge():
    room = formed("abcd")
    room.cut = between("ac", "bd")
    assert (room.run(4).view_of("ac"), room.view_of("bd")) == ("ac", "bd")
    room.cut = set()
    assert room.run(1).view_of("abcd") == "abcd"


def test_a_leader_that_is_heard_but_deaf_is_replaced():
    room = formed("abc")
    room.cut = one_way("bc", "a")
    assert room.run(6).view_of("bc") == "bc"


def test_members_that_missed_their_first_view_still_take_their_places():
    """Had they stood by, the leader would lack a quorum for good, and they a donor."""
    room = Room("abc", nodes=3)
    while room["a"].view is None:
        room.run(TICK)
    room.cut = between("a", "bc")
    assert room.run(5).view_of("a") == "a"
    room.cut = set()
    assert room.run(1).view_of("abc") == "abc"


def test_a_member_that_missed_its_first_view_stands_by_once_the_others_have_trained():
    room = Room("ab", nodes=2)
    while room["a"].view is None:
        room.run(TICK)
    room.cut = between("a", "b")
    room.run(5)["a"].progress = 1
    room.run(1).cut = set()
    assert room.run(1)["b"].phase is Phase.STANDBY


def test_a_late_goodbye_brings_a_new_view_so_that_the_quorum_is_counted_again():
    room = formed("abc")
    del room.members["b"], room.members["c"]
    before = room.run(4)["a"].view
    room["a"].receive("b", Goodbye(None), room.now)
    assert room.run(1)["a"].view == before  # as long as nobody has found it short of one
    room["a"].note_shortfall(before, ())
    assert room.run(1)["a"].view == View(before.number + 1, ("a",))
