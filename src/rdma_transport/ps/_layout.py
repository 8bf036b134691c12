"""Cuts a model into equal shares for the servers, and each share into the pieces that travel."""

import functools
import itertools
import math
import operator
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
# Each tensor's dtype and shape, in the form that JSON gives back.
Model = Mapping[str, list[Any]]

# Those that can be trained, and those that a torch module's other tensors may have too.
FLOATS = ("float64", "float32", "float16", np.dtype(ml_dtypes.bfloat16).name)
DTYPES: dict[str, np.dtype[Any]] = {
    name: np.dtype(name)
    for name in (*FLOATS, "bool", "uint8", "int8", "int16", "int32", "int64", "complex64")
}
# Tensors are cut between rows, so that they can have sparse gradients, unless a row is longer.
LONGEST_ROW = 64 << 10

# Below this, copying a tensor next to others costs less than a transfer of its own.
_SMALL = 128 << 10
_SMALLEST_PIECE = 256 << 10
_LARGEST_PIECE = 1 << 20
# A server holds a few pieces in transit, which must stay a small part of its share.
_PIECES_IN_A_SHARE = 32
_ALIGNMENT = 64


class Run(NamedTuple):
    """Consecutive elements of a flattened tensor."""

    name: str
    start: int
    stop: int

    @property
    def length(self) -> int:
        return self.stop - self.start


@dataclass
class Piece:
    """Part of a large tensor, or several small ones. `offset` is in the model's flat buffer."""

    index: int
    server: int
    dtype: np.dtype[Any]
    offset: int
    packed: bool
    size: int = 0
    runs: list[Run] = field(default_factory=list)
    # Of its tensors.
    mask: int = 0

    @property
    def gradient_key(self) -> str:
        return f"gradient {self.index}"

    @property
    def parameter_key(self) -> str:
        return f"parameters {self.index}"

    def within(self, memory: Array, offset: int) -> Array:
        return memory[offset : offset + self.size].view(self.dtype)


def aligned(size: int) -> int:
    return -(-size // _ALIGNMENT) * _ALIGNMENT


def size_of(entry: list[Any]) -> int:
    dtype, shape = entry
    return int(math.prod(shape)) * DTYPES[dtype].itemsize


def row_length(entry: list[Any]) -> int:
    """In elements. 0 for a tensor that is not cut between rows."""
    dtype, shape = entry
    length = int(math.prod(shape[1:]))
    return length if shape and length * DTYPES[dtype].itemsize <= LONGEST_ROW else 0


def working_dtype(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """16 bits are too few for a sum of gradients, or for Adam's squares."""
    return dtype if dtype.itemsize >= 4 else np.dtype(np.float32)


class Names:
    """Gives each tensor a bit, so that a set of them is an integer: a mask."""

    def __init__(self, model: Iterable[str], tables: Iterable[str] = ()) -> None:
        self.bits = {name: 1 << at for at, name in enumerate((*sorted(model), *sorted(tables)))}
        self.model, self.tables = self.mask(model), self.mask(tables)
        self.of = functools.lru_cache(64)(self._of)

    def mask(self, names: Iterable[str]) -> int:
        return sum(map(self.bits.__getitem__, names))

    def _of(self, mask: int) -> list[str]:
        return [name for name, bit in self.bits.items() if bit & mask]


def union(masks: Iterable[int]) -> int:
    return functools.reduce(operator.or_, masks, 0)


class Layout:
    """It depends only on the model and the number of servers, so every member derives the same."""

    def __init__(self, model: Model, servers: int) -> None:
        self.model = model
        self.offsets: dict[str, int] = {}
        self.pieces: list[Piece] = []
        self.size = 0
        self._share = max(-(-sum(map(size_of, model.values())) // servers), 1)
        limit = aligned(self._share // _PIECES_IN_A_SHARE)
        self._limit = min(max(limit, _SMALLEST_PIECE), _LARGEST_PIECE)
        self._placed = 0
        self._bits = Names(model).bits
        for name in sorted(model, key=lambda it: (model[it][0], size_of(model[it]) < _SMALL, it)):
            self._place(name)

    def in_turns(self) -> list[Piece]:
        """Each server's first piece, then each one's second, so that all can start at once."""
        shares = (list(it) for _, it in itertools.groupby(self.pieces, lambda piece: piece.server))
        return [piece for turn in itertools.zip_longest(*shares) for piece in turn if piece]

    def runs_of(self, server: int) -> dict[str, Run]:
        """What that server holds of each tensor."""
        runs: dict[str, Run] = {}
        for run in (run for piece in self.pieces if piece.server == server for run in piece.runs):
            runs[run.name] = runs.get(run.name, run)._replace(stop=run.stop)
        return runs

    def _place(self, name: str) -> None:
        dtype, packed = DTYPES[self.model[name][0]], size_of(self.model[name]) < _SMALL
        if not (packed and self.pieces and self.pieces[-1].dtype == dtype):
            self.size = aligned(self.size)
        self.offsets[name] = self.size
        for server, run in self._cut(name, dtype.itemsize):
            size = run.length * dtype.itemsize
            if not (packed and self._last_has_room(server, dtype, size)):
                self.pieces.append(Piece(len(self.pieces), server, dtype, self.size, packed))
            self.pieces[-1].runs.append(run)
            self.pieces[-1].mask |= self._bits[name]
            self.pieces[-1].size += size
            self.size += size

    def _cut(self, name: str, itemsize: int) -> Iterator[tuple[int, Run]]:
        start, count = 0, math.prod(self.model[name][1])
        unit = row_length(self.model[name]) or 1
        while start < count:
            server, used = divmod(self._placed, self._share)
            room = min(self._share - used, self._limit)
            run = Run(name, start, min(count, start - (-room // (unit * itemsize)) * unit))
            self._placed += run.length * itemsize
            start = run.stop
            yield server, run

    def _last_has_room(self, server: int, dtype: np.dtype[Any], size: int) -> bool:
        return any(
            (last.packed, last.server, last.dtype) == (True, server, dtype)
            and last.offset + last.size == self.size
            and last.size + size <= self._limit
            for last in self.pieces[-1:]
        )


def differences(ours: Model, theirs: Model, us: str, them: str, most: int = 5) -> str:
    """Empty if the models are alike."""
    found = []
    for name in sorted({*ours, *theirs}):
        if name not in ours or name not in theirs:
            has, lacks = (us, them) if name in ours else (them, us)
            found.append(f"{name!r} is in {has} but not in {lacks}")
        elif ours[name] != theirs[name]:
            mine, other = (f"{dtype} {tuple(shape)}" for dtype, shape in (ours[name], theirs[name]))
            found.append(f"{name!r} is {mine} in {us} but {other} in {them}")
    rest = [f"and {len(found) - most} more"] if len(found) > most else []
    return "; ".join(found[:most] + rest)
