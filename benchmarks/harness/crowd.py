"""Eight processes on two cores pass tensors round a ring, as in an all-reduce."""

import contextlib
import functools
import importlib
import os
import tempfile
from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta
from time import perf_counter
from typing import Any

import numpy as np

import rdma_transport as rt
from harness import group
from rdma_transport.bench import _payloads
from rdma_transport.bench._contender import LOOPBACK, Array
from rdma_transport.bench._errors import BenchError
from rdma_transport.bench._ours import open_endpoint
from rdma_transport.bench._pair import free_ports
from rdma_transport.bench._results import Result
from rdma_transport.bench._sizes import KIB, MIB, format_size
from rdma_transport.bench._workloads import Workload

PROCESSES = 8
CORES = 2
WORKLOADS = [
    Workload("round_trip", f"{format_size(size)} ring", ((size,),)) for size in (8, 64 * KIB, MIB)
]

# Given two arrays, it makes a step: send one to the right, and fill the other from the left.
Ring = Callable[[Array, Array], Callable[[], object]]


def _neighbours(rank: int) -> tuple[int, int]:
    return (rank - 1) % PROCESSES, (rank + 1) % PROCESSES


@contextlib.contextmanager
def _our_ring(link: str, addresses: list[str], rank: int) -> Iterator[Ring]:
    left, right = _neighbours(rank)
    with open_endpoint(addresses, rank, link) as endpoint:
        isend, irecv = endpoint.isend, endpoint.irecv

        def step(outgoing: Array, incoming: Array) -> None:
            rt.wait_all([irecv("x", left, out=incoming), isend("x", outgoing, right)])

        yield lambda outgoing, incoming: functools.partial(step, outgoing, incoming)


@contextlib.contextmanager
def _gloo_ring(store_file: str, rank: int) -> Iterator[Ring]:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch = importlib.import_module("torch")
    store = torch.distributed.FileStore(store_file, PROCESSES)
    gloo = torch.distributed.ProcessGroupGloo(store, rank, PROCESSES, timedelta(seconds=120))
    left, right = _neighbours(rank)

    def prepare(outgoing: Array, incoming: Array) -> Callable[[], None]:
        source, target = [torch.from_numpy(outgoing)], [torch.from_numpy(incoming)]

        def step() -> None:
            for work in gloo.recv(target, left, 0), gloo.send(source, right, 0):
                work.wait()

        return step

    yield prepare
    gloo.barrier().wait()


def _time_laps(step: Callable[[], object], laps: int, barrier: Any) -> float:
    """A lap has as many steps as take a tensor all the way round."""
    barrier.wait()
    started = perf_counter()
    for _ in range(laps * PROCESSES):
        step()
    taken = perf_counter() - started
    barrier.wait()
    return taken / laps


def _member(
    join: Any, workloads: Sequence[Workload], seconds: float, barrier: Any, laps: Any, rank: int
) -> list[float]:
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:CORES])
    times = []
    with join(rank) as ring:
        for workload in workloads:
            outgoing, incoming = np.zeros((2, workload.size), np.uint8)
            step = ring(outgoing, incoming)
            _time_laps(step, 1, barrier)
            estimate = _time_laps(step, 2, barrier)
            if rank == 0:
                laps.value = max(1, round(seconds / estimate))
            _payloads.fill([outgoing], 1 + rank)
            barrier.wait()
            times.append(_time_laps(step, laps.value, barrier))
            if damage := _payloads.find_damage([incoming], 1 + _neighbours(rank)[0]):
                raise BenchError(f"rank {rank} received wrong data from {damage} on")
    return times


def measure(link: str | None, workloads: Sequence[Workload], seconds: float) -> list[Result]:
    """Ours over that link, or with none, Gloo. The time of a lap is the slowest member's."""
    with tempfile.TemporaryDirectory() as folder:
        if link:
            addresses = [f"{LOOPBACK}:{port}" for port in free_ports(PROCESSES)]
            join = functools.partial(_our_ring, link, addresses)
        else:
            join = functools.partial(_gloo_ring, f"{folder}/store")
        shared = group.context.Barrier(PROCESSES), group.context.RawValue("q")
        work = functools.partial(_member, join, workloads, seconds, *shared)
        slowest = np.max(group.run_group(work, PROCESSES), axis=0)
    return [Result.of(it, [time], {}) for it, time in zip(workloads, slowest, strict=True)]
