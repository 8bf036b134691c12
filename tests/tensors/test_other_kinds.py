"""Tensors that are not plain arrays, and things that are not tensors."""

import array
import ctypes
import fractions
import mmap
import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest
from layouts import values

import rdma_transport as rt
from support import assert_same, pattern
from support.traffic import LARGE, both_sizes, offer, pending


class OnlyDLPack:
    def __init__(self, array):
        self.array = array

    def __dlpack__(self, **options):
        return self.array.__dlpack__(**options)


class OldDLPack(OnlyDLPack):
    """From before DLPack had versions."""

    def __dlpack__(self, stream=None):
        return self.array.__dlpack__()


@pytest.fixture
def me(endpoint):
    """What counts as a tensor is decided before any link is chosen."""
    return endpoint()


@both_sizes
def test_plain_buffers_arrive_as_arrays_of_their_format(pair, size):
    data = pattern(size * 8)
    with mmap.mmap(-1, len(data)) as mapped:
        mapped[:] = data.tobytes()
        for buffer, expected in [
            (data.tobytes(), data),
            (bytearray(data), data),
            (b"", data[:0]),
            (mapped, data),
            (memoryview(data.tobytes())[::-2], data[::-2]),
            (memoryview(data.tobytes()).cast("i", (size, 2)), data.view("i4").reshape(size, 2)),
            (array.array("d", data.tobytes()), data.view("f8")),
            ((ctypes.c_int16 * (4 * size)).from_buffer(data), data.view("i2")),
            (ctypes.create_string_buffer(data.tobytes(), len(data)), data),
        ]:
            pair.a.send("w", buffer)
            assert_same(pair.b.recv("w"), expected)


@both_sizes
def test_plain_buffers_serve_as_out(pair, size):
    for out, dtype in [
        (bytearray(size), "u1"),
        (mmap.mmap(-1, size), "u1"),
        (memoryview(bytearray(2 * size))[::2], "u1"),
        (array.array("f", bytes(size)), "f4"),
    ]:
        pair.a.send("w", pattern(size).view(dtype))
        assert pair.b.recv("w", out=out) is out
        assert memoryview(out).tobytes() == pattern(size).tobytes()


def test_numbers_arrive_as_0_d_arrays(pair):
    for number, dtype in [
        (True, bool),
        (-(2**63), np.int64),
        (2**64 - 1, np.uint64),
        (-0.0, np.float64),
        (1 - 2j, np.complex128),
        (np.float16(1.5), np.float16),
        (np.int8(-3), np.int8),
        (ml_dtypes.bfloat16(2.5), ml_dtypes.bfloat16),
    ]:
        pair.a.send("w", number)
        got = pair.b.recv("w")
        assert type(got) is np.ndarray
        assert_same(got, np.array(number, dtype))


