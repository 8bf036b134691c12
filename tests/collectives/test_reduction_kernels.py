"""The kernels alone, built as setup.py builds them, with and without AVX2."""

import subprocess
from pathlib import Path

import numpy as np
import pytest
from calling import HALVES, REALS, REDUCTIONS, reduced, values

from support import assert_same
from support.c_programs import CORE, EMULATOR, build

pytestmark = pytest.mark.slow

SOURCES = ["collective/reduction", "collective/operator", "memory/text"]
SOURCES += ["memory/description", "memory/structure", "base/error", "base/table"]


@pytest.fixture(params=[False, True], ids=["best", "portable"])
def fold(request):
    """`out` is the number of the input that takes the result."""
    sources = [Path(__file__).with_name("reduce.c"), *(CORE / f"{it}.c" for it in SOURCES)]
    command = [*EMULATOR, build("reduce", "optimized", *sources)]

    def folded(op, inputs, out=None):
        dtype, size, count = inputs[0].dtype, inputs[0].nbytes, len(inputs)
        line = f"{op} {dtype.name} {request.param:d} {count} {size} {count if out is None else out}"
        program.stdin.writelines([f"{line}\n".encode(), *(it.tobytes() for it in inputs)])
        program.stdin.flush()
        return np.frombuffer(program.stdout.read(size), dtype)

    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as program:
        yield folded
    assert program.returncode == 0


def with_one_nan(array):
    return np.where(np.isnan(array), np.array(np.nan, array.dtype), array)


@pytest.mark.parametrize("count", [2, 3, 5])
def test_every_operation_and_dtype_gives_numpys_bits(fold, count):
    for op, dtype in REDUCTIONS:
        for length in (0, 1, 37, 4099):
            inputs = [values(length, dtype, seed) for seed in range(count)]
            expected = reduced(op, inputs)
            assert_same(fold(op, inputs), expected)
            assert_same(fold(op, inputs, out=length % count), expected)


@pytest.mark.parametrize("dtype", HALVES, ids=str)
@pytest.mark.parametrize("op", ["sum", "product", "mean"])
def test_every_16_bit_float_is_read_and_rounded_correctly(fold, dtype, op):
    every = np.arange(1 << 16, dtype=np.uint16).view(dtype)
    for other in (every, np.roll(every, 1), np.random.default_rng(0).permutation(every)):
        with np.errstate(all="ignore"):
            expected = with_one_nan(reduced(op, [every, other]))
        assert_same(fold(op, [every, other]), expected)


@pytest.mark.parametrize("dtype", REALS, ids=str)
@pytest.mark.parametrize("op", ["sum", "mean", "product", "min", "max"])
def test_a_nan_spreads_and_always_has_the_same_bits(fold, dtype, op):
    left = np.array([-np.nan, 1, np.nan] * 11).astype(dtype)
    right = np.array([1, -np.nan, -np.nan] * 11).astype(dtype)
    assert_same(fold(op, [left, right]), np.full(33, np.nan).astype(dtype))


def test_a_mean_of_float16_does_not_overflow_on_the_way(fold):
    large = np.full(20, 60000, np.float16)
    assert_same(fold("mean", [large] * 3), large)
