"""`interop` on host memory. The parameter server's tests in tests/cuda use it on a GPU."""

import contextlib
import functools
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import rdma_transport as rt
from rdma_transport import interop


def test_to_numpy_copies_nothing_on_the_host():
    buffer = bytearray(b"abc")
    array = interop.to_numpy(buffer)
    buffer[0] = 0
    assert array.tolist() == [0, 98, 99]


def test_copy_from_numpy_fills_a_strided_tensor():
    base = np.zeros(6)
    interop.copy_from_numpy(np.arange(3.0), base[::2])
    assert base.tolist() == [0, 0, 1, 0, 2, 0]


@pytest.mark.parametrize(
    ("array", "out", "error"),
    [
        (np.ones(1), np.zeros(3), rt.TensorMismatchError),
        (np.ones(3, np.float32), np.zeros(3), rt.TensorMismatchError),
        ([1.0], np.zeros(1), TypeError),
        (np.ones(1, np.uint8), b"\0", TypeError),
    ],
)
def test_copy_from_numpy_refuses_what_does_not_fit(array, out, error):
    with pytest.raises(error):
        interop.copy_from_numpy(array, out)
    assert not any(out)


def test_to_numpy_refuses_bad_arguments():
    with pytest.raises(TypeError):
        interop.to_numpy("text")
    with pytest.raises(rt.ConfigError):
        interop.to_numpy(np.ones(1), timeout=-1)


def test_is_failure_follows_the_exit_status():
    assert not any(map(interop.is_failure, [None, SystemExit(), SystemExit(0)]))
    assert all(map(interop.is_failure, [SystemExit(1), ValueError(), KeyboardInterrupt()]))


def test_what_is_not_one_tensor_is_refused_as_such():
    for wrong in ({"w": np.zeros(1)}, rt.DEAD):
        with pytest.raises(TypeError, match="one tensor, not DEAD or a mapping"):
            interop.to_numpy(wrong, timeout=None)
    with pytest.raises(TypeError, match="mask"):
        interop.copy_from_numpy(np.ma.masked_array([1.0], [True]), np.zeros(1))


def test_as_array_is_a_view_that_holds_the_memory_in_place():
    array = interop.as_array(buffer := bytearray(b"abc"), writable=True)
    array[0] = 0
    assert buffer == b"\0bc"
    with pytest.raises(BufferError):
        buffer.extend(bytes(1000))
    with pytest.raises(TypeError, match="read-only"):
        interop.as_array(b"abc", writable=True)


def test_a_target_is_filled_later():
    target = interop.Target((base := np.zeros((2, 4), np.int16))[:, ::2])
    assert (target.dtype, target.shape) == (np.int16, (2, 2))
    target.fill(np.ones((2, 2), np.int16))
    assert base.tolist() == [[1, 0, 1, 0]] * 2


def test_unwrap_leaves_alone_what_is_not_torchs():
    assert interop.unwrap(array := np.ones(1)) is array


class _Store(dict):
    def set(self, key, value):
        self[key] = value.encode() if isinstance(value, str) else value

    def check(self, keys):
        return all(key in self for key in keys)


def test_fresh_endpoints_form_one_cluster_after_another_through_one_store():
    store = _Store()
    for size in (2, 3):
        with ThreadPoolExecutor(size) as threads:
            join = functools.partial(interop.fresh_endpoint, store, "job", size=size, wait=60)
            members = list(threads.map(join, range(size)))
        with contextlib.ExitStack() as closing:
            for member in members:
                closing.callback(member.close, 0)
            members[0].send("w", size, f"job:{size - 1}")
            assert members[-1].recv("w") == size


def test_a_fresh_endpoint_names_the_absent_and_refuses_a_store_without_check():
    with pytest.raises(rt.TransferTimeoutError, match=r"waiting for job:1, job:2"):
        interop.fresh_endpoint(_Store(), "job", 0, 3, 0.05)
    with pytest.raises(rt.ConfigError, match="set, get and check"):
        interop.fresh_endpoint({}, "job", 0, 1, 1)


AT_EXIT = """
import sys, rdma_transport as rt
from rdma_transport import interop
interop.at_exit(lambda: print(interop.is_exit_failing(), len(rt.endpoints())))
rt.Endpoint()
sys.exit({status})
"""


@pytest.mark.parametrize(("status", "printed"), [(0, "False 1"), (3, "True 1")])
def test_a_hook_runs_before_the_endpoints_close_and_knows_of_a_failure(status, printed):
    command = [sys.executable, "-c", AT_EXIT.format(status=status)]
    ended = subprocess.run(command, capture_output=True, text=True)
    assert (ended.returncode, ended.stdout.strip()) == (status, printed)
