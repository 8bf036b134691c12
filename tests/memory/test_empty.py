"""Arrays that the library allocates."""

import gc
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from pages import heap_bytes

import rdma_transport as rt
from support import assert_same, eventually, loopback_cluster, pattern
from support.traffic import LARGE, offer


@pytest.mark.parametrize(
    ("shape", "expected"),
    [
        (5, (5,)),
        (np.int8(5), (5,)),
        (np.array(5), (5,)),
        ((), ()),
        ([2, 0, 3], (2, 0, 3)),
        (np.array([2, 3]), (2, 3)),
        ((1,) * 64, (1,) * 64),
    ],
)
def test_empty_takes_shapes_as_numpy_does(shape, expected):
    array = rt.empty(shape)
    assert (type(array), array.shape, array.dtype) == (np.ndarray, expected, np.float32)
    assert array.flags.c_contiguous
    assert array.flags.writeable
    assert array.ctypes.data % 64 == 0


@pytest.mark.parametrize("dtype", [bool, int, "complex128", ">i4", "bfloat16", np.longdouble])
def test_empty_takes_dtypes_as_numpy_does(dtype):
    array = rt.empty(5000, dtype)
    array[:] = 1
    assert array.dtype == np.dtype(dtype)
    assert array.tolist() == [1] * 5000


@pytest.mark.parametrize(
    ("arguments", "kind", "message"),
    [
        ((-1,), rt.ConfigError, "negative"),
        (((-2, -3),), rt.ConfigError, "negative"),
        (((1,) * 65,), rt.ConfigError, "65 dimensions"),
        ((2.0,), TypeError, "shape.*2.0"),
        (((2, None),), TypeError, "shape.*None"),
        ((2, object), TypeError, "pickled"),
        ((2, "U3"), TypeError, "U3"),
        ((2, "float33"), TypeError, "float33"),
        ((1 << 50,), MemoryError, "cannot be had"),
        (((1 << 62, 1 << 62),), rt.TransportError, "cannot be had"),
    ],
)
def test_empty_refuses_what_it_cannot_make(arguments, kind, message):
    with pytest.raises(kind, match=message):
        rt.empty(*arguments)


def drop_views(_):
    array = rt.empty(LARGE, np.uint8)
    array[:] = pattern(LARGE)
    view, address = array[7:], array.ctypes.data
    del array
    gc.collect(0)
    assert is_shared(address)
    assert_same(view, pattern(LARGE)[7:])
    del view
    assert not is_shared(address)
    assert heap_bytes() == 0


def is_shared(address):
    lines = Path("/proc/self/maps").read_text().splitlines()
    spans = [line.split()[0].split("-") for line in lines if "rdma_transport.heap" in line]
    return any(int(start, 16) <= address < int(end, 16) for start, end in spans)


def test_the_memory_lasts_as_long_as_any_view_and_no_longer(remote):
    remote(drop_views).hear()


def test_an_array_serves_one_endpoint_after_another(members):
    source, out = rt.empty(LARGE, np.uint8), rt.empty(LARGE, np.uint8)
    for seed in range(2):
        a, b = members()
        source[:] = pattern(LARGE, seed)
        rt.wait_all([a.isend("w", source), b.irecv("w", out=out)])
        a.close()
        b.close()
        assert_same(out, pattern(LARGE, seed))


def test_parts_of_an_array_are_sent_and_filled(pair):
    source, out = rt.empty(3 * LARGE, np.uint8), rt.empty(3 * LARGE, np.uint8)
    source[:] = pattern(3 * LARGE)
    for here, there in [
        (np.s_[5 : LARGE + 5], np.s_[-LARGE:]),
        (np.s_[::3], np.s_[1 : LARGE + 1]),
        (np.s_[-LARGE:], np.s_[::-3]),
    ]:
        out[:] = 0
        expected = np.zeros_like(out)
        expected[there] = source[here]
        receive = offer(pair.a, pair.b, "w", out[there])
        pair.a.send("w", source[here])
        receive.wait()
        assert_same(out, expected)


def send_from_fresh_arrays(parent, cluster, link, sizes):
    with rt.Endpoint(cluster, rank=0, transport=link) as me:
        for seed, size in enumerate(sizes):
            array = rt.empty(size, np.uint8)
            array[:] = pattern(size, seed)
            me.isend("w", array).wait()
            del array


def test_another_process_sees_arrays_that_are_made_and_freed_after_linking(endpoint, remote, link):
    cluster, sizes = loopback_cluster(), [LARGE, LARGE, 3 << 20, LARGE, 70_000]
    me = endpoint(cluster, rank=1, transport=link)
    sender = remote(send_from_fresh_arrays, cluster, link, sizes)
    for seed, size in enumerate(sizes):
        assert_same(me.recv("w"), pattern(size, seed))
    sender.hear()
    eventually(lambda: not me.alive)


def test_neither_empty_nor_register_starts_an_endpoint(monkeypatch):
    # An endpoint could not be made with this.
    monkeypatch.setenv("RDMA_TRANSPORT_TRANSPORT", "pigeon")
    program = """
import os
import numpy as np
import rdma_transport as rt
threads = os.listdir("/proc/self/task")
kept = rt.register(rt.empty(1 << 20)), rt.register(np.ones(1 << 20))
assert os.listdir("/proc/self/task") == threads
print(rt.init(transport="tcp", jobs={"ps": 1}).name)
"""
    run = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert (run.stdout, run.stderr, run.returncode) == ("ps:0\n", "", 0)
