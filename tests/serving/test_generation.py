"""Sampling, text and stops, on a vocabulary of bytes."""

from collections import Counter

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from lightning_fleet.serving.generation import PROMPT_CHUNK, Finish, Generation, Sampling, Text

END = 255


def decode(tokens):
    return bytes(tokens).decode(errors="replace")


def generate(sampling, logits_at, prompt=b">"):
    events = []
    generation = Generation(prompt, sampling, Text(decode, prompt, sampling.stop), {END}, events.append)
    while not generation.is_over:
        assert 0 < len(generation.next_tokens()) <= PROMPT_CHUNK
        generation.take(logits_at(generation.generated))
    return events


def saying(text):
    return lambda step: 99.0 * (torch.arange(256) == [*text.encode(), END][step])


@given(st.text("ab é🙂", max_size=12), st.lists(st.text("ab é🙂", min_size=1, max_size=3), max_size=3))
def test_the_pieces_are_whole_characters_and_end_before_the_first_stop(text, stops):
    *pieces, finish = generate(Sampling(99, stop=stops), saying(text))
    said = next(
        (text[:end] for end in range(len(text) + 1) if any(stop in text[:end] for stop in stops)), text
    )
    assert "".join(pieces) == said[: min((said.index(stop) for stop in stops if stop in said), default=None)]
    assert finish.reason == "stop"


def test_a_limit_releases_what_was_held_and_a_long_prompt_comes_in_chunks():
    events = generate(Sampling(3, stop=["bcd"]), saying("abcd"), prompt=b"x" * 600)
    assert events == ["a", "bc", Finish("length", 600, 3)]


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, [0.6, 0.3, 0.1]),
        ({"top_p": 0.7}, [2 / 3, 1 / 3, 0]),
        ({"top_p": 0}, [1, 0, 0]),
        ({"temperature": 0.5}, [36 / 46, 9 / 46, 1 / 46]),
    ],
)
def test_tokens_are_drawn_by_their_chances(changes, expected):
    logits = torch.zeros(256).index_put((torch.tensor(list(b"cab")),), torch.tensor([0.6, 0.3, 0.1])).log()
    counts = Counter(generate(Sampling(2000, seed=0, **changes), lambda step: logits)[:-1])
    assert [counts[letter] / 2000 for letter in "cab"] == pytest.approx(expected, abs=0.03)


def test_penalties_turn_it_away_from_what_it_has_said():
    logits = torch.zeros(256).index_put((torch.tensor(list(b"ab")),), torch.tensor([9.0, 8.0]))
    assert generate(Sampling(5, temperature=0, frequency_penalty=0.6), lambda step: logits)[:-1] == list(
        "aabab"
    )
    assert generate(Sampling(3, temperature=0, presence_penalty=2), lambda step: logits)[:-1] == list("aba")


def test_an_overflow_is_an_error_and_not_a_text():
    [error] = generate(Sampling(5), lambda step: torch.zeros(256).index_fill(0, torch.tensor(7), torch.nan))
    assert (error.status, "--dtype" in str(error)) == (500, True)
