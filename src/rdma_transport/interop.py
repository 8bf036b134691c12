"""For libraries built on this one: any tensor's memory, a framework's store, and the exit."""

import contextlib
import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rdma_transport import _arguments, _core, _exit, _torch_tensors
from rdma_transport._cluster.fresh_store import find_part
from rdma_transport._endpoint import Endpoint
from rdma_transport._errors import ConfigError, TensorMismatchError
from rdma_transport._exit import is_failure
from rdma_transport._members import Members
from rdma_transport._mirror import Mirror
from rdma_transport._rows import Rows
from rdma_transport._tensors import DEAD

__all__ = [
    "Target",
    "as_array",
    "at_exit",
    "copy_from_numpy",
    "fresh_endpoint",
    "is_exit_failing",
    "is_failure",
    "to_numpy",
    "unwrap",
]


def _mirror(tensor: Any, writing: bool, timeout: float | None) -> Mirror:
    if tensor is DEAD or isinstance(tensor, Mapping):
        raise TypeError("give one tensor, not DEAD or a mapping")
    return Mirror(
        tensor, writing, math.inf if timeout is None else _arguments.check_timeout(timeout)
    )


def to_numpy(tensor: Any, *, timeout: float | None = None) -> NDArray[Any]:
    """The values of one tensor that could be sent, to be read. It copies only where it must.

    For a tensor on a GPU, it first waits at most `timeout` for the work on the tensor's stream.
    """
    mirror = _mirror(tensor, False, timeout)
    return mirror.read() if mirror.on_host is None else mirror.on_host


def as_array(tensor: Any, writable: bool = False) -> NDArray[Any]:
    """A view of one tensor in host memory, which holds that memory in place while it lives.

    Autograd is not told of writes through it.
    """
    return _core.as_array(tensor, writable)


def unwrap(tensor: Any, writable: bool = False) -> Any:
    """The plain tensor that holds a torch wrapper's value. Anything else is returned as it is."""
    if _torch_tensors.is_instance(tensor, "torch", "Tensor"):
        return _torch_tensors.unwrap(tensor, writable)
    return tensor


class Target:
    """Holds one tensor that could be a receive's `out`, to be filled later from any thread.

    On a GPU, `fill` follows what is on the tensor's stream now. Autograd is not told.
    """

    def __init__(self, out: Any, *, timeout: float | None = None) -> None:
        self._mirror = _mirror(out, True, timeout)
        self.dtype: np.dtype[Any] = self._mirror.dtype
        self.shape: tuple[int, ...] = self._mirror.shape

    def fill(self, array: NDArray[Any]) -> None:
        if not isinstance(array, np.ndarray):
            raise TypeError(f"give a NumPy array to copy, not a {type(array).__name__}")
        array = to_numpy(array)
        if (array.dtype, array.shape) != (self.dtype, self.shape):
            raise TensorMismatchError(
                f"the array is {array.dtype} of shape {array.shape}, "
                f"but out is {self.dtype} of shape {self.shape}"
            )
        if self._mirror.on_host is None:
            self._mirror.write(np.ascontiguousarray(array))
        else:
            np.copyto(self._mirror.on_host, array)


def copy_from_numpy(array: NDArray[Any], out: Any, *, timeout: float | None = None) -> None:
    """Fills one tensor that could be a receive's `out`. It waits as `to_numpy` does."""
    Target(out, timeout=timeout).fill(array)
    _torch_tensors.note_write(out.tensor if isinstance(out, Rows) else out)


def fresh_endpoint(
    store: Any, job: str, rank: int, size: int, wait: float, **settings: Any
) -> Endpoint:
    """A member of a new cluster, through a store that may hold the keys of earlier clusters.

    All members call it together, and each waits `wait` seconds for the others to do so.
    """
    if not all(callable(getattr(store, name, None)) for name in ("set", "get", "check")):
        raise ConfigError(f"the store needs the methods set, get and check: {store!r:.80}")
    members = Members([f"{job}:{index}" for index in range(size)], rank)
    with contextlib.closing(find_part(store, members, _arguments.check_timeout(wait))) as part:
        return Endpoint(store=part, rank=rank, size=size, jobs={job: size}, **settings)


def at_exit(hook: Callable[[], object]) -> None:
    """Has `hook()` run once as the process ends, before its endpoints close.

    A forked child starts with no hooks.
    """
    if not callable(hook):
        raise TypeError(f"a hook must be callable, and {hook!r:.80} is not")
    _exit.register(hook)


def is_exit_failing() -> bool:
    """Whether the program has ended in failure, so that a hook should wait for no peer."""
    return _exit.failing()
