"""What users give for tables and sparse gradients, and the checks of their ids."""

import operator
from dataclasses import KW_ONLY, dataclass
from typing import Any, NamedTuple

import numpy as np

import rdma_transport as rt
from rdma_transport import interop
from rdma_transport.ps._checks import real, whole
from rdma_transport.ps._layout import Array


@dataclass(frozen=True)
class Table:
    """`rows` vectors of `dim` float32, which live only on the servers. Give it to `Worker.init`."""

    rows: int
    dim: int
    _: KW_ONLY
    std: float = 1.0
    seed: int = 0

    def __post_init__(self) -> None:
        for name, least in (("rows", 1), ("dim", 1), ("seed", 0)):
            object.__setattr__(self, name, whole(name, getattr(self, name), least))
        object.__setattr__(self, "std", real("std", self.std, below=1e37))
        if self.rows * self.dim >= 2**60:
            raise rt.ConfigError(f"a table of {self.rows} x {self.dim} is too large for any job")


@dataclass(frozen=True, eq=False)
class Sparse:
    """A gradient that has one of `rows` for each of `ids`, and is zero elsewhere. Repeats add."""

    ids: Any
    rows: Any


class Rows(NamedTuple):
    """Distinct ids, and a flat row for each."""

    ids: Array
    values: Array


def check_ids(name: str, given: Any, count: int, timeout: float) -> Array:
    """As int64, in the shape given."""
    try:
        listed = isinstance(given, list | tuple | range | int)
        ids = np.asarray(given) if listed else interop.to_numpy(given, timeout=timeout)
        # Python's integers may be too large for NumPy's.
        if ids.dtype == object:
            ids = np.vectorize(operator.index, [object])(ids)
        elif ids.size and ids.dtype.kind not in "iu":
            raise TypeError(f"these are {ids.dtype}")
    except (TypeError, ValueError) as error:
        raise TypeError(f"the ids for {name!r} must be an array of integers: {error}") from None
    if ids.size and not (ids.min() >= 0 and ids.max() < count):
        wrong = ids[(ids < 0) | (ids >= count)].flat[0]
        raise rt.ConfigError(f"the id {wrong} is out of range for {name!r}, which has {count} rows")
    return ids.astype(np.int64, order="C", copy=False)
