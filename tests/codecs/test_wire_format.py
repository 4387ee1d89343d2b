"""Golden bytes. A change breaks fleets of mixed versions; a failure on one processor, mixed hardware."""

import hashlib

import numpy as np
import pytest

from lightning_fleet.codecs import NAMES, codec
from tests.codecs.samples import decoded, fixed_gradient

# The payload's length and digest, and the digest of what it decodes to. Taken from the numpy reference.
GOLDEN = {
    "none": (7568, "a08b2cab7120b23d", "a08b2cab7120b23d"),
    "fp16": (3786, "a571a144fc4b8a63", "bdd13ee250c7f5e3"),
    "bf16": (3784, "d91da5b42013375f", "22d4ccc227e15880"),
    "int8": (2080, "0edeabc35268f818", "9fd0fad59da5ff90"),
    "4bit": (833, "cf5846cb5847a71f", "8067b452a3e6ec51"),
    "2bit": (449, "b7cce1145e6bc1b5", "59c75f72bd7b5378"),
    "1bit": (257, "e9c48319d17df55e", "311f358866b69bfe"),
    "topk": (378, "3671308d7b2bed4b", "12d9498c97fe45e8"),
}


def digest(array):
    return hashlib.sha256(array).hexdigest()[:16]


@pytest.mark.parametrize("name", NAMES)
def test_golden_digests(name):
    values = fixed_gradient()
    payload = codec(name).encode(values, seed=0x0123456789ABCDEF)
    assert (len(payload), digest(payload), digest(decoded(codec(name), payload, len(values)))) == GOLDEN[name]


@pytest.mark.parametrize(
    ("name", "fields"),
    [
        ("fp16", "0e00  0074 0000 00f9 006e"),
        ("bf16", "803f 0000 20c0 c03e"),
        ("topk", "01000000  0e00 00f9  06"),
        ("1bit", "0700000000000000  3dbc " + 4 * "00000000ffffffff" + " 83 01 02 04"),
    ],
)
def test_small_payloads_field_by_field(name, fields):
    assert codec(name, 2).encode(np.float32([1, 0, -2.5, 0.375]), seed=7).tobytes() == bytes.fromhex(fields)
