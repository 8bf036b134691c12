"""Finds where a tensor lies on a GPU, and which stream's work comes before ours."""

import math
import operator
import sys
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from rdma_transport._dtypes import find_dtype
from rdma_transport._torch_tensors import is_instance

# CUDA's handle for the legacy default stream, which DLPack and the array interface use too.
DEFAULT_STREAM = 1

_DLPACK_CUDA = 2
_DLPACK_MANAGED = 13
# Bounds every extent and stride, so that the core's sums cannot overflow.
_LARGEST_SPAN = 1 << 62


@dataclass(frozen=True, eq=False)
class View:
    """A non-empty array on a GPU. Strides are in bytes."""

    owner: object
    address: int
    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    stream: int
    writable: bool

    @property
    def itemsize(self) -> int:
        return self.dtype.itemsize

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def bounds(self) -> tuple[int, int]:
        reaches = [(n - 1) * stride for n, stride in zip(self.shape, self.strides, strict=True)]
        low, high = sum(min(it, 0) for it in reaches), sum(max(it, 0) for it in reaches)
        return self.address + low, self.address + high + self.itemsize


def view(
    owner: object,
    address: int,
    dtype: np.dtype[Any],
    shape: Iterable[int],
    strides: Iterable[int] | None,
    stream: int,
    writable: bool,
) -> Any:
    """A View, or an array on the host if it is empty."""
    extents = tuple(map(operator.index, shape))
    if 0 in extents:
        return np.empty(extents, dtype)
    if strides is None:
        strides = [dtype.itemsize * math.prod(extents[at + 1 :]) for at in range(len(extents))]
    steps = tuple(map(operator.index, strides))
    if not address:
        raise TypeError("the tensor has no memory behind it")
    span = sum(abs(extent * step) for extent, step in zip(extents, steps, strict=True))
    if min(extents, default=1) < 0 or not 0 < address < _LARGEST_SPAN - span:
        raise TypeError("the tensor has an impossible address, shape or strides")
    if not 0 <= stream < _LARGEST_SPAN:
        raise TypeError(f"the tensor has an impossible stream, {stream}")
    return View(owner, address, dtype, extents, steps, stream, writable)


def of_interface(tensor: Any) -> Any:
    """Where the interface names no stream, the default one is the best guess."""
    interface = tensor.__cuda_array_interface__
    if interface.get("mask") is not None:
        raise TypeError("a masked array would lose its mask; send its data and mask as a mapping")
    address, read_only = interface["data"]
    dtype, stream = np.dtype(interface["typestr"]), interface.get("stream") or DEFAULT_STREAM
    shape, strides = interface["shape"], interface.get("strides")
    return view(tensor, address, dtype, shape, strides, stream, not read_only)


def is_gathered(tensor: Any) -> bool:
    """Whether its framework would first copy it, if it were a strided source."""
    return is_instance(tensor, "cupy", "ndarray") or getattr(tensor, "is_cuda", False) is True


def of_cupy(tensor: Any, in_place: bool) -> Any:
    cupy = sys.modules["cupy"]
    # Each device has its own current stream.
    with tensor.device:
        # The copy engines take strides slowly, so CuPy's own kernel gathers a source.
        if not (in_place or tensor.flags.c_contiguous):
            tensor = cupy.ascontiguousarray(tensor)
        stream = cupy.cuda.get_current_stream().ptr
    return view(tensor, tensor.data.ptr, tensor.dtype, tensor.shape, tensor.strides, stream, True)


def of_torch(tensor: Any, owner: object) -> Any:
    torch = sys.modules["torch"]
    if torch.version.hip:
        raise TypeError("a tensor on a ROCm device cannot be transferred; move it to the CPU")
    name = str(tensor.dtype).removeprefix("torch.")
    dtype = find_dtype(name)
    strides = [stride * dtype.itemsize for stride in tensor.stride()]
    stream = torch.cuda.current_stream(tensor.device).cuda_stream
    return view(owner, tensor.data_ptr(), dtype, tensor.shape, strides, stream, True)


def exports_from_gpu(tensor: Any) -> bool:
    """By DLPack. JAX raises for an array that is sharded, deleted or traced."""
    try:
        return tensor.__dlpack_device__()[0] in (_DLPACK_CUDA, _DLPACK_MANAGED)
    except Exception:
        return False
