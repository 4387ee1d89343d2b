"""Arrays from one member to another. Any thread may call these at any time."""

from __future__ import annotations

import itertools
import struct

from lightning_fleet.collectives.arrays import (
    Array,
    as_bytes,
    as_chunk,
    as_text,
    chunks,
    describe,
    flat,
    flat_output,
)
from lightning_fleet.collectives.direct import check_rank
from lightning_fleet.collectives.group import Group
from lightning_fleet.errors import MismatchError, ProtocolError

# What is sent, in words; its serial number; its number of chunks. 64 bytes keep data aligned.
_HEAD = struct.Struct("<48sQQ")
_serials = itertools.count()


def send(group: Group, array: Array, rank: int, tag: int = 0) -> None:
    """Queue a copy of `array` for `rank`, without waiting for it to ask."""
    check_rank(group, rank)
    serial, pieces = next(_serials), chunks(flat(array))
    head = _HEAD.pack(describe(array).encode(), serial, len(pieces))
    group.send(rank, _head_tag(tag), head, *(as_bytes(piece.copy()) for piece in pieces[:1]))
    for piece in pieces[1:]:
        group.send(rank, _body_tag(serial), as_bytes(piece.copy()))


def receive(group: Group, out: Array, rank: int | None = None, tag: int = 0) -> int:
    """Fill `out` with the next array sent under `tag` by `rank`, or by anyone. Returns the sender."""
    if rank is not None:
        check_rank(group, rank)
    targets = chunks(flat_output(out))
    senders = group.others if rank is None else [rank]
    sender, _, first = group.receive_any((sender, _head_tag(tag)) for sender in senders)
    name = group.name(sender)
    if len(first) < _HEAD.size:
        raise ProtocolError(f"{name} sent a tensor without saying what it holds.")
    description, serial, count = _HEAD.unpack_from(first.data)
    rest = (group.receive(sender, _body_tag(serial)) for _ in range(count - 1))
    if as_text(description) != describe(out):
        for _ in rest:
            pass  # Nobody else would ever free it.
        raise MismatchError(
            f"{name} sent {as_text(description)} values under tag {tag}, but {group.name(group.rank)} "
            f"expects {describe(out)}. Give recv a tensor of the size and dtype that was sent."
        )
    if count != len(targets):
        raise ProtocolError(f"{name} sent a tensor in {count} chunks instead of {len(targets)}.")
    for target, payload in zip(targets, itertools.chain([first[_HEAD.size :]], rest), strict=False):
        target[...] = as_chunk(payload, target, name)
    return sender


def _head_tag(tag: int) -> str:
    return f"send/{tag}"


def _body_tag(serial: int) -> str:
    """Later chunks have a tag of their own, so that receivers who wait side by side cannot mix them."""
    return f"send/body/{serial}"
