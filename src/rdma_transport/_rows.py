"""Chosen rows of a tensor, and the checks of their indices."""

import functools
import operator
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, SupportsIndex, final

import numpy as np
from numpy.typing import NDArray

from rdma_transport import _gpu
from rdma_transport._errors import ConfigError, show
from rdma_transport._torch_tensors import is_instance

_NOT_A_MASK = "indices must be integers, not booleans; for a mask, give numpy.flatnonzero(mask)"


def _index_of(item: Any) -> int:
    if isinstance(item, bool) or "bool" in str(getattr(item, "dtype", "")):
        raise TypeError(_NOT_A_MASK)
    try:
        return operator.index(item)
    except TypeError:
        raise TypeError(f"indices must be integers, and {show(item)} is not") from None


def _from_sequence(items: Sequence[Any]) -> NDArray[np.int64]:
    plain = isinstance(items, range) or set(map(type, items)) <= {int}
    numbers = items if plain else [_index_of(item) for item in items]
    try:
        return np.fromiter(numbers, np.int64, len(numbers))
    except OverflowError:
        raise ConfigError(f"the index {show(max(numbers, key=abs))} is out of range") from None


def _from_array(indices: Any) -> NDArray[np.int64]:
    if is_instance(indices, "torch", "Tensor"):
        if indices.is_floating_point() and indices.numel():
            raise TypeError(f"indices must be integers, not {indices.dtype}")
        indices = indices.numpy(force=True)
    elif is_instance(indices, "cupy", "ndarray"):
        indices = indices.get()
    array = np.asarray(indices)
    if array.ndim != 1:
        raise TypeError(f"indices must have one dimension, and these have the shape {array.shape}")
    if array.dtype == bool:
        raise TypeError(_NOT_A_MASK)
    # An empty array that was given no dtype has floats.
    if array.size and array.dtype.kind not in "iu":
        raise TypeError(f"indices must be integers, not {array.dtype}")
    if array.dtype.kind == "u" and array.max(initial=0) > np.iinfo(np.int64).max:
        raise ConfigError(f"the index {array.max()} is out of range")
    return array.astype(np.int64, copy=False)


def _copy_indices(indices: Any) -> NDArray[np.int64]:
    """An array over bytes, which nobody can make writable."""
    if hasattr(indices, "shape"):
        array = _from_array(indices)
    elif isinstance(indices, Iterable) and not isinstance(indices, str | bytes | set | Mapping):
        array = _from_sequence(indices if isinstance(indices, Sequence) else list(indices))
    else:
        raise TypeError(f"indices are a list, a range or an array of integers, not {show(indices)}")
    return np.frombuffer(array.tobytes(), np.int64)


@final
class Rows:
    """`tensor[indices]` along axis 0, without making it. The indices are copied."""

    def __init__(self, tensor: Any, indices: Iterable[SupportsIndex]) -> None:
        if isinstance(tensor, Rows | Mapping | list | tuple):
            raise TypeError(f"Rows takes one tensor, not a {type(tensor).__name__}")
        self._tensor = tensor
        self._indices = _copy_indices(indices)

    @property
    def tensor(self) -> Any:
        return self._tensor

    @property
    def indices(self) -> NDArray[np.int64]:
        return self._indices.view()

    def __repr__(self) -> str:
        shown = np.array2string(self._indices, separator=", ", threshold=8)
        return f"Rows(<{type(self._tensor).__name__}>, {shown})"

    @functools.cached_property
    def _highest(self) -> int:
        """A negative index counts as higher than any other."""
        return int(self._indices.view(np.uint64).max()) if self._indices.size else -1

    @functools.cached_property
    def _repeated(self) -> NDArray[np.int64]:
        ordered = np.sort(self._indices)
        repeated: NDArray[np.int64] = ordered[1:][ordered[1:] == ordered[:-1]]
        return repeated


class RowsView:
    """Rows whose indices have been checked against the memory of their tensor."""

    def __init__(self, rows: Rows, whole: NDArray[Any] | _gpu.View, writing: bool) -> None:
        if not whole.shape:
            raise TypeError("a 0-d tensor has no rows")
        indices, count = rows._indices, whole.shape[0]
        if rows._highest >= count:
            index = indices[(indices < 0) | (indices >= count)][0]
            advice = "; rows are counted from 0, and never from the end" if index < 0 else ""
            raise ConfigError(f"the index {index} is out of range for {count} rows{advice}")
        if writing and rows._repeated.size:
            raise ConfigError(f"the index {rows._repeated[0]} is repeated in rows to be written")
        self.whole = whole
        self.indices = indices
        self.dtype: np.dtype[Any] = whole.dtype
        self.shape: tuple[int, ...] = (len(indices), *whole.shape[1:])
