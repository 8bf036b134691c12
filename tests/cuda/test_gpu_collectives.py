"""The collectives on tensors on a GPU."""

from concurrent.futures import ThreadPoolExecutor

import cupy
import numpy as np
import pytest
from gpu import LARGE, busy_stream, put, side_stream, slow_kernel

import rdma_transport as rt
from rdma_transport import collectives
from support.traffic import without_verbs

pytestmark = without_verbs


def on_both(pair, function):
    with ThreadPoolExecutor(2) as threads:
        return list(threads.map(function, (pair.a, pair.b)))


@pytest.mark.parametrize("length", [0, 6, LARGE // 8 * 2])
def test_every_collective_takes_them_beside_host_memory(pair, length):
    every = [np.arange(length, dtype=np.int32) * (rank + 1) for rank in range(2)]
    total, half = sum(every), length // 2

    def check(me):
        place, options = put if me.rank else np.copy, {"endpoint": me}
        mine, rows = every[me.rank], slice(me.rank * half, (me.rank + 1) * half)
        shuffled = np.concatenate([it[rows] for it in every])
        for got, expected in [
            (collectives.all_reduce(place(mine), **options), total),
            (collectives.all_reduce(place(np.repeat(mine, 2))[::2], **options), total),
            (collectives.broadcast(place(mine), 0, **options), every[0]),
            (collectives.all_gather(place(mine), **options), np.stack(every)),
            (
                collectives.reduce_scatter(place(mine), out=place(mine[:half]), **options),
                total[rows],
            ),
            (collectives.all_to_all(place(mine), out=place(mine), **options), shuffled),
        ]:
            assert np.array_equal(got if isinstance(got, np.ndarray) else got.get(), expected)

    on_both(pair, check)


def test_a_collective_follows_the_work_on_the_stream(pair):
    def reduce(me):
        values, ones = put(np.zeros(50_000, np.int32)), put(np.ones(50_000, np.int32))
        with side_stream():
            slow_kernel()
            cupy.copyto(values, ones)
            collectives.all_reduce(values, endpoint=me)
        return values.get()

    assert all((it == 2).all() for it in on_both(pair, reduce))


def test_a_time_out_names_the_stream_and_ends_once_its_kernel_has(pair):
    values = put(np.zeros(50_000, np.int32))
    group = collectives.Group(pair.a, name="g")
    with busy_stream() as stream:
        with stream, group.call(timeout=0.1) as call:
            call.all_reduce(values)
        with collectives.Group(pair.b, name="g").call() as other:
            other.all_reduce(np.zeros(50_000, np.int32))
        with pytest.raises(rt.TransferTimeoutError, match="CUDA stream"):
            other.wait(2)
    with pytest.raises(rt.TransferTimeoutError, match="CUDA stream"):
        call.wait(10)
    del call  # with the event of its copy back, which never started
