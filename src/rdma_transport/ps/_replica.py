"""A worker's copy of the parameters, into which the servers' pieces and rows are received."""

import functools
import math
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

import rdma_transport as rt
from rdma_transport import interop
from rdma_transport.ps import _tensors
from rdma_transport.ps._checksums import Checksums
from rdma_transport.ps._layout import DTYPES, FLOATS, Array, Layout, Piece, aligned, size_of
from rdma_transport.ps._schema import Schema, names_of
from rdma_transport.ps._sparse import Table


def check_names(tensors: object) -> None:
    if not isinstance(tensors, Mapping):
        raise TypeError(f"give a mapping of names to tensors, not a {type(tensors).__name__}")
    for name in tensors:
        if not isinstance(name, str):
            raise TypeError(f"a tensor's name must be text, not {name!r:.80}")


def describe(
    tensors: Mapping[str, Any], timeout: float, untrained: Collection[str] = ()
) -> tuple[Schema, dict[str, Array]]:
    """Also returns the values of those that are no tables."""
    check_names(tensors)
    if not tensors:
        raise rt.ConfigError("there are no parameters")
    arrays, tables = {}, {}
    for name, tensor in tensors.items():
        if not name.isprintable():
            raise rt.ConfigError(f"a parameter's name must be printable, and {name!r} is not")
        if isinstance(tensor, Table):
            tables[name] = [tensor.rows, tensor.dim, tensor.std, tensor.seed]
            continue
        arrays[name] = _tensors.as_array(name, tensor, timeout)
        if (dtype := arrays[name].dtype.name) not in (DTYPES if name in untrained else FLOATS):
            raise TypeError(f"{name!r} is {dtype}; a parameter is one of {', '.join(FLOATS)}")
    model = {name: [array.dtype.name, list(array.shape)] for name, array in arrays.items()}
    return Schema(model=model, tables=tables, keys=None), arrays


class Replica:
    """`params` are views of one buffer, or for tensors on a GPU, copies of those."""

    def __init__(
        self, schema: Schema, examples: Mapping[str, Any], servers: int, timeout: float = math.inf
    ) -> None:
        self.schema, self.names, self.timeout = schema, names_of(schema), timeout
        layout = Layout(schema["model"], servers)
        self.runs = [layout.runs_of(server) for server in range(servers)]
        self.masks = [self.names.mask(runs) for runs in self.runs]
        self._pieces = layout.in_turns()
        self.pieces_of = functools.lru_cache(64)(self._pieces_of)
        # Private pages, since a forked child would see rt.empty's change under it.
        spacious = np.empty(layout.size + aligned(1), np.uint8)
        self.memory = spacious[-spacious.ctypes.data % aligned(1) :][: layout.size]
        self._targets = [piece.within(self.memory, piece.offset) for piece in layout.pieces]
        self.arrays = {
            name: self.memory[layout.offsets[name] :][: size_of(entry)]
            .view(DTYPES[entry[0]])
            .reshape(entry[1])
            for name, entry in schema["model"].items()
        }
        self.checksums = Checksums(self.arrays)
        self.params: dict[str, Any] = {
            name: _tensors.as_torch(array) if _tensors.is_torch(examples[name]) else array
            for name, array in self.arrays.items()
        }
        self._on_gpu = {
            name: _tensors.empty_like(examples[name])
            for name in self.arrays
            if _tensors.is_on_gpu(examples[name])
        }
        self.params.update(self._on_gpu)
        self._addresses = {
            name: it.data_ptr()
            for name, it in self.params.items()
            if _tensors.is_torch(it) and name not in self._on_gpu
        }
        # Small gradients are packed here. A server on this host would keep rt.empty's mapped.
        self.packs = {
            piece.index: np.empty(piece.size // piece.dtype.itemsize, piece.dtype)
            for piece in layout.pieces
            if len(piece.runs) > 1
        }
        self._registration = rt.register(rt.Tree([self.memory, self.packs]))

    def _pieces_of(self, mask: int) -> list[Piece]:
        return [piece for piece in self._pieces if piece.mask & mask]

    def begin_receive(self, piece: Piece) -> Array:
        """Returns where the piece goes."""
        self.checksums.check(run.name for run in piece.runs)
        return self._targets[piece.index]

    def upload(self, mask: int) -> None:
        """Brings tensors that were received whole to their GPU."""
        for name, tensor in self._on_gpu.items():
            if self.names.bits[name] & mask:
                interop.copy_from_numpy(self.arrays[name], tensor, timeout=self.timeout)

    def update_moved(self, mask: int) -> None:
        """torch moves a tensor's memory to share it, as when it is put in a process's queue."""
        for name, address in self._addresses.items():
            if self.params[name].data_ptr() != address and self.names.bits[name] & mask:
                self.params[name].detach().copy_(_tensors.as_torch(self.arrays[name]))

    def take_rows(self, name: str, ids: Array, values: Array) -> None:
        rows = values.reshape(len(ids), *self.arrays[name].shape[1:])
        self.checksums.put_rows(name, ids, rows)
        if name in self._on_gpu:
            interop.copy_from_numpy(rows, rt.Rows(self._on_gpu[name], ids), timeout=self.timeout)
