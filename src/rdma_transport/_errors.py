"""The errors that users catch, and the logger that they configure."""

import logging
import re

logger = logging.getLogger("rdma_transport")


class TransportError(Exception):
    """The base of the library's errors. `key`, `step` and `peer` are None where none applies."""

    def __init__(
        self,
        message: str,
        *,
        key: str | None = None,
        step: int | None = None,
        peer: str | None = None,
    ) -> None:
        super().__init__(message)
        self.key = key
        self.step = step
        self.peer = peer


class TransferTimeoutError(TransportError, TimeoutError):
    """A deadline passed. The message says what or who was awaited."""


class PeerLostError(TransportError, ConnectionError):
    """The peer died, froze, was cut off, left, or failed to prove the key."""


class StepAbortedError(TransportError):
    """Some member aborted the step."""

    reason: str = ""


class TransferCancelledError(TransportError):
    """The transfer was cancelled at either end, or the endpoint was closed."""


class TensorMismatchError(TransportError, ValueError):
    """The tensor does not fit `out` or the framework asked for. It can still be received."""


class ConfigError(TransportError, ValueError):
    """A bad setting, cluster, key or peer; a busy port; a transport that cannot be had."""


class OutOfMemoryError(TransportError, MemoryError):
    """Users catch it by either base."""


_TOKEN = re.compile(r"(rdma:/*[^/]{0,2000}/|:\d+/(?=[0-9a-f]{6})).+|[0-9a-f]{24,}", re.I | re.S)


def hide_tokens(text: str) -> str:
    """For quoting what may be a guest's address, whole or damaged, given in the wrong place."""
    return _TOKEN.sub(r"\1...", text[:4000])


def show(value: object, limit: int = 80) -> str:
    """The start of its repr. Python refuses to print an integer of thousands of digits."""
    try:
        return (hide_tokens(repr(value)) if isinstance(value, str | bytes) else repr(value))[:limit]
    except ValueError:
        return f"<{type(value).__name__} too long to print>"


_warned: set[object] = set()


def warn_once(topic: object, message: str, *arguments: object) -> None:
    """Warns the first time in this process that `topic` comes up."""
    if topic not in _warned and len(_warned) < 10_000:
        _warned.add(topic)
        logger.warning(message, *arguments)
