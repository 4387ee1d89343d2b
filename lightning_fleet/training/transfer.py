"""Typed messages and journal entries over a Group."""

from __future__ import annotations

from typing import TypeVar

import msgspec

from lightning_fleet.collectives.group import Group
from lightning_fleet.errors import ProtocolError
from lightning_fleet.membership import Entry, Heading
from lightning_fleet.net import Bytes

T = TypeVar("T")
encode = msgspec.msgpack.encode


def decode(payload: Bytes, kind: type[T]) -> T:
    try:
        return msgspec.msgpack.decode(payload.data, type=kind)
    except msgspec.DecodeError as error:
        raise ProtocolError(
            f"Another machine sent a message that this one cannot read ({error}). "
            "Install the same version of lightning-fleet on every machine."
        ) from None


def send_entry(group: Group, rank: int, tag: str, entry: Entry) -> None:
    group.send_blob(rank, tag, encode((entry.heading, len(entry.results))))
    for part in (*entry.notes, *entry.results):
        group.send_blob(rank, tag, part)


def receive_entry(group: Group, rank: int, tag: str) -> Entry:
    heading, results = decode(group.receive_blob(rank, tag), tuple[Heading, int])
    notes = tuple(group.receive_blob(rank, tag) for _ in heading.members)
    return Entry(heading, notes, tuple(group.receive_blob(rank, tag) for _ in range(results)))
