"""`interop` on host memory. The parameter server's tests in tests/cuda use it on a GPU."""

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
