"""Loads the compiled plug-in, and declares what plugin/plugin.cc exports."""

import ctypes
import functools
from ctypes import CFUNCTYPE, POINTER, c_char, c_char_p, c_int, c_int64, c_size_t, c_void_p
from typing import Any, NamedTuple

from rdma_transport import Scope, _core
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


def handle_of(scope: Scope) -> int:
    """Its `rt_engine`, which is then never freed: the plug-in's threads may outlive Python."""
    engine = _core.engine_of_scope(scope)
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(engine))
    return int(_capsule_pointer(_core.engine_handle(engine), b"rt_engine"))


class Resolved(NamedTuple):
    """A transfer's arguments as the C header takes them."""

    engine: object
    scope: str
    key: str
    step: int | None
    rank: int
    peer_name: str
    # A guest's rank stays its own for as long as this is kept.
    guest: object
    timeout: float
    stall_warning: float


def resolve(
    scope: Scope,
    sending: bool,
    key: object,
    peer: object,
    step: object = None,
    timeout: object = None,
) -> Resolved:
    engine, it, guest, seconds, stall = _core.resolve_transfer(
        scope, sending, key, peer, step, timeout
    )
    rank = -1 if it.peer is None else it.peer
    name = engine.diagnosis.peer_name(it) or "any member"
    return Resolved(engine, it.scope, it.key, it.step, rank, name, guest, seconds, stall)


def peer_stats(scope: Scope, rank: int) -> dict[str, Any]:
    return _core.engine_of_scope(scope).peer_stats(rank)


def counts() -> Counts:
    values = [c_int64() for _ in Counts._fields]
    load().calls.rt_plugin_count(*values)
    return Counts(*(value.value for value in values))
