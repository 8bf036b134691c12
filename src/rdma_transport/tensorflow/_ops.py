"""send and recv as TensorFlow ops."""

import secrets
from typing import Any

from rdma_transport import ConfigError, Key, Scope, init
from rdma_transport.tensorflow import _library, _servers

_tokens: dict[object, str] = {}
# A traced function has a guest's rank in it, and may run at any time.
_guests: set[object] = set()


def _token_of(engine: object, scope: Scope) -> str:
    if engine not in _tokens:
        token = secrets.token_hex(16)
        _library.load().calls.rt_plugin_add_engine(token.encode(), _library.handle_of(scope))
        _tokens.setdefault(engine, token)
    return _tokens[engine]


def _step_tensor(step: Any) -> Any:
    import tensorflow as tf

    step = tf.convert_to_tensor(step)
    if not step.dtype.is_integer or step.shape.rank not in (0, None):
        raise ConfigError(
            f"a step must be one integer, not a tensor of {step.dtype.name} and shape {step.shape}"
        )
    if not step.dtype.is_unsigned:
        check = tf.debugging.assert_non_negative(step, "a step must be from 0 up")
        with tf.control_dependencies([] if check is None else [check]):
            step = tf.identity(step)
    return tf.cast(step, tf.uint64)


def _arguments(
    sending: bool, key: object, peer: object, step: Any, timeout: object, scope: object
) -> dict[str, Any]:
    import tensorflow as tf

    _servers.register()
    scope = init() if scope is None else scope
    if not isinstance(scope, Scope):
        raise ConfigError(f"endpoint must be an Endpoint or one of its scopes, not {scope!r:.80}")
    computed = tf.is_tensor(step)
    call = _library.resolve(scope, sending, key, peer, None if computed else step, timeout)
    if computed and call.step is not None:
        raise ConfigError(f"{str(key)!r} is of step {call.step}, but the call gives one too")
    if call.guest:
        _guests.add(call.guest)
    return {
        "key": call.key,
        "step": _step_tensor(step) if computed else tf.constant(call.step or 0, tf.uint64),
        "has_step": computed or call.step is not None,
        "timeout": tf.constant(call.timeout, tf.float64),
        "endpoint": _token_of(call.engine, scope),
        "scope": call.scope,
        "peer": call.rank,
        "peer_name": call.peer_name,
        "stall_warning": call.stall_warning,
    }


def send(
    key: str | Key,
    tensor: Any,
    dst: str | int | None = None,
    *,
    step: Any = None,
    timeout: float | None = None,
    endpoint: Scope | None = None,
) -> Any:
    """`rdma_transport.send` as an op. `step` may be a tensor. In a graph, it returns the op."""
    arguments = _arguments(True, key, dst, step, timeout, endpoint)
    return _library.load().ops.rdma_transport_send(tensor=tensor, **arguments)


def recv(
    key: str | Key,
    src: str | int | None = None,
    *,
    dtype: Any,
    step: Any = None,
    timeout: float | None = None,
    endpoint: Scope | None = None,
) -> Any:
    """`rdma_transport.recv` as an op. Its result has any shape, which `tf.ensure_shape` fixes."""
    arguments = _arguments(False, key, src, step, timeout, endpoint)
    return _library.load().ops.rdma_transport_recv(dtype=dtype, **arguments)
