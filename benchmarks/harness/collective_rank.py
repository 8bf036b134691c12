"""One rank of benchmarks/collectives.py. Our collectives and Open MPI's take turns in it."""

import contextlib
import json
import statistics
import sys
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
from mpi4py import MPI

import rdma_transport as rt
from rdma_transport import collectives

WORLD = MPI.COMM_WORLD
Call = Callable[[], object]


def calls_of(kind: str, size: int) -> tuple[Call, Call]:
    """Ours and theirs. `size` is the bytes of the larger tensor, or at least one float for each."""
    each = max(size // 4 // WORLD.size, 1)
    # Pages that were never written are all one page, which stays in the cache.
    x = np.full(size // 4, 0, np.float32)
    whole, other = np.full((2, WORLD.size, each), 0, np.float32)
    part = np.full(each, 0, np.float32)
    row, in_place = part[None], MPI.IN_PLACE
    return {
        "barrier": (lambda: collectives.barrier(), lambda: WORLD.Barrier()),
        "all_reduce": (lambda: collectives.all_reduce(x), lambda: WORLD.Allreduce(in_place, x)),
        "broadcast": (lambda: collectives.broadcast(x), lambda: WORLD.Bcast(x)),
        "all_gather": (
            lambda: collectives.all_gather(part, out=whole),
            lambda: WORLD.Allgather(part, whole),
        ),
        "reduce_scatter": (
            lambda: collectives.reduce_scatter(whole, out=row),
            lambda: WORLD.Reduce_scatter_block(whole, part),
        ),
        "all_to_all": (
            lambda: collectives.all_to_all(whole, out=other),
            lambda: WORLD.Alltoall(whole, other),
        ),
    }[kind]


@contextlib.contextmanager
def busy_thread() -> Iterator[None]:
    stopped: list[bool] = []

    def spin() -> None:
        while not stopped:
            pass

    thread = threading.Thread(target=spin)
    thread.start()
    try:
        yield
    finally:
        stopped.append(True)
        thread.join()


def time_of(call: Call, count: int) -> float:
    """For one call, at the slowest rank."""
    call()
    start = time.perf_counter()
    for _ in range(count):
        call()
    return float(WORLD.allreduce((time.perf_counter() - start) / count, MPI.MAX))


def take_turns(calls: tuple[Call, Call], repeats: int, seconds: float) -> list[list[float]]:
    counts = [
        max(int(seconds / statistics.median(time_of(call, 2) for _ in range(3))), 2)
        for call in calls
    ]
    turns = [[time_of(*it) for it in zip(calls, counts, strict=True)] for _ in range(repeats)]
    return [list(times) for times in zip(*turns, strict=True)]


def main(folder: Path) -> None:
    job = json.loads((folder / "job.json").read_text())
    rt.init()
    results = {}
    for row, (kind, size, busy) in job["rows"].items():
        with busy_thread() if busy else contextlib.nullcontext():
            results[row] = take_turns(calls_of(kind, size), job["repeats"], job["seconds"])
    if not WORLD.rank:
        (folder / "results.json").write_text(json.dumps(results))
    rt.shutdown()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
