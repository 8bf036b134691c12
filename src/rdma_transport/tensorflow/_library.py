"""Loads the compiled plug-in, and declares what plugin/plugin.cc exports."""

import ctypes
import functools
from ctypes import CFUNCTYPE, POINTER, c_char, c_char_p, c_int, c_int64, c_size_t, c_void_p
from typing import Any, NamedTuple

from rdma_transport import _core
from rdma_transport.tensorflow import _build


class Opening(ctypes.Structure):
    _fields_ = (
        ("engine", c_void_p),
        ("card", c_char * 64),
        ("problem", c_char * 2048),
    )


Open = CFUNCTYPE(None, c_void_p, c_size_t, POINTER(Opening))
Start = CFUNCTYPE(None, c_void_p, c_void_p)
Dial = CFUNCTYPE(None, c_void_p, c_char_p, c_char_p, c_char_p, c_char_p)
Close = CFUNCTYPE(None, c_void_p)


class Hooks(ctypes.Structure):
    _fields_ = (("open", Open), ("start", Start), ("dial", Dial), ("close", Close))


_SIGNATURES: dict[str, tuple[Any, list[Any]]] = {
    "rt_plugin_start": (ctypes.c_bool, [c_void_p, POINTER(Hooks)]),
    "rt_plugin_stop": (None, []),
    "rt_plugin_linked": (None, [c_void_p, c_int]),
    "rt_plugin_dialled": (None, [c_void_p, c_char_p, c_int, c_int, c_char_p]),
    "rt_plugin_add_engine": (None, [c_char_p, c_void_p]),
    "rt_plugin_count": (None, [POINTER(c_int64)] * 3),
}
_capsule_pointer = ctypes.PYFUNCTYPE(c_void_p, ctypes.py_object, c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class Library(NamedTuple):
    ops: Any
    calls: ctypes.CDLL


class Counts(NamedTuple):
    steps: int
    waiting_requests: int
    tensors_by_grpc: int


@functools.cache
def load() -> Library:
    path = str(_build.find_or_build(_build.installed_tensorflow()))
    import tensorflow as tf

    try:
        ops = tf.load_op_library(path)
    except tf.errors.OpError as error:
        raise _build.MissingError(
            f"{path} cannot be loaded; delete it to have it compiled again: {error.message}"
        ) from None
    calls = ctypes.CDLL(path)
    for name, (result, arguments) in _SIGNATURES.items():
        function = getattr(calls, name)
        function.restype, function.argtypes = result, arguments
    return Library(ops, calls)


def start(hooks: Hooks) -> None:
    table = _capsule_pointer(_core.function_table(), b"rt_table_of_functions")
    if not load().calls.rt_plugin_start(table, hooks):
        raise _build.MissingError("rdma_transport's extension is out of date; build it again")


def handle_of(engine: _core.Engine) -> int:
    return int(_capsule_pointer(_core.engine_handle(engine), b"rt_engine"))


def counts() -> Counts:
    values = [c_int64() for _ in Counts._fields]
    load().calls.rt_plugin_count(*values)
    return Counts(*(value.value for value in values))
