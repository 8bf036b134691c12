"""One server's parameters and optimizer state, and the arithmetic on them."""

import functools
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

import rdma_transport as rt
from rdma_transport.ps._layout import (
    FLOATS,
    Array,
    Layout,
    Piece,
    aligned,
    row_length,
    working_dtype,
)
from rdma_transport.ps._optimizers import Optimizer, State
from rdma_transport.ps._schema import Schema, names_of
from rdma_transport.ps._sparse import Rows
from rdma_transport.ps._tables import TableShare

# A block of parameters, gradient and two slots together fits in a core's own cache.
_BLOCK = 128 << 10
# How much more than one copy of the share goes on backups. See `Share`.
_BACKUP_BUDGET = 0.5


class Step(NamedTuple):
    """What a step does beside its gradients."""

    number: int
    # The mask of the tensors that have a dense gradient.
    dense: int
    # Values that first replace this server's runs of some tensors.
    assigned: Mapping[str, Array]
    # By which clipping multiplies the gradients.
    scale: float = 1.0


class _Block(NamedTuple):
    name: str
    within_piece: slice
    within_run: slice
    param: Array
    state: State
    backups: list[tuple[Array, Array]]


class Portion:
    """A piece as its server holds it. It has either backups or `deferred`."""

    def __init__(self, piece: Piece, params: Array) -> None:
        self.piece = piece
        self.params = params
        self.blocks: list[_Block] = []
        self.deferred: Array | None = None


def _carve(sizes: list[int]) -> Iterator[Array]:
    memory = rt.empty(sum(map(aligned, sizes)), np.uint8)
    offset = 0
    for size in sizes:
        yield memory[offset : offset + size]
        offset += aligned(size)


