"""Collectives on CUDA tensors, which are computed on copies in host memory."""

from collections.abc import Callable
from typing import Any

import torch

from rdma_transport import _core
from rdma_transport._mirror import Mirror
from rdma_transport._torch_tensors import unwrap
from rdma_transport.collectives._call import Call

# The others write all of every output, and read one only if it is given as an input too.
_READ_OUTPUTS = ("all_reduce", "reduce", "broadcast")


def in_use() -> bool:
    """Spares a program without CUDA the search of every call's arguments."""
    return bool(torch.cuda.is_initialized())


def devices_of(tensors: list[Any]) -> list[Any]:
    """A future must be told them, or its callbacks do not wait for the streams that fill them."""
    return list({tensor.device for tensor in tensors if tensor.is_cuda})


def holds_cuda(item: Any) -> bool:
    if isinstance(item, torch.Tensor):
        return bool(item.is_cuda)
    return isinstance(item, list | tuple) and any(map(holds_cuda, item))


class Staged:
    """Made on the caller's thread, so that it follows that thread's current streams."""

    def __init__(
        self, name: str, timeout: float, results: list[Any], arguments: tuple[Any, ...]
    ) -> None:
        self._timeout = timeout
        self._written = {id(tensor) for tensor in results}
        self._reads_outputs = name in _READ_OUTPUTS
        self._twins: dict[int, Any] = {}
        self._reads: list[tuple[Mirror, Any]] = []
        self._writes: list[tuple[Mirror, Any]] = []
        self._operation: Callable[..., None] = arguments[0]
        self._arguments = self._on_host(arguments[1:])

    def _on_host(self, item: Any) -> Any:
        if isinstance(item, list | tuple):
            return [self._on_host(it) for it in item]
        if not holds_cuda(item):
            return item
        written, seen = id(item) in self._written, id(item) in self._twins
        if not seen:
            self._twins[id(item)] = torch.empty(item.shape, dtype=item.dtype, device="cpu")
        twin = self._twins[id(item)]
        copy = (Mirror(item, written, self._timeout), _core.as_array(twin, True))
        if written and not seen:
            self._writes.append(copy)
        if not written or seen or self._reads_outputs:
            self._reads.append(copy)
        return twin

    def __call__(self, call: Call) -> None:
        for mirror, host in self._reads:
            mirror.read(host)
        self._operation(call, *self._arguments)
        for mirror, host in self._writes:
            mirror.write(host)


def flat_source(tensor: Any) -> Any:
    return unwrap(tensor, False).detach().reshape(-1)


def flat_target(tensor: Any, timeout: float) -> tuple[Any, Callable[[], None] | None]:
    """What to receive into, and how to finish."""
    tensor = unwrap(tensor, True)
    if tensor.is_contiguous():
        # Unlike a detached view, `data` has a version of its own, so autograd is not told.
        return tensor.data.view(-1), None
    mirror = Mirror(tensor, True, timeout)
    host = _core.as_array(torch.empty(tensor.numel(), dtype=tensor.dtype, device="cpu"), True)
    return host, lambda: mirror.write(host)
