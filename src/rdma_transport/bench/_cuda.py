"""`--device cuda`: tensors on a GPU, beside what its copies and each link can do at best."""

import dataclasses
import functools
import math
from typing import Any, Self

import numpy as np

import rdma_transport as rt
from rdma_transport import _core
from rdma_transport._cluster import topology
from rdma_transport._mirror import Mirror
from rdma_transport._settings import read_settings
from rdma_transport.bench import _links, _workloads
from rdma_transport.bench._contender import Array, Loop, Place
from rdma_transport.bench._errors import BenchError
from rdma_transport.bench._job import Job
from rdma_transport.bench._options import Options
from rdma_transport.bench._ours import LINKS, Ours
from rdma_transport.bench._pair import run_pair
from rdma_transport.bench._report import Report
from rdma_transport.bench._resnet import Shape
from rdma_transport.bench._sizes import KIB, MIB, format_size

_SIZES = (4 * KIB, MIB, 256 * MIB)
_WINDOW = 4
_TARGET = 0.8
_WAYS_AROUND = {"shm": "ipc", "verbs": "gpudirect"}


class OnGpu(Ours):
    """Each array has a twin on the GPU, which is filled and read back outside the timing."""

    def __init__(self, endpoint: rt.Endpoint, path: str) -> None:
        super().__init__(endpoint)
        self._path = path
        self._ordinal = topology.survey(read_settings({}))["ordinal"]
        self._twins: dict[int, Any] = {}

    @classmethod
    def join(cls, link: str, path: str, place: Place) -> Self:
        settings: dict[str, Any] = {"cuda_ipc": path == "ipc", "gpudirect": path == "gpudirect"}
        cluster = {"rank": place.addresses}
        return cls(rt.Endpoint(cluster, rank=place.rank, transport=link, **settings), path)

    def allocate(self, shape: Shape, dtype: str) -> Array:
        array = super().allocate(shape, dtype)
        self._twins[id(array)] = _core.GpuBytes(self._ordinal, array.nbytes)
        return array

    def _wrap(self, make: Any, outgoing: list[Array], incoming: list[Array]) -> Loop:
        twins, self._twins = self._twins, {}
        loop: Loop = make(
            *([twins.get(id(it), it) for it in side] for side in (outgoing, incoming))
        )
        if not twins:
            return loop
        registration = rt.register({str(name): twin for name, twin in twins.items()})
        meet = super().ping_pong(np.zeros(1), np.zeros(1))

        def run(count: int, registration: object = registration) -> list[float]:
            for array in outgoing:
                if id(array) in twins:
                    Mirror(twins[id(array)], True, self.endpoint.timeout).write(array)
            meet(1)
            stamps = loop(count)
            for array in incoming:
                if id(array) in twins:
                    Mirror(twins[id(array)], False, self.endpoint.timeout).read(array)
            return stamps

        return run

    def ping_pong(self, outgoing: Array, incoming: Array) -> Loop:
        plain = super().ping_pong
        return self._wrap(lambda sent, got: plain(*sent, *got), [outgoing], [incoming])

    def exchange(self, outgoing: list[Array], incoming: list[Array]) -> Loop:
        return self._wrap(super().exchange, outgoing, incoming)

    def close(self) -> None:
        """Figures under the wrong path's name would mislead."""
        gpu = self.endpoint.stats()["peers"][self.endpoint.members[self.peer]]["gpu"]
        if gpu["path"] != self._path and gpu["why"] != "it is small":
            raise BenchError(f"the path taken was {gpu['path']}: {gpu['why']}")
        super().close()


def _measure(name: str, job: Job, report: Report) -> float:
    """The bytes per second of the last workload."""
    with report.section(name, job.workloads) as add:
        run_pair(job, add)
    return report.results[name][-1].bytes_per_second


def _copy_limits(ordinal: int, size: int, report: Report) -> dict[str, float]:
    names = {"to host": "pinned copy to", "from host": "pinned copy from"}
    limits = {}
    report.say(f"\nLimits at {format_size(size)}")
    for way in ("to host", "from host", "within"):
        limits[way] = _WINDOW * size / _core.time_gpu_copies(ordinal, way, size, _WINDOW)
        name = f"{names[way]} the host" if way in names else "device-to-device copy"
        report.say(f"  {name:<26} {limits[way] / 1e9:9.2f} GB/s")
    return limits


def run(options: Options, report: Report) -> None:
    gpu = topology.survey(read_settings({}))
    sizes = options.sizes or _SIZES
    workloads = [
        workload
        for size in sizes
        for workload in (_workloads.latency(size), _workloads.stream(size, _WINDOW))
    ]
    report.begin(f"two processes on GPU {gpu['ordinal']} ({gpu['name']})", False)
    limits = _copy_limits(gpu["ordinal"], sizes[-1], report)
    pinned = min(limits["to host"], limits["from host"])
    shares: dict[str, float] = {}
    for link in [options.transport] if options.transport else LINKS:
        if reason := _links.why_not(link):
            report.leave_out(link, reason)
            continue
        job = Job(functools.partial(Ours.connect, link), workloads[-1:], fit=False)
        host = _measure(f"{link}, host memory", job, report)
        best = {"staged": min(pinned, host), "ipc": limits["within"], "gpudirect": host}
        for path in filter(None, ("staged", _WAYS_AROUND.get(link))):
            name, connect = f"{link}, {path}", functools.partial(OnGpu.join, link, path)
            job = dataclasses.replace(job, connect=connect, workloads=workloads)
            try:
                shares[name] = _measure(name, job, report) / best[path]
            except BenchError as error:
                if "the path taken" not in str(error):
                    raise
                report.leave_out(name, str(error))
                shares |= {name: math.nan} if path == "ipc" else {}
    if not shares:
        raise BenchError("no link can be used")

    report.say(f"\nShare of its limit at {format_size(sizes[-1])}")
    for name, share in shares.items():
        report.say(f"  {name:<26} {share:9.2f}")
    measured = {name: share for name, share in shares.items() if share > 0}
    report.extra["gpu"] = {**gpu, "copy_bytes_per_second": limits, "share_of_limit": measured}
    missed = [it for it in shares if "gpudirect" not in it and not shares[it] >= _TARGET]
    if options.check and missed:
        report.finish()
        raise BenchError(f"under {_TARGET} of the limit: {'; '.join(missed)}")