@both_sizes
@pytest.mark.parametrize("wrap", [OnlyDLPack, OldDLPack])
def test_an_object_with_only_dlpack_is_sent_and_filled(pair, wrap, size):
    for dtype in ("?", "i1", "u2", "f2", "f8", "c8"):
        tensor = values((size // 50, 10), dtype)
        out = wrap(np.zeros((10, size // 50), dtype)[:, ::-1])
        pair.a.send("w", wrap(tensor.T))
        assert pair.b.recv("w", out=out) is out
        assert_same(out.array, tensor.T)


def test_dlpack_carries_0_d_empty_and_read_only_arrays(me):
    for tensor in (np.array(2.5), np.empty((2, 0), "i4"), np.broadcast_to(np.arange(3), (2, 3))):
        me.send("w", OnlyDLPack(tensor))
        assert_same(me.recv("w"), tensor)


def test_a_subclass_of_ndarray_arrives_as_a_plain_array(me, tmp_path):
    tensor = np.memmap(tmp_path / "tensor", np.uint8, "w+", shape=LARGE)
    tensor[:] = pattern(LARGE)
    me.send("w", tensor)
    got = me.recv("w")
    assert type(got) is np.ndarray
    assert_same(got, pattern(LARGE))


def test_dead_leaves_an_offered_out_and_a_mapping_alone(pair):
    for out in (pattern(LARGE), {"part": pattern(LARGE)}):
        receive = offer(pair.a, pair.b, "w", out)
        pair.a.send("w", rt.DEAD)
        assert receive.wait() is rt.DEAD
        assert_same(out["part"] if isinstance(out, dict) else out, pattern(LARGE))


def released_view():
    view = memoryview(bytearray(8))
    view.release()
    return view


class NotACapsule:
    def __dlpack__(self, **options):
        return "capsule"


UNSUPPORTED = {
    "object array": (np.array([None]), "nothing is pickled"),
    "text array": (np.array(["a"]), "dtype <U1"),
    "bytes array": (np.array([b"ab"]), r"dtype \|S2"),
    "variable text array": (np.array(["a"], np.dtypes.StringDType()), "StringDType"),
    "datetime": (np.zeros(2, "M8[s]"), "view it as int64"),
    "timedelta": (np.zeros(2, "m8[s]"), "view it as int64"),
    "structured": (np.zeros(2, "i4,f4"), "fields as a mapping"),
    "opaque": (np.zeros(2, "V2"), "view it as uint8"),
    "masked": (np.ma.array([1, 2], mask=[0, 1]), "lose its mask"),
    "text": ("abc", "a str is not a tensor"),
    "list": ([1, 2], "a list is not a tensor"),
    "fraction": (fractions.Fraction(1, 3), "a Fraction is not a tensor"),
    "pointers": (memoryview(bytearray(8)).cast("P"), "memoryview cannot be transferred"),
    "released view": (released_view(), "released"),
    "not a capsule": (NotACapsule(), "capsule"),
    "refuses DLPack": (OnlyDLPack(np.zeros(2, ">f4")), "byte order"),
    "nested mapping": ({"outer": {"inner": np.zeros(1)}}, "'outer'"),
    "DEAD in a mapping": ({"part": rt.DEAD}, "'part'"),
    "number as a name": ({1: np.zeros(1)}, "must be text"),
}


def assert_nothing_was_lost_or_added(me):
    assert [op for op, _ in pending(me) if op == "recv"] == []
    me.send("w", 2)
    assert [me.recv("w"), me.recv("w")] == [1, 2]


@pytest.mark.parametrize(("tensor", "message"), UNSUPPORTED.values(), ids=UNSUPPORTED)
def test_an_unsupported_tensor_is_a_plain_type_error(me, tensor, message):
    me.send("w", 1)
    for call in (me.send, me.isend, lambda key, out: me.recv(key, out=out)):
        with pytest.raises(TypeError, match=message) as failure:
            call("w", tensor)
        assert not isinstance(failure.value, rt.TransportError)
    assert_nothing_was_lost_or_added(me)


def test_none_and_integers_beyond_64_bits_cannot_be_sent(me):
    me.send("w", 1)
    for tensor, message in [(None, "NoneType"), (2**64, "64 bits"), (-(10**5000), "64 bits")]:
        with pytest.raises(TypeError, match=message):
            me.send("w", tensor)
    assert_nothing_was_lost_or_added(me)


def test_an_out_that_cannot_be_filled_is_a_type_error(me):
    frozen = np.zeros(())
    frozen.flags.writeable = False
    repeating = np.lib.stride_tricks.as_strided(np.zeros(4), (2, 3), (8, 8))
    me.send("w", 1)
    for out, message in [
        (frozen, "read-only"),
        (OnlyDLPack(frozen), "read-only"),
        ({"part": frozen}, "'part'.*read-only"),
        (b"12345678", "read-only"),
        (0, "read-only"),
        (np.int64(0), "read-only"),
        (repeating, "share memory"),
        (rt.DEAD, "DEAD"),
    ]:
        with pytest.raises(TypeError, match=message):
            me.recv("w", out=out)
    assert_nothing_was_lost_or_added(me)


def test_using_the_library_imports_no_framework(tmp_path):
    # Stand-ins, so that this holds whether or not the real ones are installed.
    for name in ("torch", "tensorflow", "jax", "cupy"):
        (tmp_path / f"{name}.py").write_text(f"print('imported {name}')")
    program = f"""
import sys
sys.path.insert(0, {str(tmp_path)!r})
import rdma_transport as rt
with rt.register(bytearray(9)):
    rt.send("w", {{"array": rt.empty(3), "buffer": b"abc", "number": 1}})
print(*rt.recv("w"))
"""
    run = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert (run.stdout, run.stderr, run.returncode) == ("array buffer number\n", "", 0)
