"""What the serving suite reads, whichever library reads it, and how a read is timed and checked."""

import functools
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from time import perf_counter
from typing import Any, Self

import numpy as np

from rdma_transport.bench import Array, BenchError, fill, find_damage, resnet50

WEIGHTS, NEW_WEIGHTS = "ResNet-50, published already", "ResNet-50, a new version"
PAGES, SENT_PAGES = "4,096 pages, by `fetch`", "4,096 pages, by `send` and `recv`"
MANY, NEW_MANY = "37,000 of 1 KiB, published already", "37,000 of 1 KiB, a new version"
SOURCE, READER = 0, 1

_PAGES, _PAGE_BYTES = 4096, 16 << 10
_FEWEST_READS = 3


@dataclass(frozen=True)
class Memory:
    """One end's ordinary arrays: a model's tensors, or a cache and the pages of it that move."""

    tensors: list[Array]
    pages: Array | None = None

    @classmethod
    def of(cls, row: str, rank: int) -> Self:
        if row in (PAGES, SENT_PAGES):
            cache = np.full((4 * _PAGES, _PAGE_BYTES), 0, np.uint8)
            memory = cls([cache], np.random.default_rng(rank).permutation(len(cache))[:_PAGES])
        else:
            shapes = [(256,)] * 37_000 if row in (MANY, NEW_MANY) else resnet50().shapes
            memory = cls([np.full(shape, 0, np.float32) for shape in shapes])
        if rank == SOURCE:
            fill(memory.pieces, 1)
        return memory

    @functools.cached_property
    def pieces(self) -> list[Array]:
        return self.tensors if self.pages is None else [self.tensors[0][it] for it in self.pages]


def state_dict(tensors: Sequence[Any]) -> dict[str, Any]:
    return {f"model.layers.{index}.weight": tensor for index, tensor in enumerate(tensors)}


def time_reads(read: Callable[[], object], out: Memory, seconds: float) -> float:
    """The median of the reads after the first, until they add up to `seconds`."""
    times: list[float] = []
    while len(times) <= _FEWEST_READS or sum(times[1:]) < seconds:
        for piece in out.pieces:
            piece.fill(0)
        started = perf_counter()
        read()
        times.append(perf_counter() - started)
        if damage := find_damage(out.pieces, 1):
            raise BenchError(f"the reader has wrong data from {damage} on")
    return statistics.median(times[1:])
