"""Puts off compiling the plug-in until a program asks for grpc+verbs. The collectives need none."""

import functools
from collections.abc import Callable
from typing import Any

from rdma_transport.tensorflow import _build, _servers

_PROTOCOL = "grpc+verbs"


def _names_protocol(argument: object) -> bool:
    """True of the protocol's name, a session's target and a `ServerDef` that have it."""
    text = getattr(argument, "protocol", argument)
    if isinstance(text, bytes):
        text = text.decode(errors="replace")
    return isinstance(text, str) and text.startswith(_PROTOCOL)


def _registering(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def call(*arguments: Any, **options: Any) -> Any:
        if any(map(_names_protocol, (*arguments, *options.values()))):
            _servers.register()
        return method(*arguments, **options)

    return call


def register() -> None:
    """Loads a plug-in that has been compiled, or else wraps the methods that take a protocol."""
    if _build.is_built(_build.installed_tensorflow()):
        _servers.register()
        return
    import tensorflow as tf
    from tensorflow.python.eager.context import Context

    for owner, name in (
        (tf.distribute.Server, "__init__"),
        (tf.compat.v1.Session, "__init__"),
        (tf.compat.v1.InteractiveSession, "__init__"),
        (Context, "set_server_def"),
        (Context, "enable_collective_ops"),
    ):
        setattr(owner, name, _registering(getattr(owner, name)))
