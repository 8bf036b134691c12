"""Calls a collective on several endpoints of one process, and works out what it should give."""

import functools
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np

from rdma_transport import collectives

INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
HALVES = [np.dtype("float16"), np.dtype(ml_dtypes.bfloat16)]
REALS = [*HALVES, "float32", "float64"]
UFUNCS = {
    "sum": np.add,
    "product": np.multiply,
    "min": np.minimum,
    "max": np.maximum,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
}
# Every pair that has a meaning.
REDUCTIONS = [
    *((op, np.dtype(it)) for it in ["bool", *INTEGERS] for op in UFUNCS),
    *((op, np.dtype(it)) for it in REALS for op in ("sum", "mean", "product", "min", "max")),
    *(
        (op, np.dtype(it))
        for it in ("complex64", "complex128")
        for op in ("sum", "mean", "product")
    ),
]


class Member:
    """The collectives, bound to one endpoint."""

    def __init__(self, endpoint):
        self.endpoint = endpoint
        self.rank = endpoint.rank

    def __getattr__(self, name):
        return functools.partial(getattr(collectives, name), endpoint=self.endpoint)


def _start(endpoints, function):
    with ThreadPoolExecutor(len(endpoints)) as threads:
        return [threads.submit(function, Member(endpoint)) for endpoint in endpoints]


def on_all(endpoints, function):
    return [it.result() for it in _start(endpoints, function)]


def errors_of(endpoints, function):
    return [it.exception() for it in _start(endpoints, function)]


def assert_in_step(endpoints, **group):
    """The group works, and the calls before left nothing behind."""
    totals = on_all(endpoints, lambda me: me.all_reduce(np.array(me.rank + 1), **group))
    assert totals == [sum(it.rank + 1 for it in endpoints)] * len(endpoints)
    assert [it.stats()["pending"] for it in endpoints] == [[]] * len(endpoints)


def values(shape, dtype, seed):
    """Integers of the whole range, and reals whose sums round."""
    random, dtype = np.random.default_rng(seed), np.dtype(dtype)
    if dtype.kind == "b":
        return np.asarray(random.random(shape) < 0.5)
    if dtype.kind in "iu":
        limits = np.iinfo(dtype)
        return random.integers(limits.min, limits.max, shape, dtype, endpoint=True)
    real, imaginary = random.normal(size=shape), random.normal(size=shape)
    return np.asarray(real + 1j * imaginary if dtype.kind == "c" else real).astype(dtype)


def _complex_product(left, right):
    """NumPy's own may fuse a product with a sum."""
    result = np.empty_like(left)
    result.real = left.real * right.real - left.imag * right.imag
    result.imag = left.real * right.imag + left.imag * right.real
    return result


def reduced(op, arrays):
    """In rank order, with 16-bit floats rounded once."""
    dtype = arrays[0].dtype
    if dtype in HALVES:
        return reduced(op, [it.astype("float32") for it in arrays]).astype(dtype)
    if op == "mean":
        total = reduced("sum", arrays)
        reals = total.reshape(-1).view(total.real.dtype)
        return (reals / len(arrays)).view(dtype).reshape(total.shape)
    combine = _complex_product if (op, dtype.kind) == ("product", "c") else UFUNCS[op]
    return np.asarray(functools.reduce(combine, arrays))
