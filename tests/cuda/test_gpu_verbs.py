"""Staging and GPUDirect over a real queue pair."""

import gpu
import numpy as np
import pytest
from gpu import MIB, foreign, only_on_double, put, traffic

import rdma_transport as rt
from rdma_transport import _core
from support import assert_same, eventually, pattern

pytestmark = [pytest.mark.verbs, pytest.mark.parametrize("link", ["verbs"])]
SIZE = 300_000


def move(a, b, tensor, expected, out=None):
    out = put(np.zeros(expected.size + 100, np.uint8))[100:] if out is None else out
    rt.wait_all([b.irecv("w", 0, out=out), a.isend("w", tensor)])
    assert_same(out if isinstance(out, np.ndarray) else out.get(), expected)


def test_staging_with_any_mix_of_ends(members):
    a, b = members()
    host = pattern(2 * MIB + 5000)
    move(a, b, put(host[:100]), host[:100])
    move(a, b, put(host), host)
    move(a, b, host, host)
    move(a, b, host[:200_000:2], host[:200_000:2].copy())
    move(a, b, put(host), host, np.zeros_like(host))
    assert traffic(a)["why"] == traffic(b)["why"] == "the gpudirect setting is off"


def test_a_failed_registration_falls_back(members, caplog):
    a, b = members(gpudirect=True)
    move(a, b, put(pattern(SIZE)), pattern(SIZE))
    if gpu.REAL and traffic(a)["path"] == "gpudirect":
        pytest.skip("this card has GPUDirect")
    for end in (a, b):
        assert traffic(end)["path"] == "staged"
        assert "both by dma-buf and as peer memory" in traffic(end)["why"]
    eventually(lambda: "GPUDirect failed" in caplog.text)


@only_on_double
@pytest.mark.parametrize(("card", "way"), [(1, "dma-buf"), (2, "peer memory")])
def test_gpudirect_copies_nothing_and_flushes(members, state, card, way):
    state.card = card
    a, b = members(gpudirect=True)
    pins = _core.count_mrs()
    for seed in range(2):
        move(a, b, put(pattern(SIZE, seed)), pattern(SIZE, seed))
    tensor = put(pattern(SIZE))
    with rt.register(source := foreign(tensor, data=(tensor.data.ptr, True))):
        move(a, b, source, pattern(SIZE))
        assert _core.count_mrs() == pins + 1
    assert (_core.count_mrs(), state.locked_bytes) == (pins, 0)
    for end in (a, b):
        assert traffic(end)["bytes"] == {"staged": 0, "ipc": 0, "gpudirect": 3 * SIZE}
        assert way in traffic(end)["why"]
    move(a, b, put(pattern(SIZE), managed=True), pattern(SIZE))
    assert "managed" in traffic(a)["why"]


@only_on_double
def test_gpudirect_does_not_inline_a_short_last_write(members, state):
    """The CPU copies inline data, and cannot read the double's memory."""
    state.card = 1
    a, b = members(gpudirect=True)
    move(a, b, put(pattern(MIB + 4)), pattern(MIB + 4))
    assert traffic(a)["bytes"]["gpudirect"] == MIB + 4


@only_on_double
def test_gpudirect_takes_the_pages_of_registered_or_dense_caches(members, state):
    state.card = 1
    a, b = members(gpudirect=True)
    page, count = 16 << 10, 160
    values = pattern(count * page).reshape(count, page)
    caches = [{name: put(values * end) for name in "kv"} for end in (1, 0)]

    def move_pages(chosen):
        before = np.array([traffic(end)["bytes"]["gpudirect"] if moved else 0 for end in (a, b)])
        sent, out = ({name: rt.Rows(it, chosen) for name, it in end.items()} for end in caches)
        sent["n"], out["n"] = np.array(3), np.array(0)
        rt.wait_all([b.irecv("w", 0, out=out), a.isend("w", sent)])
        moved.extend(chosen)
        assert out["n"] == 3
        for cache in caches[1].values():
            assert_same(cache.get()[moved], values[moved])
            assert not np.delete(cache.get(), moved, 0).any()
        return ([traffic(end)["bytes"]["gpudirect"] for end in (a, b)] - before).tolist()

    moved = []
    with rt.register(caches[0]), rt.register(caches[1]):
        assert move_pages([150, 3, 77]) == [6 * page] * 2
    assert move_pages([151, 4, 78]) == [0, 0]
    assert "not registered" in traffic(a)["why"]
    assert move_pages(range(159, 0, -2)) == [160 * page] * 2
