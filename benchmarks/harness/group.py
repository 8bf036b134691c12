"""Runs a function in any number of fresh processes."""

import multiprocessing
import multiprocessing.connection
from collections.abc import Callable
from typing import Any

from rdma_transport.bench._errors import BenchError

_PATIENCE = 300

context = multiprocessing.get_context("forkserver")


def _serve(work: Callable[[int], object], rank: int, pipe: Any) -> None:
    pipe.send(work(rank))


def run_group(work: Callable[[int], Any], size: int) -> list[Any]:
    """Returns what `work(rank)` did, by rank, and leaves no process behind."""
    processes, pipes, results = [], {}, {}
    try:
        for rank in range(size):
            reader, writer = context.Pipe(duplex=False)
            process = context.Process(target=_serve, args=(work, rank, writer), daemon=True)
            process.start()
            writer.close()
            processes.append(process)
            pipes[reader] = rank
        while pipes:
            ready = multiprocessing.connection.wait(list(pipes), _PATIENCE)
            if not ready:
                raise BenchError(f"no process has finished in {_PATIENCE} s")
            for pipe in ready:
                rank = pipes.pop(pipe)
                try:
                    results[rank] = pipe.recv()
                except EOFError:
                    raise BenchError(f"rank {rank} failed") from None
    finally:
        for process in processes:
            process.kill()
            process.join()
    return [results[rank] for rank in range(size)]
