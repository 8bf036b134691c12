"""The little of JAX that the library uses. Its arrays are computed on a stream of its own."""

import contextlib
import ctypes
from types import SimpleNamespace

import cupy
import double
import numpy as np

numpy = SimpleNamespace()
dtypes = SimpleNamespace(canonicalize_dtype=lambda _: np.float32)
enable_x64 = contextlib.nullcontext
_stream = cupy.Stream()
_pointer_of = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class Array:
    def __init__(self, host):
        with _stream:
            self._array = cupy.asarray(host)

    def __dlpack_device__(self):
        return 2, 0

    def __dlpack__(self, *, stream=None, max_version=None):
        assert stream == 1
        # Stands for that stream's wait: the values are there only once it has got this far.
        values, address = self._array.memory.source, self._array.data.ptr
        double.launch(stream, 0.05, address, values.ctypes.data, values.nbytes, False)
        capsule = self._array.values.__dlpack__()
        tensor = _pointer_of(capsule, b"dltensor")
        ctypes.c_void_p.from_address(tensor).value = address
        ctypes.c_int.from_address(tensor + 8).value = 2
        return capsule

    def __array__(self, dtype=None, copy=None):
        return self._array.values.copy()

    def block_until_ready(self):
        _stream.synchronize()
        return self


def local_devices(backend):
    return [SimpleNamespace(local_hardware_id=0)]


def device_put(host, device):
    return Array(host)
