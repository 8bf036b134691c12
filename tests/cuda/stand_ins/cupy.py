"""The little of CuPy that the library and its tests use, on the double's memory."""

import contextlib
import ctypes
import threading
from types import SimpleNamespace

import double
import numpy as np

_thread = threading.local()


class Stream:
    def __init__(self, non_blocking=True, ptr=None):
        self.ptr = double.stream(True) if ptr is None else ptr

    def __enter__(self):
        self._before, _thread.stream = _current_stream(), self
        return self

    def __exit__(self, *exception):
        _thread.stream = self._before

    def synchronize(self):
        double.synchronize(self.ptr)


def _current_stream():
    return getattr(_thread, "stream", Stream(ptr=0))


cuda = SimpleNamespace(
    Stream=Stream,
    Device=contextlib.nullcontext,
    get_current_stream=_current_stream,
    runtime=SimpleNamespace(getDevice=lambda: 0, getDeviceCount=lambda: 1),
)


class _Memory:
    def __init__(self, size, kind):
        self.address = double.allocate(max(size, 1), kind)
        behind = (ctypes.c_char * max(size, 1)).from_address(double.bytes_at(self.address))
        self.bytes = np.frombuffer(behind, np.uint8)

    def __del__(self, free=double.free):
        free(self.address)


class ndarray:
    """`values` shows what a kernel would see now."""

    device = contextlib.nullcontext()

    def __init__(self, memory, values):
        self.memory, self.values = memory, values
        offset = values.ctypes.data - memory.bytes.ctypes.data
        self.data = SimpleNamespace(ptr=memory.address + offset if values.size else 0)
        for name in ("shape", "dtype", "strides", "flags", "nbytes"):
            setattr(self, name, getattr(values, name))

    @property
    def __cuda_array_interface__(self):
        return {
            "shape": self.shape,
            "typestr": self.dtype.str,
            "data": (self.data.ptr, False),
            "strides": None if self.flags.c_contiguous else self.strides,
            "stream": _current_stream().ptr or 1,
            "version": 3,
        }

    def __getitem__(self, index):
        return ndarray(self.memory, self.values[index])

    def transpose(self):
        return ndarray(self.memory, self.values.T)

    def get(self):
        _current_stream().synchronize()
        return self.values.copy()


def empty(shape, dtype, kind=double.PLAIN):
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    memory = _Memory(size, kind)
    return ndarray(memory, memory.bytes[:size].view(dtype).reshape(shape))


zeros = empty


def asarray(host, kind=double.PLAIN):
    """As CuPy's, it only queues the copy."""
    array = empty(host.shape, host.dtype, kind)
    array.memory.source = np.array(host, order="C")
    source = array.memory.source.ctypes.data
    double.launch(_current_stream().ptr, 0, array.data.ptr, source, host.nbytes, False)
    return array


def ascontiguousarray(array):
    return asarray(array.get())


def copyto(target, source):
    double.launch(_current_stream().ptr, 0, target.data.ptr, source.data.ptr, source.nbytes, False)
