"""An `out` that does not fit fails its receive, and nothing else."""

import numpy as np
import pytest

import rdma_transport as rt
from support import assert_same, pattern
from support.traffic import LARGE, SMALL, both_sizes, flush, offer


@both_sizes
def test_mismatched_out_is_untouched_and_leaves_the_tensor_receivable(pair, size):
    tensor = pattern(size).view("<i4")
    count = tensor.size
    pair.a.send("w", tensor)
    pair.a.send("w", 2)
    for shape, dtype in [
        ((count + 1,), "<i4"),
        ((count - 1,), "<i4"),
        ((1, count), "<i4"),
        ((), "<i4"),
        ((0,), "<i4"),
        ((count,), "<u4"),
        ((count,), "<f4"),
        ((count,), ">i4"),
    ]:
        out = np.zeros(shape, dtype)
        with pytest.raises(rt.TensorMismatchError) as failure:
            pair.b.recv("w", 0, out=out)
        for detail in ("int32", tensor.shape, out.dtype.name, shape):
            assert str(detail) in str(failure.value)
        assert not out.any()
    with pytest.raises(rt.TensorMismatchError, match="mapping"):
        pair.b.recv("w", out={"": np.zeros_like(tensor)})
    assert_same(pair.b.recv("w", out=np.zeros_like(tensor)), tensor)
    assert pair.b.recv("w") == 2


@pytest.mark.parametrize("size", [SMALL, LARGE - 1, LARGE, LARGE + 1])
def test_a_tensor_is_not_written_into_an_offer_that_it_does_not_fit(pair, size):
    out = np.zeros(LARGE, np.int8)
    receive = offer(pair.a, pair.b, "w", out)
    send = pair.a.isend("w", pattern(size))
    with pytest.raises(rt.TensorMismatchError):
        receive.wait()
    assert_same(pair.b.recv("w"), pattern(size))
    send.wait()
    assert not out.any()


@both_sizes
def test_the_next_waiting_receive_gets_what_the_first_could_not_take(pair, size):
    wrong = pair.b.irecv("w", 0, out=np.zeros(size + 1, np.uint8))
    right = pair.b.irecv("w", 0, out=np.zeros(size, np.uint8))
    flush(pair.b, pair.a)
    pair.a.send("w", pattern(size))
    assert_same(right.wait(), pattern(size))
    assert isinstance(wrong.exception(), rt.TensorMismatchError)
