"""OpenAI's responses, whole and as a stream of chunks."""

from __future__ import annotations

import secrets
import time
from typing import Any

from lightning_fleet.serving.generation import Finish

Json = dict[str, Any]


class Answer:
    def __init__(self, model: str, *, is_chat: bool) -> None:
        self._is_chat = is_chat
        self._common = {
            "id": f"{'chat' * is_chat}cmpl-{secrets.token_hex(12)}",
            "created": int(time.time()),
            "model": model,
        }

    def whole(self, text: str, finish: Finish) -> Json:
        content = (
            {"message": {"role": "assistant", "content": text, "refusal": None}}
            if self._is_chat
            else {"text": text}
        )
        kind = "chat.completion" if self._is_chat else "text_completion"
        return self._common | {"object": kind, "choices": [_choice(content, finish)], "usage": _usage(finish)}

    def opening(self) -> list[Json]:
        return (
            [self._chunk([_choice({"delta": {"role": "assistant", "content": ""}}, None)])]
            if self._is_chat
            else []
        )

    def piece(self, text: str, finish: Finish | None = None) -> Json:
        content: Json = {"delta": {"content": text} if text else {}} if self._is_chat else {"text": text}
        return self._chunk([_choice(content, finish)])

    def closing(self, finish: Finish, *, with_usage: bool) -> list[Json]:
        return [self.piece("", finish), *[self._chunk([]) | {"usage": _usage(finish)}] * with_usage]

    def _chunk(self, choices: list[Json]) -> Json:
        return self._common | {
            "object": "chat.completion.chunk" if self._is_chat else "text_completion",
            "choices": choices,
        }


def _choice(content: Json, finish: Finish | None) -> Json:
    return {"index": 0, **content, "logprobs": None, "finish_reason": finish.reason if finish else None}


def _usage(finish: Finish) -> Json:
    total = finish.prompt_tokens + finish.completion_tokens
    return {
        "prompt_tokens": finish.prompt_tokens,
        "completion_tokens": finish.completion_tokens,
        "total_tokens": total,
    }
