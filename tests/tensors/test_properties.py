"""Any dtype, shape and strides, at both ends."""

import itertools

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from layouts import DTYPES, assert_same_bits, cases, raw, values

import rdma_transport as rt
from support import SLOWNESS
from support.traffic import LARGE, flush

FIRST = st.sampled_from(["sender", "receiver"])
# One pair serves every example, so each takes a step of its own in case an earlier one failed.
STEPS = itertools.count()


def examples(count):
    return settings(
        max_examples=count if SLOWNESS == 1 else count // 2,
        deadline=None,
        database=None,
        suppress_health_check=list(HealthCheck),
    )


def carry(pair, tensor, first, out=None):
    step = next(STEPS)
    if first == "receiver":
        receive = pair.b.irecv("w", 0, step=step, out=out)
        flush(pair.b, pair.a)
    send = pair.a.isend("w", tensor, step=step)
    if first == "sender":
        flush(pair.a, pair.b)
        receive = pair.b.irecv("w", 0, step=step, out=out)
    return rt.wait_all([send, receive])[1]


def expected_memory(case, tensor):
    """What the memory around `out` should hold afterwards, by NumPy's own copy."""
    view, memory = case.target.place(case.shape, case.dtype, 2)
    raw(view)[...] = raw(tensor)
    return memory


@examples(100)
@given(case=cases(), first=FIRST)
def test_any_array_arrives_as_a_dense_aligned_writable_copy(pair, case, first):
    tensor, _ = case.source.place(case.shape, case.dtype, 1)
    got = carry(pair, tensor, first)
    assert_same_bits(got, tensor)
    assert got.flags.c_contiguous
    assert got.flags.writeable
    assert got.ctypes.data % 64 == 0


@examples(150)
@given(case=cases(), first=FIRST)
def test_any_out_is_filled_and_the_bytes_between_its_elements_are_not(pair, case, first):
    tensor, source_memory = case.source.place(case.shape, case.dtype, 1)
    out, memory = case.target.place(case.shape, case.dtype, 2)
    assert carry(pair, tensor, first, out) is out
    assert_same_bits(memory, expected_memory(case, tensor))
    assert_same_bits(source_memory, case.source.place(case.shape, case.dtype, 1)[1])


@examples(50)
@given(case=cases())
def test_any_array_survives_being_copied_aside(pair, case):
    step = next(STEPS)
    tensor, memory = case.source.place(case.shape, case.dtype, 1)
    pair.a.send("w", tensor, step=step)
    memory[:] = 0
    expected, _ = case.source.place(case.shape, case.dtype, 1)
    assert_same_bits(pair.b.recv("w", step=step), expected)


@examples(40)
@given(parts=st.lists(cases(), max_size=4), first=FIRST)
def test_any_mapping_arrives_and_fills_any_out(pair, parts, first):
    named = {f"part {index}": case for index, case in enumerate(parts)}
    tensors = {name: it.source.place(it.shape, it.dtype, 1)[0] for name, it in named.items()}
    targets = {name: it.target.place(it.shape, it.dtype, 2) for name, it in named.items()}
    got = carry(pair, tensors, first)
    carry(pair, tensors, first, {name: out for name, (out, _) in targets.items()})
    assert list(got) == list(tensors)
    for name, case in named.items():
        assert_same_bits(got[name], tensors[name])
        assert got[name].ctypes.data % 64 == 0
        assert_same_bits(targets[name][1], expected_memory(case, tensors[name]))


@examples(50)
@given(case=cases())
def test_any_array_reaches_any_out_of_the_same_endpoint(endpoint, case):
    with endpoint() as me:
        tensor, _ = case.source.place(case.shape, case.dtype, 1)
        out, memory = case.target.place(case.shape, case.dtype, 2)
        rt.wait_all([me.irecv("w", out=out), me.isend("w", tensor)])
        assert_same_bits(memory, expected_memory(case, tensor))


def test_every_dtype_arrives_0_d_empty_and_full(pair):
    for dtype, shape in itertools.product(DTYPES, [(), (0,), (3, 0, 2), (2, 3)]):
        tensor = values(shape, dtype)
        pair.a.send("w", tensor)
        assert_same_bits(pair.b.recv("w"), tensor)


def test_no_dtype_is_taken_for_another_of_its_size(pair):
    for dtype in DTYPES:
        pair.a.send("w", values((2,), dtype))
        for other in DTYPES:
            if other != dtype and other.itemsize == dtype.itemsize:
                with pytest.raises(rt.TensorMismatchError):
                    pair.b.recv("w", out=np.empty(2, other))
        assert_same_bits(pair.b.recv("w", out=np.empty(2, dtype)), values((2,), dtype))


@pytest.mark.parametrize("first", ["sender", "receiver"])
def test_a_source_whose_elements_share_memory_arrives_spelt_out(pair, first):
    row = values((LARGE // 100,), np.float32)
    for tensor in (
        np.broadcast_to(row, (30, len(row))),
        np.broadcast_to(row[:, None], (len(row), 30)),
        np.broadcast_to(np.float64(3), (LARGE,)),
        np.lib.stride_tricks.sliding_window_view(row, 30),
    ):
        assert_same_bits(carry(pair, tensor, first), tensor)


@pytest.mark.parametrize("first", ["sender", "receiver"])
def test_a_transpose_of_several_chunks_fills_a_strided_out(pair, first):
    tensor = values((701, 1001), np.float32).T
    out = np.zeros((1001, 1402), np.float32)
    carry(pair, tensor, first, out[::-1, ::2])
    assert_same_bits(out[::-1, ::2], tensor)
    assert not out[:, 1::2].any()