class Share:
    """Nothing may change for good until every server has every gradient of the step.

    Keeping the mean gradient until then costs one copy, but then no pull could start before the
    last push has ended. Updating at once needs a backup of parameters and state, which for Adam is
    three copies. So the first pieces are backed up, as far as the budget goes, and the rest wait.
    With `clips`, all must wait for the norm.
    """

    def __init__(
        self, schema: Schema, server: int, servers: int, optimizer: Optimizer, clips: bool = False
    ) -> None:
        self.schema, self.names, self._optimizer = schema, names_of(schema), optimizer
        layout = Layout(schema["model"], servers)
        pieces = [piece for piece in layout.pieces if piece.server == server]
        self.runs = layout.runs_of(server)
        # How many steps have had a gradient for each tensor.
        self.updates = dict.fromkeys(self.names.bits, 0)
        self.tables = {
            name: TableShare(name, entry, server, servers, optimizer.slots)
            for name, entry in sorted(schema["tables"].items())
        }

        # Starting on a boundary keeps every tensor aligned as in the model's flat buffer.
        base = pieces[0].offset // aligned(1) * aligned(1) if pieces else 0
        memory = rt.empty(pieces[-1].offset + pieces[-1].size - base if pieces else 0, np.uint8)
        self.portions = [Portion(it, it.within(memory, it.offset - base)) for it in pieces]
        self.portions_of = functools.lru_cache(64)(self._portions_of)
        self.params: dict[str, Array] = {}
        for name, dtype in {run.name: it.dtype for it in pieces for run in it.runs}.items():
            start = layout.offsets[name] + self.runs[name].start * dtype.itemsize - base
            self.params[name] = memory[start:][: self.runs[name].length * dtype.itemsize].view(
                dtype
            )
        self.state = {
            slot: {
                name: np.zeros(len(params), working_dtype(params.dtype))
                for name, params in self.params.items()
                if params.dtype.name in FLOATS
            }
            for slot in optimizer.slots
        }
        for portion in self.portions:
            portion.blocks = list(self._blocks_of(portion.piece))
        self._divide_spare_memory(-1 if clips else _BACKUP_BUDGET)

    def _portions_of(self, mask: int) -> list[Portion]:
        return [portion for portion in self.portions if portion.piece.mask & mask]

    def _blocks_of(self, piece: Piece) -> Iterator[_Block]:
        length, position = _BLOCK // working_dtype(piece.dtype).itemsize, 0
        for name, start, stop in piece.runs:
            first = self.runs[name].start
            for begin in range(start, stop, length):
                count = min(length, stop - begin)
                held = slice(begin - first, begin - first + count)
                state = State({it: by[name][held] for it, by in self.state.items() if name in by})
                within_piece = slice(position, position + count)
                yield _Block(name, within_piece, held, self.params[name][held], state, [])
                position += count

    def _divide_spare_memory(self, copies: float) -> None:
        budget = copies * sum(portion.piece.size for portion in self.portions)
        backed_up, deferred = [], []
        for portion in self.portions:
            budget -= sum(it.nbytes for block in portion.blocks for it in block.state.values())
            if budget >= 0:
                backed_up += portion.blocks
            else:
                deferred.append(portion)
        live = [(block, it) for block in backed_up for it in (block.param, *block.state.values())]
        spare = _carve([it.nbytes for _, it in live] + [it.piece.size for it in deferred])
        for block, array in live:
            block.backups.append((array, next(spare).view(array.dtype)))
        for portion in deferred:
            portion.deferred = next(spare).view(portion.piece.dtype)

    # ---- Dense ----

    def update(self, portion: Portion, gradient: Array | None, step: Step) -> None:
        for name, within_piece, within_run, param, state, backups in portion.blocks:
            for live, backup in backups:
                backup[...] = live
            if name in step.assigned:
                param[...] = step.assigned[name][within_run]
            if gradient is not None and self.names.bits[name] & step.dense:
                self._optimize(name, step, param, gradient[within_piece], state)

    def undo(self, portion: Portion) -> None:
        for block in portion.blocks:
            for live, backup in block.backups:
                live[...] = backup

    def _optimize(self, name: str, step: Step, param: Array, grad: Array, state: State) -> None:
        dtype = working_dtype(param.dtype)
        wide, grad = param.astype(dtype, copy=False), grad.astype(dtype, copy=False)
        if step.scale != 1:
            grad *= step.scale
        state.updates = self.updates[name]
        self._optimizer.update(name, step.number, wide, grad, state)
        if wide is not param:
            param[...] = wide

    # ---- Sparse ----

    def _as_rows(self, name: str, array: Array) -> Array:
        return array.reshape(-1, row_length(self.schema["model"][name]))

    def _places(self, name: str, ids: Array) -> Array:
        return ids - self.runs[name].start // row_length(self.schema["model"][name])

    def read_rows(self, name: str, ids: Array) -> Array:
        """Of a tensor that is no table."""
        return self._as_rows(name, self.params[name]).take(self._places(name, ids), 0)

    def update_rows(self, name: str, gradient: Rows, step: Step) -> None:
        """It cannot be undone."""
        if table := self.tables.get(name):
            places = table.rows.place(gradient.ids)
            params, slots = table.rows.values, table.state
        else:
            places = self._places(name, gradient.ids)
            params = self._as_rows(name, self.params[name])
            slots = {it: self._as_rows(name, arrays[name]) for it, arrays in self.state.items()}
        rows, state = (
            params.take(places, 0),
            State({it: by.take(places, 0) for it, by in slots.items()}),
        )
        state.is_sparse = True
        self._optimize(name, step, rows, gradient.values, state)
        for slot, array in slots.items():
            array[places] = state[slot]
        if table:
            table.rows.write(gradient.ids, rows)
        else:
            params[places] = rows

    def add_rows(self, portion: Portion, gradient: Array, rows: Mapping[str, Rows]) -> None:
        """Adds sparse gradients to a portion's dense one."""
        position = 0
        for name, start, stop in portion.piece.runs:
            if name in rows:
                dense = self._as_rows(name, gradient[position : position + stop - start])
                places = rows[name].ids - start // dense.shape[1]
                inside = (places >= 0) & (places < len(dense))
                dense[places[inside]] += rows[name].values[inside].astype(dense.dtype)
            position += stop - start
