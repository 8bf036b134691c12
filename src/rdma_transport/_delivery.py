"""The methods that return what was received. The compiled classes take them from here.

Python runs signal handlers when a compiled function returns, before the caller can store its
result. It runs none when it reads an attribute or returns from a Python function. So each of these
waits in a compiled call, and only then makes the result the caller's by reading an attribute.
A call through `**`, from C or under a debugger returns as a compiled one does.
"""

from typing import TYPE_CHECKING, Any

from rdma_transport._keys import Key

if TYPE_CHECKING:
    from rdma_transport._core import CompletionQueue, Scope, Transfer


def recv(
    self: "Scope",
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
    return self._recv(key, src, step, out, framework, device, timeout).handed_over


def wait(self: "Transfer", timeout: float | None = None) -> Any:
    """Returns the result, or raises the failure. A time-out leaves the transfer pending."""
    try:
        return self._wait(timeout).handed_over
    finally:
        # A traceback would keep the receive alive, and with it the next receive's tensor.
        del self


def result(self: "Transfer") -> Any:
    """As `wait(0)`, under the name that asyncio's futures have for it."""
    try:
        return self._wait(0).handed_over
    finally:
        # As in `wait`.
        del self


def wait_on_queue(self: "CompletionQueue", timeout: float | None = None) -> list["Transfer"]:
    """Returns the transfers that have ended, either way. Only after `wake` are there none.

    A time-out or Ctrl-C leaves them all in the queue.
    """
    return self._wait(timeout).handed_over


wait_on_queue.__name__ = wait_on_queue.__qualname__ = "wait"
