"""Trees and publications whose tensors are on a GPU."""

import cupy
import numpy as np
import pytest
from gpu import MIB, busy_stream, put, side_stream, slow_kernel

import rdma_transport as rt
from support import assert_same, pattern
from support.traffic import assert_idle, without_verbs

pytestmark = without_verbs


def test_a_tree_has_tensors_on_the_gpu_and_on_the_host(pair):
    tied, out = put(pattern(MIB)), put(pattern(MIB, 1))
    pair.a.send("state", rt.Tree({"w": [tied, tied], "count": np.arange(3), "epoch": 2}))
    got = pair.b.recv("state", out=rt.Tree({"w": [out, out], "count": put(np.zeros(3, int))}))
    assert got["w"][1] is out and got["epoch"] == 2 and got["count"].get().tolist() == [0, 1, 2]
    assert_same(out.get(), pattern(MIB))


@pytest.mark.parametrize("copy", [False, True])
@pytest.mark.parametrize("width", [8, 6000])
def test_shards_go_between_gpus_and_the_host(members, copy, width):
    *trainers, reader = members(3)
    whole = pattern(1000 * width).reshape(1000, width)
    for rank, trainer in enumerate(trainers):
        half = whole[500 * rank : 500 * rank + 500]
        state = {"gpu": put(half), "host": half}
        state = {name: rt.Shard(it, (500 * rank, 0), whole.shape) for name, it in state.items()}
        trainer.publish("w", state, copy=copy)
    expected = whole[100:, width // 2 :]
    out = {n: rt.Shard(put(expected * 0), (100, width // 2), whole.shape) for n in ("gpu", "host")}
    reader.fetch("w", [0, 1], out=out)
    for shard in out.values():
        assert_same(shard.tensor.get(), expected)
    assert_same(reader.fetch("w", [0, 1], framework="cupy")["gpu"].get(), whole)


def test_both_ends_wait_for_the_work_that_was_queued_at_the_call(pair):
    weights, fresh = put(pattern(MIB)), put(pattern(MIB, 1))
    out, seen = put(pattern(MIB, 2)), put(pattern(MIB))
    with side_stream():
        slow_kernel()
        cupy.copyto(weights, fresh)
        pair.a.publish("w", weights)
    assert_same(pair.b.fetch("w", 0), pattern(MIB, 1))
    with side_stream() as stream:
        slow_kernel()
        cupy.copyto(seen, out)
        pair.b.fetch("w", 0, out=out)
    stream.synchronize()
    assert_same(out.get(), pattern(MIB, 1))
    assert_same(seen.get(), pattern(MIB, 2))


def test_a_kernel_that_does_not_end_holds_up_no_close_and_no_cancel(pair):
    weights, out = put(pattern(MIB)), put(pattern(MIB, 1))
    with busy_stream() as stream:
        with stream:
            publication = pair.a.publish("w", weights)
            cancelled, closed = (pair.b.ifetch("other", 0, out=out) for _ in range(2))
        assert cancelled.cancel()
        reading = pair.b.ifetch("w", 0)
        with pytest.raises(rt.TransferTimeoutError):
            reading.wait(0.3)
        publication.close(0.1)
        with pytest.raises(rt.TransferCancelledError, match="the publisher closed step 0"):
            reading.wait()
        pair.b.close()
        assert isinstance(closed.exception(), rt.TransferCancelledError)
    assert_idle(pair.a)
