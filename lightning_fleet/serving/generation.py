"""One request: what to feed next, which token to pick, and what text is certain. No I/O here."""

from __future__ import annotations

import secrets
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from lightning_fleet.serving.problems import ApiError

PROMPT_CHUNK = 256  # tokens, so that a long prompt neither holds up other requests nor fills the memory
_DECODING_CONTEXT = 4  # tokens that decide, for one, whether the next begins with a space


@dataclass(frozen=True)
class Sampling:
    max_tokens: int
    temperature: float = 1.0
    top_p: float = 1.0
    seed: int | None = None
    stop: Sequence[str] = ()
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0


@dataclass(frozen=True)
class Finish:
    reason: Literal["stop", "length"]
    prompt_tokens: int
    completion_tokens: int


Event = str | Finish | ApiError


class Text:
    """Tokens to text, holding back half a character and whatever may yet become a stop string."""

    def __init__(
        self, decode: Callable[[list[int]], str], prompt: Sequence[int], stops: Sequence[str]
    ) -> None:
        self.has_stopped = False
        self._decode, self._stops = decode, stops
        self._known, self._new = list(prompt[-_DECODING_CONTEXT:]), list[int]()
        self._held = ""

    def add(self, tokens: list[int], *, is_last: bool) -> str:
        self._new += tokens
        whole = self._decode(self._known + self._new)
        added = whole[len(self._decode(self._known)) :]
        if is_last or (added and not added.endswith("\ufffd")):
            self._held, self._known, self._new = self._held + added, self._new, []
        if found := [index for stop in self._stops if (index := self._held.find(stop)) >= 0]:
            self.has_stopped = True
            return self._held[: min(found)]
        starts = (
            start
            for start in range(len(self._held))
            if any(stop.startswith(self._held[start:]) for stop in self._stops)
        )
        certain = len(self._held) if is_last else next(starts, len(self._held))
        text, self._held = self._held[:certain], self._held[certain:]
        return text


class Generation:
    def __init__(
        self,
        prompt: Sequence[int],
        sampling: Sampling,
        text: Text,
        end_tokens: Collection[int],
        emit: Callable[[Event], None],
    ) -> None:
        self.is_over = False
        self.generated = self.restarts = 0
        self._tokens, self._fed = list(prompt), 0
        self._sampling, self._text, self._end_tokens, self._emit = sampling, text, end_tokens, emit
        self._random = torch.Generator().manual_seed(
            secrets.randbits(63) if sampling.seed is None else sampling.seed
        )

    def next_tokens(self) -> list[int]:
        tokens = self._tokens[self._fed : self._fed + PROMPT_CHUNK]
        self._fed += len(tokens)
        return tokens

    def restart(self) -> None:
        """The caches are lost, so all that there is so far must be fed again."""
        self._fed, self.restarts = 0, self.restarts + 1

    def take(self, logits: Tensor) -> None:
        """The logits after the tokens that were last fed."""
        if self.is_over or self._fed < len(self._tokens):
            return
        if not logits.max().isfinite():
            cause = (
                "Its values overflow, which --dtype bfloat16 or float32 would prevent, or it cannot be split."
            )
            self.fail(ApiError(500, f"The model's output is not a number. {cause}"))
            return
        token = self._pick(logits)
        self._tokens.append(token)
        self.generated += 1
        is_end, is_full = token in self._end_tokens, self.generated >= self._sampling.max_tokens
        if text := self._text.add([] if is_end else [token], is_last=is_end or is_full):
            self._emit(text)
        if (has_stopped := is_end or self._text.has_stopped) or is_full:
            self.is_over = True
            self._emit(
                Finish(
                    "stop" if has_stopped else "length", len(self._tokens) - self.generated, self.generated
                )
            )

    def fail(self, error: ApiError) -> None:
        self.is_over = True
        self._emit(error)

    def _pick(self, logits: Tensor) -> int:
        sampling = self._sampling
        if self.generated and (sampling.frequency_penalty or sampling.presence_penalty):
            counts = torch.tensor(self._tokens[-self.generated :]).bincount(minlength=len(logits))
            logits = logits - sampling.frequency_penalty * counts - sampling.presence_penalty * (counts > 0)
        if sampling.temperature < 1e-4:
            return int(logits.argmax())
        chances, tokens = (logits / sampling.temperature).softmax(0), torch.arange(len(logits))
        if sampling.top_p < 1:
            chances, tokens = chances.sort(descending=True)
            chances = chances[: 1 + int((chances.cumsum(0) < sampling.top_p).sum())]
        # One draw for each token, whatever the chances, so that a seed gives the same text on any placement.
        totals = chances.double().cumsum(0)
        drawn = torch.rand(1, generator=self._random, dtype=torch.float64) * totals[-1]
        return int(tokens[torch.searchsorted(totals, drawn, right=True).clamp(max=len(totals) - 1)])
