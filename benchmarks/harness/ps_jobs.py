"""The jobs that benchmarks/ps.py measures. Each member is a process."""

import functools
import itertools
import math
import re
import threading
import time
import zlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

import rdma_transport as rt
from harness.group import context, run_group
from rdma_transport import ps
from rdma_transport.bench._contender import LOOPBACK
from rdma_transport.bench._errors import BenchError
from rdma_transport.bench._pair import free_ports
from rdma_transport.bench._resnet import resnet50_shapes
from rdma_transport.ps._layout import Array
from rdma_transport.ps._schema import Schema

# Steps before any is timed, in which pages are touched and windows grow.
_WARM_UP = 2


def vgg16_shapes() -> list[tuple[int, ...]]:
    widths = [3, 64, 64, 128, 128, 256, 256, 256, *[512] * 6]
    weights = [(wide, narrow, 3, 3) for narrow, wide in itertools.pairwise(widths)]
    weights += [(4096, 512 * 7 * 7), (4096, 4096), (1000, 4096)]
    return [shape for weight in weights for shape in (weight, weight[:1])]


MODELS = {"ResNet-50": resnet50_shapes, "VGG-16": vgg16_shapes}
OPTIMIZERS = {"SGD": lambda: ps.SGD(0.01, momentum=0.9), "Adam": ps.Adam}


@dataclass(frozen=True)
class Job:
    model: str
    optimizer: str
    link: str
    servers: int
    workers: int

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {f"tensor{index}": shape for index, shape in enumerate(MODELS[self.model]())}

    @property
    def size(self) -> int:
        return 4 * sum(map(math.prod, self.shapes.values()))

    @property
    def slots(self) -> int:
        return len(OPTIMIZERS[self.optimizer]().slots)

    def zeros(self) -> dict[str, Array]:
        """They are only read, so they take no memory."""
        return {name: np.zeros(shape, np.float32) for name, shape in self.shapes.items()}

    def gradients(self, rank: int) -> dict[str, Array]:
        values = np.random.default_rng(rank).random(100_003, np.float32) + 0.5
        return {name: np.resize(values, shape) for name, shape in self.shapes.items()}

    def endpoint(self, addresses: list[str], rank: int) -> rt.Endpoint:
        cluster = {"ps": addresses[: self.servers], "worker": addresses[self.servers :]}
        return rt.Endpoint(cluster, rank=rank, transport=self.link, stall_warning=120, timeout=240)


def _addresses(count: int) -> list[str]:
    return [f"{LOOPBACK}:{port}" for port in free_ports(count)]


def _status(file: str, field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s*(\d+) kB", Path(file).read_text())[0])


def _check_room(job: Job, copies: float) -> None:
    if copies * job.size > 0.8 * _status("/proc/meminfo", "MemAvailable"):
        raise BenchError(f"{job} needs {copies * job.size / 1e9:.1f} GB of free memory")


def _checksum(params: Mapping[str, Array]) -> int:
    return functools.reduce(lambda crc, it: zlib.crc32(it.data, crc), params.values(), 0)


# ---- Speed ----


def _serve_both(job: Job, addresses: list[str], rank: int) -> None:
    from harness import ps_grpc

    optimizer = OPTIMIZERS[job.optimizer]()
    model = {it: ["float32", list(shape)] for it, shape in job.shapes.items()}
    schema, address = Schema(model=model, tables={}, keys=None), addresses[-job.servers :][rank]
    rival = ps_grpc.Server(address, schema, rank, job.servers, job.workers, optimizer)
    serving = threading.Thread(target=rival.serve, daemon=True)
    serving.start()
    with job.endpoint(addresses[: -job.servers], rank) as endpoint:
        ps.Server(endpoint, optimizer).serve()
    serving.join()


def _race(job: Job, turns: int, steps: int, barrier: Any, addresses: list[str], rank: int) -> Any:
    if rank < job.servers:
        return _serve_both(job, addresses, rank)
    from harness import ps_grpc

    grads = job.gradients(rank)
    latest: dict[str, Mapping[str, Array]] = {}

    def seconds(name: str, step: Callable[[Any], Any], count: int) -> float:
        barrier.wait()
        started = time.perf_counter()
        for _ in range(count):
            latest[name] = step(grads)
        barrier.wait()
        return (time.perf_counter() - started) / count

    rival = ps_grpc.Worker(addresses[-job.servers :], rank - job.servers, grads)
    with job.endpoint(addresses[: -job.servers], rank) as endpoint, ps.Worker(endpoint) as worker:
        worker.init(job.zeros())
        contenders = {"ours": worker.step, "gRPC": rival.step}
        times = [
            {name: seconds(name, step, count) for name, step in contenders.items()}
            for count in [_WARM_UP, *[steps] * turns]
        ]
    rival.close()
    if (
        _checksum(latest["ours"]) != _checksum(latest["gRPC"])
        or not latest["ours"]["tensor0"].all()
    ):
        raise BenchError("the two servers did not arrive at the same weights")
    return times[1:]


def measure_speed(job: Job, turns: int, steps: int) -> list[dict[str, float]]:
    """Seconds for a step, in each turn. The same processes are ours and gRPC's by turns."""
    _check_room(job, 3 * job.workers + 3.5 + 2 * job.slots)
    size = job.servers + job.workers
    barrier = context.Barrier(job.workers)
    race = functools.partial(_race, job, turns, steps, barrier, _addresses(size + job.servers))
    return run_group(race, size)[job.servers]


# ---- Memory ----


def _weigh(job: Job, addresses: list[str], rank: int) -> int:
    Path("/proc/self/clear_refs").write_text("5")
    before = _status("/proc/self/status", "VmRSS")
    with job.endpoint(addresses, rank) as endpoint:
        if rank < job.servers:
            ps.Server(endpoint, OPTIMIZERS[job.optimizer]()).serve()
        else:
            with ps.Worker(endpoint) as worker:
                zeros = job.zeros()
                worker.init(zeros)
                for _ in range(3):
                    worker.step(zeros)
    return _status("/proc/self/status", "VmHWM") - before


def measure_memory(job: Job) -> int:
    """The most that any server's resident memory rose, its endpoint and links included."""
    _check_room(job, job.workers + 2.5 + job.slots)
    size = job.servers + job.workers
    return max(run_group(functools.partial(_weigh, job, _addresses(size)), size)[: job.servers])
