"""Memory that stays registered between transfers."""

import math
import operator
import threading
import weakref
from collections.abc import Iterable
from typing import Any, Self, SupportsIndex

import numpy as np
from numpy.typing import DTypeLike, NDArray

from rdma_transport import _core, _gpu, _tensors
from rdma_transport._dtypes import find_dtype
from rdma_transport._errors import ConfigError, show
from rdma_transport._rows import Rows
from rdma_transport._shards import Shard, split_dtensor
from rdma_transport._torch_tensors import is_instance

_MOST_DIMENSIONS = 64


def _extents(shape: Any) -> list[int]:
    try:
        extents = list(map(operator.index, shape if np.iterable(shape) else [shape]))
    except TypeError:
        raise TypeError(f"a shape is an integer or several, not {show(shape)}") from None
    if min(extents, default=0) < 0:
        raise ConfigError(f"the shape {show(shape)} has a negative extent")
    if len(extents) > _MOST_DIMENSIONS:
        raise ConfigError(f"a shape has {len(extents)} dimensions; the limit is {_MOST_DIMENSIONS}")
    return extents


def _check_dtype(dtype: np.dtype[Any]) -> None:
    """Records and dates pass, since views of them can be transferred."""
    if dtype.hasobject or dtype.kind in "SUT":
        raise TypeError(_tensors.explain_dtype(dtype))


def empty(
    shape: SupportsIndex | Iterable[SupportsIndex], dtype: DTypeLike = "float32"
) -> NDArray[Any]:
    """An uninitialised array that is registered once, and that peers on this host can map."""
    extents = _extents(shape)
    kind = find_dtype(dtype)
    _check_dtype(kind)
    size = min(math.prod(extents) * kind.itemsize, 1 << 62)
    return np.ndarray(extents, kind, buffer=_core.share(size))


def _retire(adoption: _core.GpuAdoption) -> None:
    """Memory must not be freed while a peer has it open by CUDA IPC."""
    if seconds := adoption.retire():
        timer = threading.Timer(seconds, _retire, [adoption])
        timer.daemon = True
        timer.start()


class _OnGpu:
    def __init__(self, view: _gpu.View) -> None:
        start, end = view.bounds()
        adoption = _core.GpuAdoption(start, end - start, view.writable, view.owner)
        self.close = weakref.finalize(self, _retire, adoption)
        self.close.atexit = False


def _adopt(tensor: Any) -> _core.Adoption | _OnGpu:
    if is_instance(tensor, "torch.distributed.tensor", "DTensor"):
        tensor = split_dtensor(tensor)[0]
    while isinstance(tensor, Rows | Shard):
        tensor = tensor.tensor
    array = _core.memory_in_place(tensor, False)
    _check_dtype(array.dtype)
    if isinstance(array, _gpu.View):
        return _OnGpu(array)
    return _core.Adoption(array)


class Registration:
    """Keeps a tensor registered until it is closed or dropped."""

    def __init__(self, tensor: Any) -> None:
        self._adoptions = [_adopt(part) for part in _core.tensors_of(tensor)]

    def close(self) -> None:
        """Transfers in progress finish as they are. It may be called again."""
        for adoption in self._adoptions:
            adoption.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def register(tensor: Any) -> Registration:
    """Keeps a long-lived tensor, or each of a mapping's or tree's, registered between transfers.

    Of Rows or a Shard, that is its `tensor`. It cannot be resized meanwhile.
    """
    return Registration(tensor)
