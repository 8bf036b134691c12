"""Dtypes, and arrays that lie in memory in every way that NumPy allows."""

import math
from typing import NamedTuple

import ml_dtypes
import numpy as np
from hypothesis import strategies as st

from support import pattern

NUMPY_DTYPES = [np.dtype(code) for code in "?bhiqBHIQefdgFDG"]
ML_DTYPES = [
    np.dtype(getattr(ml_dtypes, name))
    for name in (
        *("bfloat16", "float8_e3m4", "float8_e4m3", "float8_e4m3b11fnuz", "float8_e4m3fn"),
        *("float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz", "float8_e8m0fnu"),
        *("float4_e2m1fn", "float6_e2m3fn", "float6_e3m2fn", "int2", "int4", "uint2", "uint4"),
    )
]
NATIVE_DTYPES = NUMPY_DTYPES + ML_DTYPES
DTYPES = NATIVE_DTYPES + [kind.newbyteorder() for kind in NATIVE_DTYPES if kind.itemsize > 1]


def values(shape, dtype, seed=0):
    """Arbitrary bits, so NaNs with payloads among them."""
    dtype = np.dtype(dtype)
    bits = pattern(math.prod(shape) * dtype.itemsize, seed)
    return (bits & 1 if dtype.kind == "b" else bits).view(dtype).reshape(shape)


def raw(array):
    """The same elements as opaque bytes, which NumPy copies without touching padding or NaNs."""
    return array.view(f"V{array.itemsize}")


def assert_same_bits(got, expected):
    assert (got.dtype, got.shape) == (expected.dtype, expected.shape)
    same = raw(got).tobytes() == raw(expected).tobytes()
    assert same, "the bits differ"


class Layout(NamedTuple):
    """Axes from the innermost out, each with a step (negative runs backwards) and padding."""

    order: list[int]
    steps: list[int]
    padding: list[int]
    misalignment: int

    def place(self, shape, dtype, seed):
        """A view of that shape, and the bytes in which it lies with a margin on each side."""
        strides, start, span = [0] * len(shape), 64 + self.misalignment, dtype.itemsize
        for axis in self.order:
            strides[axis] = span * self.steps[axis]
            start += max(shape[axis] - 1, 0) * max(-strides[axis], 0)
            span = abs(strides[axis]) * max(shape[axis], 1) + self.padding[axis]
        memory = pattern(span + 192, seed)
        return np.ndarray(shape, dtype, memory, start, strides), memory


def layouts(dimensions):
    def each(*choices):
        return st.lists(st.sampled_from(choices), min_size=dimensions, max_size=dimensions)

    dense = Layout(list(reversed(range(dimensions))), [1] * dimensions, [0] * dimensions, 0)
    odd = st.builds(
        Layout,
        st.permutations(range(dimensions)),
        each(1, 1, -1, 2, -2),
        each(0, 0, 0, 1, 16),
        st.sampled_from([0, 1, 7]),
    )
    return st.one_of(odd, st.just(dense))


@st.composite
def shapes(draw, dtype):
    """0-d, empty, and on both sides of every size at which a link changes its path."""
    shape = draw(st.lists(st.sampled_from([2, 3, 1, 5, 2, 3, 1, 0]), max_size=4))
    size = draw(st.sampled_from([0, 9_000, 70_000, 140_000, 300_000]))
    if size:
        long = size // (dtype.itemsize * max(math.prod(shape), 1)) + 1
        shape.insert(draw(st.integers(0, len(shape))), long)
    return tuple(shape)


class Case(NamedTuple):
    dtype: np.dtype
    shape: tuple[int, ...]
    source: Layout
    target: Layout


@st.composite
def cases(draw):
    dtype = draw(st.sampled_from(DTYPES))
    shape = draw(shapes(dtype))
    return Case(dtype, shape, draw(layouts(len(shape))), draw(layouts(len(shape))))
