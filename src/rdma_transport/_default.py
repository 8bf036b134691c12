"""The process's default endpoint, and the module functions that use it."""

import contextvars
import os
import threading
from collections.abc import Iterable, Mapping
from typing import Any

from rdma_transport import _cancellation, _core
from rdma_transport._cluster.layout import ClusterSpec
from rdma_transport._cluster.store_client import Store
from rdma_transport._core import Publication, Scope, Transfer
from rdma_transport._endpoint import Endpoint, endpoints
from rdma_transport._errors import ConfigError, warn_once
from rdma_transport._keys import Key
from rdma_transport._settings import read_settings

# Only `init` takes it. It is reentrant because a signal handler may interrupt `init` with another.
_lock = threading.RLock()
_endpoint: Endpoint | None = None
# Set while `init` is making the endpoint.
_starting: _cancellation.Token | None = None
_first_arguments: dict[str, object] = {}


def _conflicts(
    endpoint: Endpoint, arguments: Mapping[str, Any], settings: Mapping[str, object]
) -> list[str]:
    asked = read_settings(settings)
    names = [
        name
        for name, value in settings.items()
        if value is not None and getattr(asked, name) != getattr(endpoint._settings, name)
    ]
    held = {**_first_arguments, "name": endpoint.name, "rank": endpoint.rank, "size": endpoint.size}
    return names + [
        name
        for name, value in arguments.items()
        if value is not None and value not in (held[name], _first_arguments[name])
    ]


def init(
    cluster: ClusterSpec | None = None,
    name: str | None = None,
    *,
    jobs: Mapping[str, int] | None = None,
    store: Store | None = None,
    rank: int | None = None,
    size: int | None = None,
    **settings: object,
) -> Endpoint:
    """Makes the process's default endpoint, or returns it if these arguments agree with it."""
    arguments: dict[str, Any] = {
        "cluster": cluster,
        "name": name,
        "jobs": jobs,
        "store": store,
        "rank": rank,
        "size": size,
    }
    endpoint = _endpoint
    if endpoint is not None and endpoint._leaving and not endpoint._closed:
        # Its successor may need its port, and this may be a handler that interrupted the closing.
        endpoint.close()
    with _lock:
        if _starting:
            raise ConfigError(
                "the default endpoint does not exist yet: this call interrupted the init that is "
                "making it"
            )
        endpoint = _endpoint
        if endpoint is None or endpoint._closed:
            made = contextvars.copy_context().run(_start, arguments, settings)
            return made or init(**{**arguments, **settings})
    if endpoint._engine.inert:
        # Starting afresh unasked would check in under the parent's name.
        raise ConfigError(
            "the default endpoint belongs to the process that forked this one; call "
            "shutdown() first to make another, or make an Endpoint"
        )
    if conflicts := _conflicts(endpoint, arguments, settings):
        raise ConfigError(
            f"the default endpoint exists already, with another {' and '.join(conflicts)}; "
            "call shutdown() first, or make a second Endpoint"
        )
    return endpoint


_core.set_default(None, init)


def _start(arguments: dict[str, Any], settings: Mapping[str, object]) -> Endpoint | None:
    """None if a signal handler has just made the endpoint."""
    global _endpoint, _first_arguments, _starting
    endpoint = None
    try:
        _starting = token = _cancellation.Token()
        if _endpoint is not None and not _endpoint._closed:
            return None
        _cancellation.current.set(token)
        endpoint = Endpoint(**{**arguments, **settings})
        # Published first: a `shutdown` either finds the endpoint, or has cancelled by now.
        _endpoint, _first_arguments = endpoint, arguments
        _core.set_default(endpoint._engine, init)
        _cancellation.check()
        return endpoint
    except BaseException:
        if endpoint is not None:
            _endpoint = None
            endpoint.close(0)
        raise
    finally:
        _starting = None


def shutdown() -> None:
    """Closes the default endpoint, or cancels the `init` that is making it. So does the exit."""
    global _endpoint
    if starting := _starting:
        starting.cancelled = True
    if (endpoint := _endpoint) is not None:
        try:
            endpoint.close()
        finally:
            # An `init` may have replaced it. No handler or thread runs within this statement.
            _endpoint = None if _endpoint is endpoint else _endpoint


