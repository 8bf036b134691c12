"""Finds the memory behind whatever is given as a tensor, without importing any framework."""

import contextlib
import enum
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rdma_transport import _gpu
from rdma_transport._shards import Shard
from rdma_transport._torch_tensors import is_instance as is_instance
from rdma_transport._torch_tensors import trace_export


class Dead(enum.Enum):
    """TensorFlow's dead tensor: the output of a branch that was not taken."""

    DEAD = "DEAD"

    def __repr__(self) -> str:
        return "rdma_transport.DEAD"


DEAD = Dead.DEAD
TREE_ADVICE = ". For nested values, lists and text, wrap the whole in rt.Tree"


def explain_dtype(dtype: np.dtype[Any]) -> str:
    advice = {
        "O": "nothing is pickled, so make it a numeric array",
        "M": "view it as int64",
        "m": "view it as int64",
    }.get(dtype.kind, "send its fields as a mapping" if dtype.names else "view it as uint8")
    return f"arrays of dtype {dtype} cannot be transferred; {advice}"


def overlaps_itself(array: NDArray[Any] | _gpu.View) -> bool:
    """Also true of a few interleavings that only as_strided can make."""
    span = array.itemsize
    for stride, extent in sorted(zip(map(abs, array.strides), array.shape, strict=True)):
        if extent > 1 and stride < span:
            return array.size > 0
        span += stride * (extent - 1)
    return False


@contextlib.contextmanager
def refusing(tensor: object) -> Iterator[None]:
    try:
        yield
    except (TypeError, MemoryError):
        raise
    except Exception as error:
        # Each library has errors of its own for a tensor that is symbolic, deleted or closed.
        raise TypeError(f"this {type(tensor).__name__} cannot be transferred: {error}") from error


def expose(tensor: Any, writing: bool) -> Any:
    """An array, a GPU's view, a DLPack capsule, or the torch tensor that it exports.

    With `writing`, of the tensor's own memory.
    """
    try:
        return _expose(tensor, writing)
    except Exception:
        with refusing(tensor):
            raise


def _expose(tensor: Any, writing: bool) -> Any:
    if is_instance(tensor, "numpy.ma", "MaskedArray"):
        raise TypeError("a masked array would lose its mask; send its data and mask as a mapping")
    if isinstance(tensor, np.ndarray):
        return tensor.view(np.ndarray)
    if _is_immutable(tensor):
        if writing:
            raise TypeError(f"out is read-only, as every {type(tensor).__name__} is")
        return _expose_immutable(tensor)
    if is_instance(tensor, "cupy", "ndarray"):
        return _gpu.of_cupy(tensor, writing)
    if isinstance(tensor, Shard):
        raise TypeError("a Shard is for publish and fetch; here, give its tensor")
    if tensor is DEAD:
        raise TypeError("DEAD cannot be part of a mapping or a tree, and cannot be out")
    if isinstance(tensor, Mapping):
        raise TypeError(f"mappings cannot be part of a mapping{TREE_ADVICE}")
    return _expose_by_protocol(tensor)


def _is_immutable(tensor: object) -> bool:
    return (
        isinstance(tensor, int | float | complex | np.generic)
        or is_instance(tensor, "tensorflow", "Tensor", "Variable")
        or is_instance(tensor, "jax", "Array")
    )


def _expose_immutable(tensor: Any) -> Any:
    if isinstance(tensor, int) and not -(2**63) <= tensor < 2**64:
        raise TypeError("an integer that does not fit in 64 bits cannot be transferred")
    if is_instance(tensor, "jax", "Array") and _gpu.exports_from_gpu(tensor):
        return _export_dlpack(tensor)
    # TensorFlow's __array__ fails for a 0-d bfloat16 or float8.
    if hasattr(tensor, "numpy") and tensor.shape == ():
        tensor = tensor.numpy()
    return np.asarray(tensor)


def _expose_by_protocol(tensor: Any) -> Any:
    if hasattr(tensor, "__cuda_array_interface__"):
        return _gpu.of_interface(tensor)
    try:
        view = memoryview(tensor)
    except TypeError:
        if not hasattr(tensor, "__dlpack__"):
            raise TypeError(
                f"a {type(tensor).__name__} is not a tensor: give a dense array, a buffer, "
                f"a number or a flat mapping of those{TREE_ADVICE}"
            ) from None
        return trace_export(lambda: _export_dlpack(tensor))
    array = np.asarray(view)
    return array.view(np.uint8) if array.dtype == "S1" else array


def _export_dlpack(tensor: Any) -> Any:
    # The producer makes this stream wait for its own work.
    options = {"stream": _gpu.DEFAULT_STREAM} if _gpu.exports_from_gpu(tensor) else {}
    try:
        capsule = tensor.__dlpack__(max_version=(1, 1), **options)
    except TypeError:
        capsule = tensor.__dlpack__(**options)
    if type(capsule).__name__ != "PyCapsule":
        raise TypeError(f"the __dlpack__ of this {type(tensor).__name__} did not return a capsule")
    return capsule
