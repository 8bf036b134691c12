"""One server's parameters and optimizer state, and the arithmetic on them."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

import rdma_transport as rt
from rdma_transport.ps._layout import Array, Layout, Piece, Run, aligned
from rdma_transport.ps._optimizers import Optimizer

# A block of parameters, gradient and two slots together fits in a core's own cache.
_BLOCK = 128 << 10
# How much more than one copy of the share goes on backups. See `Share`.
_BACKUP_BUDGET = 0.5


class _Block(NamedTuple):
    name: str
    within_piece: slice
    param: Array
    state: dict[str, Array]
    backups: list[tuple[Array, Array]]


class Portion:
    """A piece as its server holds it. It has either backups or `deferred`."""

    def __init__(self, piece: Piece, params: Array) -> None:
        self.piece = piece
        self.params = params
        self.blocks: list[_Block] = []
        self.deferred: Array | None = None


def working_dtype(dtype: np.dtype[np.generic]) -> np.dtype[np.generic]:
    """16 bits are too few for a sum of gradients, or for Adam's squares."""
    return dtype if dtype.itemsize >= 4 else np.dtype(np.float32)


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
    """

    def __init__(self, layout: Layout, server: int, optimizer: Optimizer) -> None:
        self._optimizer = optimizer
        pieces = [piece for piece in layout.pieces if piece.server == server]
        self.runs: dict[str, Run] = {}
        for run in (run for piece in pieces for run in piece.runs):
            self.runs[run.name] = self.runs.get(run.name, run)._replace(stop=run.stop)

        # Starting on a boundary keeps every tensor aligned as in the model's flat buffer.
        base = pieces[0].offset // aligned(1) * aligned(1) if pieces else 0
        memory = rt.empty(pieces[-1].offset + pieces[-1].size - base if pieces else 0, np.uint8)
        self.portions = [Portion(it, it.within(memory, it.offset - base)) for it in pieces]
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
            }
            for slot in optimizer.slots
        }
        for portion in self.portions:
            portion.blocks = list(self._blocks_of(portion.piece))
        self._divide_spare_memory()

    def _blocks_of(self, piece: Piece) -> Iterator[_Block]:
        length, position = _BLOCK // working_dtype(piece.dtype).itemsize, 0
        for name, start, stop in piece.runs:
            first = self.runs[name].start
            for begin in range(start, stop, length):
                count = min(length, stop - begin)
                held = slice(begin - first, begin - first + count)
                state = {slot: arrays[name][held] for slot, arrays in self.state.items()}
                yield _Block(
                    name, slice(position, position + count), self.params[name][held], state, []
                )
                position += count

    def _divide_spare_memory(self) -> None:
        budget = _BACKUP_BUDGET * sum(portion.piece.size for portion in self.portions)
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

    def update(self, portion: Portion, gradient: Array, step: int) -> None:
        narrow = working_dtype(gradient.dtype) != gradient.dtype
        for name, within_piece, param, state, backups in portion.blocks:
            for live, backup in backups:
                backup[...] = live
            if narrow:
                wide = param.astype(np.float32)
                grad = gradient[within_piece].astype(np.float32)
                self._optimizer.update(name, step, wide, grad, state)
                param[...] = wide
            else:
                self._optimizer.update(name, step, param, gradient[within_piece], state)

    def undo(self, portion: Portion) -> None:
        for block in portion.blocks:
            for live, backup in block.backups:
                live[...] = backup
