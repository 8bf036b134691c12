"""The controls of the double of libcuda."""

import ctypes
from ctypes import c_bool, c_char, c_double, c_int, c_long, c_size_t, c_void_p

PLAIN, POOLED, MANAGED = range(3)
Hook = ctypes.CFUNCTYPE(None)
_COUNTS = (
    "fault copies_allowed kernels_end copies_queued events locked_bytes fast_bytes pageable_bytes"
)


class _State(ctypes.Structure):
    _fields_ = (
        *((name, c_long) for name in (*_COUNTS.split(), "imports_made", "imports_open", "card")),
        *(("on_call", Hook), ("on_flush", Hook)),
        *(("failing", c_char * 64), ("misuse", c_char * 128)),
    )


_library = ctypes.CDLL("libcuda.so.1")
state = _State.in_dll(_library, "double_is")


def _function(name, result, *arguments):
    return ctypes.CFUNCTYPE(result, *arguments)((f"double_{name}", _library))


allocate = _function("allocate", c_void_p, c_size_t, c_int)
free = _function("free", None, c_void_p)
bytes_at = _function("bytes", c_void_p, c_void_p)
stream = _function("stream", c_void_p, c_bool)
capture = _function("capture", None, c_void_p, c_bool)
launch = _function("launch", None, c_void_p, c_double, c_void_p, c_void_p, c_size_t, c_bool)
synchronize = _function("synchronize", c_int, c_void_p)
context_depth = _function("context_depth", c_int)