def _forget_other_threads() -> None:
    global _lock, _starting
    _lock, _starting = threading.RLock(), None


os.register_at_fork(after_in_child=_forget_other_threads)


def send(
    key: str | Key,
    tensor: Any,
    dst: str | int | None = None,
    *,
    step: int | None = None,
    timeout: float | None = None,
) -> None:
    """Sends a tensor, and returns when it may be changed again."""
    (_endpoint or init()).send(key, tensor, dst, step=step, timeout=timeout)


def recv(
    key: str | Key,
    src: str | int | None = None,
    *,
    step: int | None = None,
    out: Any = None,
    framework: str = "numpy",
    device: Any = None,
    timeout: float | None = None,
) -> Any:
    """Returns the next tensor of this key and step, or fills and returns `out`."""
    return (_endpoint or init()).recv(
        key, src, step=step, out=out, framework=framework, device=device, timeout=timeout
    )


def isend(
    key: str | Key, tensor: Any, dst: str | int | None = None, *, step: int | None = None
) -> Transfer:
    """Starts a send that borrows the tensor until it ends."""
    return (_endpoint or init()).isend(key, tensor, dst, step=step)


def irecv(
    key: str | Key,
    src: str | int | None = None,
    *,
    step: int | None = None,
    out: Any = None,
    framework: str = "numpy",
    device: Any = None,
) -> Transfer:
    """Starts a receive."""
    return (_endpoint or init()).irecv(
        key, src, step=step, out=out, framework=framework, device=device
    )


def publish(key: str, value: Any, *, step: int | None = None, copy: bool = False) -> Publication:
    """Lets any number of readers fetch a value, and returns at once."""
    return (_endpoint or init()).publish(key, value, step=step, copy=copy)


def fetch(
    key: str,
    src: str | int | Iterable[str | int],
    *,
    newer_than: int | None = None,
    out: Any = None,
    framework: str = "numpy",
    device: Any = None,
    timeout: float | None = None,
) -> Any:
    """Waits for a version that all of `src` have published, and returns it or fills `out`."""
    return (_endpoint or init()).fetch(
        key,
        src,
        newer_than=newer_than,
        out=out,
        framework=framework,
        device=device,
        timeout=timeout,
    )


def ifetch(
    key: str,
    src: str | int | Iterable[str | int],
    *,
    newer_than: int | None = None,
    out: Any = None,
    framework: str = "numpy",
    device: Any = None,
) -> Transfer:
    """Starts a fetch."""
    return (_endpoint or init()).ifetch(
        key, src, newer_than=newer_than, out=out, framework=framework, device=device
    )


def abort(step: int, reason: str = "") -> None:
    """Fails every pending and later transfer of this step, on every member."""
    (_endpoint or init()).abort(step, reason)


def scope(name: str) -> Scope:
    """A view of the default endpoint with its own keys, steps and aborts."""
    return (_endpoint or init()).scope(name)


def listen(at: str | None = None) -> str:
    """Returns an address that admits whoever gives it to `connect`. It is a credential."""
    return (_endpoint or init()).listen(at)


def connect(address: str | bytes, timeout: float | None = None) -> str:
    """Links to an endpoint that listens, unless it is a guest already, and returns its name."""
    return (_endpoint or init()).connect(address, timeout)


def disconnect(name: str, timeout: float | None = None) -> None:
    """Ends the link to a guest, once it has what it was sent, or after `timeout`."""
    (_endpoint or init()).disconnect(name, timeout)


def guests() -> list[str]:
    """The names of the default endpoint's guests. It never starts one."""
    endpoint = _endpoint
    return endpoint.guests if endpoint else []


def stats() -> dict[str, Any]:
    """The `stats` of the default endpoint, or else of the only open one. It never starts one."""
    default = _endpoint
    candidates = [] if _starting else [default] if default else endpoints()
    if len(candidates) == 1:
        return candidates[0].stats()
    if candidates:
        warn_once(
            "stats",
            "stats() is empty: there is no default endpoint, and %d others are open; "
            "ask each of rdma_transport.endpoints()",
            len(candidates),
        )
    return {"pending": [], "buffered_bytes": 0, "peers": {}}
