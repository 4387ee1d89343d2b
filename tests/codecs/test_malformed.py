"""Payloads that no encoder wrote."""

import ctypes
import mmap
import sys

import numpy as np
import pytest

from lightning_fleet.codecs import BLOCK, NAMES, codec
from lightning_fleet.errors import ProtocolError
from tests.codecs.samples import decoded, fixed_gradient

SEED = bytes(8)
BLOCK_WITH_ZEROS = SEED + b"\x80\xbf" + bytes(64)
TWO_VALUES = b"\x02\0\0\0" + b"\0\0" + b"\0\x3c" * 2


def fenced(data, *, before=False):
    """A copy with an unreadable page just after it, or `before` it, so that any access there crashes."""
    page = mmap.PAGESIZE
    size = -(-len(data) // page) * page
    pages = np.frombuffer(mmap.mmap(-1, size + page), np.uint8)
    if sys.platform != "win32":
        fence = ctypes.c_void_p(pages.ctypes.data + (0 if before else size))
        assert ctypes.CDLL(None).mprotect(fence, ctypes.c_size_t(page), 0) == 0
    start = page if before else size - len(data)
    pages[start : start + len(data)] = np.frombuffer(data, np.uint8)
    return pages[start : start + len(data)]


@pytest.mark.parametrize("name", NAMES)
def test_a_payload_of_any_other_length_is_refused(name):
    values = fixed_gradient()
    data, out = codec(name).encode(values).tobytes(), np.empty_like(values)
    for damaged in [*(data[:length] for length in range(len(data))), data + b"\0", data + bytes(3), data * 2]:
        with pytest.raises(ProtocolError, match=name):
            codec(name).decode(fenced(damaged), out)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("count", [0, 5 * BLOCK, 16 * BLOCK])
def test_a_payload_for_another_count_is_refused(name, count):
    with pytest.raises(ProtocolError):
        codec(name).decode(codec(name).encode(fixed_gradient()), fenced(bytes(4 * count)).view(np.float32))


@pytest.mark.parametrize(
    ("name", "count", "good", "bad"),
    [
        pytest.param("2bit", BLOCK, SEED + b"\0\0\0", SEED + b"\0\0\1", id="run past the end"),
        pytest.param(
            "2bit", BLOCK, BLOCK_WITH_ZEROS + b"\2\5\6", BLOCK_WITH_ZEROS + b"\2\5\5", id="position twice"
        ),
        pytest.param(
            "2bit", BLOCK, BLOCK_WITH_ZEROS + b"\x82\5\6", BLOCK_WITH_ZEROS + b"\x82\6\5", id="edges fall"
        ),
        pytest.param("2bit", BLOCK, BLOCK_WITH_ZEROS + b"\x81\5", BLOCK_WITH_ZEROS + b"\x80", id="no edges"),
        pytest.param(
            "2bit",
            BLOCK,
            BLOCK_WITH_ZEROS + bytes([31, *range(31)]),
            BLOCK_WITH_ZEROS + bytes([32, *range(32)]),
            id="long list",
        ),
        pytest.param("fp16", 1, b"\x7e\0\0\0", b"\x7f\0\0\0", id="exponent"),
        pytest.param("topk", 5, TWO_VALUES + b"\x24", TWO_VALUES + b"\x26", id="index past the end"),
        pytest.param("topk", 5, TWO_VALUES + b"\x0e", TWO_VALUES + b"\x0c", id="index twice"),
        pytest.param("topk", 5, TWO_VALUES + b"\x14", TWO_VALUES + b"\x04", id="too few indices"),
        pytest.param("topk", 5, TWO_VALUES + b"\x14", TWO_VALUES + b"\x54", id="too many indices"),
    ],
)
def test_each_rule_of_the_format_is_checked(name, count, good, bad):
    decoded(codec(name), fenced(good), count)
    with pytest.raises(ProtocolError):
        decoded(codec(name), fenced(bad), count)
