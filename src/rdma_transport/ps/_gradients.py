"""Checks a worker's gradients, and cuts them into what goes to each server."""

import itertools
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

import rdma_transport as rt
from rdma_transport.ps import _native, _tensors
from rdma_transport.ps._layout import (
    LONGEST_ROW,
    Array,
    Piece,
    Run,
    differences,
    row_length,
    working_dtype,
)
from rdma_transport.ps._replica import Replica, check_names
from rdma_transport.ps._sparse import Rows, Sparse, check_ids


class Gradients:
    """One push. Large dense tensors are borrowed, not copied. It can be sent again.

    `assigned` are new values for some of the tensors, which count before the gradients.
    `no_sparse` says why the optimizer takes no sparse gradient for a mask of tensors.
    """

    def __init__(
        self,
        replica: Replica,
        grads: Mapping[str, Any],
        assigned: Mapping[str, Any] | None = None,
        no_sparse: Mapping[str, int] | None = None,
    ) -> None:
        check_names(grads)
        self._replica, self._no_sparse = replica, no_sparse or {}
        given = {name: it for name, it in grads.items() if it is not None}
        sparse = {name: it for name, it in given.items() if isinstance(it, Sparse)}
        dense = self._as_arrays({name: it for name, it in given.items() if name not in sparse})
        values = self._as_arrays(assigned or {})
        if grads.keys() != replica.names.bits.keys() or not all(map(self._fits, dense.items())):
            self._explain(grads, dense, "the gradients")
        if not all(map(self._fits, values.items())):
            self._explain(grads, values, "the module now")
        self._flat = {name: self._flatten(name, array) for name, array in dense.items()}
        self._values = {name: self._flatten(name, array) for name, array in values.items()}
        self._rows = {name: self._sum_rows(name, it) for name, it in sparse.items()}
        mask = replica.names.mask
        self.dense, self.sparse, self.assigned = mask(dense), mask(sparse), mask(values)

    def pieces(self) -> Iterator[tuple[Piece, Array]]:
        for piece in self._replica.pieces_of(self.dense):
            runs = [
                self._flat[name][start:stop]
                if name in self._flat
                else np.zeros(stop - start, piece.dtype)
                for name, start, stop in piece.runs
            ]
            pack = self._replica.packs.get(piece.index)
            yield piece, runs[0] if pack is None else np.concatenate(runs, out=pack)

    def extras(self) -> list[rt.Tree]:
        """Each server's part of the assigned values and of the rows. Empty if there are none."""
        if not (self._values or self._rows):
            return []
        servers = self._replica.runs
        rows = [
            {name: it[server] for name, it in self._rows.items() if len(it[server].ids)}
            for server in range(len(servers))
        ]
        values = [
            {
                name: it[runs[name].start : runs[name].stop]
                for name, it in self._values.items()
                if name in runs
            }
            for runs in servers
        ]
        return [rt.Tree(pair) for pair in zip(values, rows, strict=True)]

    def restore(self, mask: int) -> None:
        """Puts assigned values back into the replica, after a pull has overwritten them."""
        for name in self._replica.names.of(mask):
            self._replica.arrays[name].reshape(-1)[:] = self._values[name]

    # ---- Checks ----

    def _as_arrays(self, tensors: Mapping[str, Any]) -> dict[str, Array]:
        timeout = self._replica.timeout
        return {name: _tensors.as_array(name, it, timeout) for name, it in tensors.items()}

    def _fits(self, item: tuple[str, Array]) -> bool:
        """A short cut: a dtype's name is slow to get."""
        ours = self._replica.arrays.get(item[0])
        return ours is not None and (ours.dtype, ours.shape) == (item[1].dtype, item[1].shape)

    def _explain(self, names: Mapping[str, Any], arrays: Mapping[str, Array], what: str) -> None:
        """Another byte order is no fault, and raises nothing."""
        schema = self._replica.schema
        for name in arrays.keys() & schema["tables"].keys():
            raise TypeError(f"{name!r} is a table, so its gradient must be a ps.Sparse or None")
        expected = {**schema["model"], **schema["tables"]}
        found = {name: expected.get(name, []) for name in names}
        found |= {name: [it.dtype.name, list(it.shape)] for name, it in arrays.items()}
        if faults := differences(found, expected, what, "the parameters"):
            raise rt.TensorMismatchError(f"nothing was pushed: {faults}")

    def _flatten(self, name: str, array: Array) -> Array:
        # Parameters arrive while gradients leave, and the gradients may have to be sent again.
        copy = np.may_share_memory(array, self._replica.memory) or None
        return np.array(array, self._replica.arrays[name].dtype, copy=copy, order="C").reshape(-1)

    def _sum_rows(self, name: str, gradient: Sparse) -> list[Rows]:
        """For each server."""
        replica = self._replica
        table = replica.schema["tables"].get(name)
        dtype, shape = ("float32", table[:2]) if table else replica.schema["model"][name]
        width = table[1] if table else row_length([dtype, shape])
        reasons = [why for why, mask in self._no_sparse.items() if mask & replica.names.bits[name]]
        if reasons or not width:
            why = reasons[0] if reasons else f"it needs rows of 1 to {LONGEST_ROW} bytes"
            raise rt.ConfigError(f"{name!r} cannot have a sparse gradient: {why}")
        ids = check_ids(name, gradient.ids, shape[0], replica.timeout)
        rows = _tensors.as_array(name, gradient.rows, replica.timeout)
        if (rows.dtype.name, rows.shape) != (dtype, (*ids.shape, *shape[1:])):
            raise rt.TensorMismatchError(
                f"nothing was pushed: for ids of shape {ids.shape}, the rows of {name!r} must be "
                f"{dtype} {(*ids.shape, *shape[1:])}, not {rows.dtype.name} {rows.shape}"
            )
        rows = np.ascontiguousarray(rows, working_dtype(np.dtype(dtype)))
        ids, rows = ids.reshape(-1), rows.reshape(ids.size, width)
        if table:
            ids, rows, bounds = _native.sum_rows(ids, rows, len(replica.runs))
            return [Rows(ids[slice(*it)], rows[slice(*it)]) for it in itertools.pairwise(bounds)]
        ids, rows, _ = _native.sum_rows(ids, rows)
        runs = (it.get(name, Run(name, 0, 0)) for it in replica.runs)
        held = ((ids >= run.start // width) & (ids < run.stop // width) for run in runs)
        return [Rows(ids[it], rows[it]) for it in held]
