"""The one place that knows the frameworks of a worker's tensors, and where their memory is."""

import sys
from typing import Any

import numpy as np

from rdma_transport import interop
from rdma_transport.ps._layout import DTYPES, Array


def is_torch(tensor: object) -> bool:
    return "torch" in sys.modules and isinstance(tensor, sys.modules["torch"].Tensor)


def is_on_gpu(tensor: Any) -> bool:
    if is_torch(tensor):
        return bool(tensor.is_cuda)
    return isinstance(tensor, getattr(sys.modules.get("cupy"), "ndarray", ()))


def empty_like(tensor: Any) -> Any:
    """For a tensor on a GPU."""
    if is_torch(tensor):
        return tensor.detach().new_empty(tensor.shape)
    with tensor.device:
        return sys.modules["cupy"].empty(tensor.shape, tensor.dtype)


def as_array(name: str, tensor: Any, timeout: float) -> Array:
    if is_on_gpu(tensor):
        return interop.to_numpy(tensor, timeout=timeout)
    if is_torch(tensor):
        try:
            return interop.to_numpy(tensor)
        except TypeError as error:
            raise TypeError(
                f"{name!r} must be a dense tensor on the CPU or a GPU: {error}"
            ) from None
    if isinstance(tensor, np.ndarray | np.generic) and not hasattr(tensor, "mask"):
        return np.asarray(tensor)
    raise TypeError(
        f"{name!r} is a {type(tensor).__name__}, not a NumPy or torch tensor, or CuPy's"
    )


def as_torch(array: Array) -> Any:
    torch = sys.modules["torch"]
    if array.dtype == DTYPES["bfloat16"]:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def like(array: Array, example: Any) -> Any:
    """In the framework of `example`, and on its device."""
    if is_torch(example):
        return as_torch(array).to(example.device)
    if is_on_gpu(example):
        with example.device:
            return sys.modules["cupy"].asarray(array)
    return array
