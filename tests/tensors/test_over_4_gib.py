"""Sizes and offsets that do not fit in 32 bits."""

import mmap

import numpy as np
import pytest

from support import assert_same, pattern
from support.traffic import offer, without_verbs

SIZE = (4 << 30) + (3 << 20) + 5
MARK = 4096
# Each gibibyte's boundary is straddled, and so is every 61st mebibyte.
PLACES = sorted(
    {*range(0, SIZE - MARK, 61 << 20), *((gib << 30) - 99 for gib in range(1, 5)), SIZE - MARK}
)


@pytest.fixture
def huge():
    """Zeros but for the marks. Pages that are only read take no memory."""
    tensor = np.frombuffer(mmap.mmap(-1, SIZE, flags=mmap.MAP_PRIVATE), np.uint8)
    for seed, place in enumerate(PLACES):
        tensor[place : place + MARK] = pattern(MARK, seed)
    return tensor


def check_and_spoil(got):
    assert (got.dtype, got.shape) == (np.uint8, (SIZE,))
    for seed, place in enumerate(PLACES):
        assert_same(got[place : place + MARK], pattern(MARK, seed))
        got[place : place + MARK] = 0
    assert got.max() == 0
    got[:] = 0xFF


@pytest.mark.slow
@pytest.mark.timeout(600)
@without_verbs
def test_a_tensor_over_4_gib_arrives_whole_whoever_comes_first(pair, huge):
    send = pair.a.isend("w", huge)
    got = pair.b.recv("w", timeout=240)
    send.wait()
    check_and_spoil(got)

    receive = offer(pair.a, pair.b, "w", got)
    pair.a.send("w", huge, timeout=240)
    check_and_spoil(receive.wait(240))
    assert pair.b.stats()["peers"]["worker:0"]["bytes_received"] // SIZE == 2


@pytest.mark.slow
@without_verbs
def test_strides_over_4_gib_are_followed_at_both_ends(pair, huge):
    ends = np.lib.stride_tricks.as_strided(huge, (2, MARK), (SIZE - MARK, 1))
    first, last = pattern(MARK, 0), pattern(MARK, len(PLACES) - 1)
    pair.a.send("w", ends)
    pair.b.recv("w", out=ends[::-1])
    assert_same(huge[:MARK], last)
    assert_same(huge[-MARK:], first)
