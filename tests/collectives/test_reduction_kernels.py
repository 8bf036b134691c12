"""The kernels alone, built as setup.py builds them, with and without AVX2."""

import ctypes
import functools
import tempfile

import numpy as np
import pytest
from calling import HALVES, REALS, REDUCTIONS, reduced, values

from support import assert_same
from support.c_programs import CORE, FLAGS, run

pytestmark = [
    pytest.mark.slow,
    pytest.mark.parametrize("portable", [False, True], ids=["best", "portable"]),
]
SOURCES = ["collective/reduction", "collective/operator", "memory/text"]
SOURCES += ["memory/description", "memory/structure", "base/error", "base/table"]


class Reduction(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_uint) for name in ("operation", "element", "divisor")),
        *((name, ctypes.c_bool) for name in ("portable", "wide_out")),
        ("wide_inputs", ctypes.c_uint),
    )


@functools.cache
def kernels():
    with tempfile.NamedTemporaryFile(suffix=".so") as library:
        flags = [*FLAGS, "-O3", "-fno-trapping-math", "-ffp-contract=off", "-shared", "-fPIC"]
        run("gcc", *flags, *(CORE / f"{it}.c" for it in SOURCES), "-lm", "-o", library.name)
        loaded = ctypes.CDLL(library.name)
    loaded.rt_dtype_name.restype = loaded.rt_operator_name.restype = ctypes.c_char_p
    return loaded


def code_of(name, name_of):
    return next(code for code in range(15) if name_of(code).decode() == name)


def fold(op, inputs, portable, out=None):
    out = np.empty_like(inputs[0]) if out is None else out
    how, core = Reduction(), kernels()
    codes = code_of(op, core.rt_operator_name), code_of(out.dtype.name, core.rt_dtype_name)
    assert core.rt_reduction_choose(*codes, len(inputs), ctypes.byref(how), None) == 0
    how.portable = portable
    pointers = (ctypes.c_void_p * len(inputs))(*(it.ctypes.data for it in inputs))
    sizes = ctypes.c_size_t(len(inputs)), ctypes.c_size_t(out.nbytes)
    core.rt_reduce(ctypes.byref(how), pointers, *sizes, ctypes.c_void_p(out.ctypes.data))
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
