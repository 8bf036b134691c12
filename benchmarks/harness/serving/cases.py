"""What is read, whichever library reads it, and how a read is timed and checked."""

import functools
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from multiprocessing.connection import Connection
from time import perf_counter
from typing import Self

import numpy as np

from harness.group import context, run_group
from rdma_transport.bench import _payloads
from rdma_transport.bench._contender import Array
from rdma_transport.bench._errors import BenchError
from rdma_transport.bench._resnet import resnet50_shapes

PAGES, PAGE_BYTES = 4096, 16 << 10
SOURCE, READER = 0, 1
_FEWEST_PASSES = 5

# Seconds for one read, by case.
Times = dict[str, float]


@dataclass(frozen=True)
class Memory:
    """One end's ordinary arrays: a model's tensors, or a cache and the pages of it that move."""

    tensors: list[Array]
    pages: Array | None = None

    @classmethod
    def of(cls, case: str, rank: int) -> Self:
        if case.startswith("pages"):
            cache = np.full((4 * PAGES, PAGE_BYTES), 0, np.uint8)
            memory = cls([cache], np.random.default_rng(rank).permutation(len(cache))[:PAGES])
        else:
            memory = cls([np.full(shape, 0, np.float32) for shape in resnet50_shapes()])
        if rank == SOURCE:
            _payloads.fill(memory.pieces, 1)
        return memory

    @functools.cached_property
    def pieces(self) -> list[Array]:
        return self.tensors if self.pages is None else [self.tensors[0][it] for it in self.pages]

    def clear(self) -> None:
        for piece in self.pieces:
            piece.fill(0)

    def check(self) -> None:
        if damage := _payloads.find_damage(self.pieces, 1):
            raise BenchError(f"the reader has wrong data from {damage} on")


def time_of(call: Callable[[], object]) -> float:
    start = perf_counter()
    call()
    return perf_counter() - start


def time_reads(read: Callable[[], object], out: Memory, seconds: float) -> float:
    """The median of the reads after the first, until they add up to `seconds`."""
    times: list[float] = []
    while len(times) <= _FEWEST_PASSES or sum(times[1:]) < seconds:
        out.clear()
        times.append(time_of(read))
        out.check()
    return statistics.median(times[1:])


def _end(
    ends: Sequence[Callable[[Connection], Times]], pipes: Sequence[Connection], rank: int
) -> Times:
    return ends[rank](pipes[rank])


def run_ends(source: Callable[[Connection], Times], reader: Callable[[Connection], Times]) -> Times:
    """Runs each in a fresh process, with a pipe between them, and merges what they return."""
    first, second = context.Pipe()
    with first, second:
        at_source, at_reader = run_group(
            functools.partial(_end, (source, reader), (first, second)), 2
        )
    return {**at_source, **at_reader}
