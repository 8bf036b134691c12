import numpy as np
import pytest
from calling import HALVES, REALS, REDUCTIONS, reduced, values

from rdma_transport.collectives._kernels import Reducer
from support import assert_same

pytestmark = pytest.mark.parametrize("portable", [False, True], ids=["best", "portable"])


def fold(op, inputs, portable, out=None):
    out = np.empty_like(inputs[0]) if out is None else out
    Reducer(op, out.dtype.name, portable).fold(inputs, out, len(inputs))
    return out


def with_one_nan(array):
    return np.where(np.isnan(array), np.array(np.nan, array.dtype), array)


@pytest.mark.parametrize("count", [2, 3, 5])
def test_every_operation_and_dtype_gives_numpys_bits(portable, count):
    for op, dtype in REDUCTIONS:
        for length in (0, 1, 37, 4099):
            inputs = [values(length, dtype, seed) for seed in range(count)]
            expected = reduced(op, inputs)
            assert_same(fold(op, inputs, portable), expected)
            assert_same(fold(op, inputs, portable, out=inputs[length % count]), expected)


@pytest.mark.parametrize("dtype", HALVES, ids=str)
@pytest.mark.parametrize("op", ["sum", "product", "mean"])
def test_every_16_bit_float_is_read_and_rounded_correctly(portable, dtype, op):
    every = np.arange(1 << 16, dtype=np.uint16).view(dtype)
    for other in (every, np.roll(every, 1), np.random.default_rng(0).permutation(every)):
        with np.errstate(all="ignore"):
            expected = with_one_nan(reduced(op, [every, other]))
        assert_same(fold(op, [every, other], portable), expected)


@pytest.mark.parametrize("dtype", REALS, ids=str)
@pytest.mark.parametrize("op", ["sum", "mean", "product", "min", "max"])
def test_a_nan_spreads_and_always_has_the_same_bits(portable, dtype, op):
    left = np.array([-np.nan, 1, np.nan] * 11).astype(dtype)
    right = np.array([1, -np.nan, -np.nan] * 11).astype(dtype)
    assert_same(fold(op, [left, right], portable), np.full(33, np.nan).astype(dtype))


def test_a_mean_of_float16_does_not_overflow_on_the_way(portable):
    large = np.full(20, 60000, np.float16)
    assert_same(fold("mean", [large] * 3, portable), large)
