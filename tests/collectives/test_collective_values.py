import gc
import re
import weakref
from pathlib import Path

import numpy as np
import pytest
from calling import HALVES, REDUCTIONS, assert_in_step, on_all, reduced, values

import rdma_transport as rt
from rdma_transport import collectives
from rdma_transport._core import GROUP_LIMITS
from support import assert_same, loopback_cluster

# An emulated card is slow, and the algorithms do not depend on the link.
SIZES = [
    *((size, "shm") for size in (1, 2, 3, 4, 5)),
    (3, "tcp"),
    pytest.param(2, "verbs", marks=pytest.mark.verbs),
]
on_shm = pytest.mark.parametrize("link", ["shm"])


def check_every_collective(me, ranks, shape, dtype="float32", **group):
    size, position = len(ranks), ranks.index(me.rank)
    every = [values(shape, dtype, rank) for rank in ranks]
    mine, total = every[position], reduced("sum", every)

    assert_same(me.all_reduce(mine.copy(), **group), total)
    assert_same(me.all_gather(mine, **group), np.stack(every))
    for root in {0, size // 2}:
        assert_same(me.broadcast(mine.copy(), ranks[root], **group), every[root])
        got = me.reduce(mine.copy(), root=ranks[root], **group)
        assert_same(got, total if position == root else mine)
    if mine.ndim:
        assert_same(me.reduce_scatter(mine, **group), np.array_split(total, size)[position])
        shares = me.all_to_all(np.array_split(mine, size), **group)
        for share, theirs in zip(shares, every, strict=True):
            assert_same(share, np.array_split(theirs, size)[position])
    got = me.all_to_all(np.stack([mine + np.array(rank, dtype) for rank in ranks]), **group)
    assert_same(got, np.stack([it + np.array(me.rank, dtype) for it in every]))
    me.barrier(**group)
    assert_same(mine, values(shape, dtype, me.rank))


@pytest.mark.parametrize(("size", "link"), SIZES)
def test_shapes_that_do_not_divide_evenly(members, size, short_segments):
    def check(me):
        for shape in [(), (0,), (3, 0), (1,), (7, 3), (1, 300), (4099,)]:
            check_every_collective(me, list(range(size)), shape)

    on_all(members(size), check)


def test_large_tensors(members, link):
    # On verbs, just enough for each share to be registered and written in place.
    length = 100_001 if link == "verbs" else 3 * GROUP_LIMITS["segment"] // 4 + 1001
    everyone = members(3)
    on_all(everyone, lambda me: check_every_collective(me, [0, 1, 2], (length,), "int32"))
    assert {it["transport"] for it in everyone[0].stats()["peers"].values()} == {link}


@pytest.mark.parametrize(("size", "link"), [(3, "shm")])
def test_every_operation_and_dtype(members, size, short_segments):
    def check(me):
        for op, dtype in REDUCTIONS:
            for length in (11, 401):
                every = [values(length, dtype, rank) for rank in range(size)]
                assert_same(me.all_reduce(every[me.rank].copy(), op), reduced(op, every))

    on_all(members(size), check)


@pytest.mark.parametrize(("size", "fan_out", "link"), [(10, 8, "shm"), (7, 2, "shm")])
def test_more_members_than_talk_to_each_other(members, size, fan_out, short_segments, monkeypatch):
    monkeypatch.setitem(GROUP_LIMITS, "fan_out", fan_out)

    def check(me):
        for shape in [(5,), (701,)]:
            check_every_collective(me, list(range(size)), shape, "int64")
        for dtype in HALVES:
            assert me.all_reduce(np.full(1, 2.0**15, dtype), "mean") == 2**15
        return me.all_reduce(values(50, "float32", me.rank), "mean")

    means = on_all(members(size), check)
    assert len({mean.tobytes() for mean in means}) == 1
    expected = np.mean([values(50, "float32", rank) for rank in range(size)], axis=0)
    np.testing.assert_allclose(means[0], expected, atol=1e-6)


def _unaligned(array):
    moved = np.empty(array.nbytes + 1, np.uint8)[1:].view(array.dtype).reshape(array.shape)
    moved[...] = array
    return moved


@on_shm
@pytest.mark.parametrize(
    "lay_out",
    [
        np.asfortranarray,
        lambda array: np.repeat(array, 2, axis=-1)[..., ::2],
        lambda array: array[::-1].copy()[::-1],
        lambda array: array.astype(array.dtype.newbyteorder()),
        _unaligned,
    ],
    ids=["transposed", "stepped", "reversed", "swapped", "unaligned"],
)
def test_members_may_differ_in_layout(members, lay_out, short_segments):
    def check(me):
        arrange = lay_out if me.rank else np.copy
        for shape in [(4, 3), (40, 30)]:
            every = [values(shape, "float64", rank) for rank in range(2)]
            mine, total, half = every[me.rank], sum(every), shape[0] // 2
            rows = slice(me.rank * half, (me.rank + 1) * half)
            assert (me.all_reduce(arrange(mine.copy())) == total).all()
            assert (me.broadcast(arrange(mine.copy())) == every[0]).all()
            assert (me.reduce(arrange(mine.copy()), root=1) == (total if me.rank else mine)).all()
            for collective, expected in [
                (me.all_gather, np.stack(every)),
                (me.reduce_scatter, total[rows]),
                (me.all_to_all, np.concatenate([it[rows] for it in every])),
            ]:
                out = arrange(np.zeros_like(expected))
                assert collective(arrange(mine.copy()), out=out) is out
                assert (out == expected).all()

    on_all(members(), check)


@on_shm
def test_out_may_overlap_the_input(members):
    length = 40_000
    every = [values((3, length), "int32", rank) for rank in range(3)]

    def check(me):
        for row in range(3):
            mine = every[me.rank].copy()
            me.reduce_scatter(mine, out=mine[row : row + 1])
            assert_same(mine[row], sum(every)[me.rank])
            mine = every[me.rank].copy()
            me.all_gather(mine[row], out=mine)
            assert_same(mine, np.stack([it[row] for it in every]))
        mine = every[me.rank].copy()
        assert_same(me.all_to_all(mine, out=mine), np.stack([it[me.rank] for it in every]))

    on_all(members(3), check)


@on_shm
def test_a_large_all_reduce_sends_no_more_than_it_must(members):
    size, tensor_bytes = 4, 4 << 20
    everyone = members(size)
    on_all(everyone, lambda me: me.all_reduce(np.ones(tensor_bytes, np.uint8)))
    for endpoint in everyone:
        received = sum(it["bytes_received"] for it in endpoint.stats()["peers"].values())
        assert 0 <= received - 2 * tensor_bytes * (size - 1) // size < 1000


@on_shm
def test_buffers_and_numbers_are_tensors(members):
    def check(me):
        assert me.broadcast(bytearray(b"??") if me.rank else b"hi") == b"hi"
        assert me.all_gather(me.rank * 1.5).tolist() == [0, 1.5]

    on_all(members(), check)


@on_shm
def test_groups_run_at_once_on_threads_of_their_own(members, short_segments):
    everyone = members(4)
    groups = [[0, 1, 2, 3], [0, 2], [1, 2, 3], [3]]
    jobs = {id(it): [group for group in groups if it.rank in group] for it in everyone}

    def check(me):
        ranks = jobs[id(me.endpoint)].pop()
        # However it is written, it is the same group.
        written = [f"worker:{rank}" for rank in reversed(ranks)] if me.rank % 2 else ranks
        check_every_collective(me, ranks, (1001,), group=written)

    on_all([it for it in everyone for _ in jobs[id(it)]], check)
    assert_in_step(everyone)


@on_shm
def test_the_callers_keys_and_aborts_are_not_the_collectives(members):
    a, b = members()
    a.send("call", 7, step=1)
    a.abort(0)
    assert_in_step([a, b])
    assert_in_step([a, b])
    assert b.recv("call", step=1) == 7


def test_the_pages_example_runs_on_the_default_endpoint():
    page = Path(__file__).parents[2] / "docs" / "collectives.md"
    example = "".join(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))
    try:
        rt.init(loopback_cluster(1), rank=0)
        exec(example, names := {})
        assert names["ranks"].tolist() == [0]
        assert names["call"].done()
    finally:
        rt.shutdown()


def test_a_closed_endpoint_is_not_kept():
    with rt.Endpoint(loopback_cluster(1), rank=0) as endpoint:
        collectives.barrier(endpoint=endpoint)
    reference = weakref.ref(endpoint)
    del endpoint
    gc.collect()
    assert reference() is None
