"""Boxes of a larger tensor: `Shard`, and the one that a DTensor holds in this process."""

import functools
import operator
import sys
from collections.abc import Iterable, Mapping
from typing import Any, SupportsIndex, final

from rdma_transport._errors import ConfigError, show

# An offset, the whole tensor's shape, and the box's own shape where that is known beforehand.
Box = tuple[tuple[int, ...], tuple[int, ...], tuple[int, ...] | None]
_Runs = list[range]


def _integers(role: str, given: Any) -> tuple[int, ...]:
    try:
        items = tuple(given) if isinstance(given, Iterable) else (given,)
        if isinstance(given, bytes | set | Mapping) or any(isinstance(it, bool) for it in items):
            raise TypeError
        numbers = tuple(map(operator.index, items))
    except TypeError:
        raise TypeError(f"{role} must be an integer for each axis, not {show(given)}") from None
    if not all(0 <= number < 2**62 for number in numbers):
        raise ConfigError(f"{role} must be from 0 to 2**62 on each axis, not {show(given)}")
    return numbers


@final
class Shard:
    """`tensor` is the box at `offset` of a tensor of `shape`. For `publish` and `fetch`."""

    __slots__ = ("_box", "_tensor")

    def __init__(
        self,
        tensor: Any,
        offset: Iterable[SupportsIndex] | SupportsIndex,
        shape: Iterable[SupportsIndex] | SupportsIndex,
    ) -> None:
        if isinstance(tensor, Shard | Mapping | list | tuple):
            raise TypeError(f"Shard takes one tensor, not a {type(tensor).__name__}")
        self._tensor = tensor
        self._box: Box = (_integers("offset", offset), _integers("shape", shape), None)
        if len(self.offset) != len(self.shape):
            raise ConfigError(
                f"the offset {self.offset} and the shape {self.shape} differ in length"
            )

    @property
    def tensor(self) -> Any:
        return self._tensor

    @property
    def offset(self) -> tuple[int, ...]:
        return self._box[0]

    @property
    def shape(self) -> tuple[int, ...]:
        """Of the whole."""
        return self._box[1]

    def __repr__(self) -> str:
        return f"Shard(<{type(self._tensor).__name__}>, offset={self.offset}, shape={self.shape})"


def _chunk(runs: _Runs, count: int, index: int) -> _Runs:
    """As torch.chunk cuts the concatenated runs, with empty chunks at the end if need be."""
    size = -(-sum(map(len, runs)) // count)
    start, chunk = index * size, []
    for run in runs:
        chunk.append(run[max(start, 0) : max(start + size, 0)])
        start -= len(run)
    return [run for run in chunk if run]


@functools.lru_cache(maxsize=16384)
def _box_in_mesh(
    shape: tuple[int, ...], placements: Any, mesh: tuple[int, ...], coordinate: tuple[int, ...]
) -> Box:
    axes = [[range(extent)] for extent in shape]
    for placement, count, index in zip(placements, mesh, coordinate, strict=True):
        if count == 1 or placement.is_replicate():
            continue
        if placement.is_partial():
            raise TypeError(
                f"a DTensor that is placed as {placement} has yet to be reduced; "
                "redistribute it first"
            )
        if not hasattr(placement, "dim"):
            raise TypeError(f"the placement {placement} is not known; redistribute it first")
        # FSDP2 over tensor parallel takes a chunk of each of the later axis's chunks.
        factor, runs = int(getattr(placement, "split_factor", 1)), axes[placement.dim]
        parts = [_chunk(runs, factor, part) for part in range(factor)]
        axes[placement.dim] = [run for part in parts for run in _chunk(part, count, index)]
    offset = tuple(runs[0].start if runs else 0 for runs in axes)
    extent = tuple(sum(map(len, runs)) for runs in axes)
    if any(runs and runs[-1].stop - runs[0].start != sum(map(len, runs)) for runs in axes):
        raise TypeError(
            f"this process's part of a DTensor placed as {placements} is not one box; "
            "redistribute it first"
        )
    return offset, shape, extent


def split_dtensor(tensor: Any) -> tuple[Any, Box]:
    """Its local tensor, and where that lies."""
    mesh = tensor.device_mesh
    coordinate = mesh.get_coordinate()
    if coordinate is None:
        raise TypeError("this process is not in the DTensor's mesh, so leave the tensor out")
    box = _box_in_mesh(tuple(tensor.shape), tensor.placements, tuple(mesh.shape), tuple(coordinate))
    with sys.modules["torch"].no_grad():
        return tensor.to_local(), box


def explain_misfit(box: Box, extent: tuple[int, ...]) -> str:
    offset, shape, expected = box
    if expected is None:
        return f"a shard of shape {extent} at {offset} does not lie within the shape {shape}"
    return f"the DTensor's local tensor has the shape {extent}, but its placements give {expected}"
