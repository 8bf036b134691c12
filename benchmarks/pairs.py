"""Jobs of two processes that run the checked workloads of rdma_transport.bench."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

from benchmarks.launch import Job
from benchmarks.member import Member
from benchmarks.peers import mpi
from rdma_transport import bench

LATENCY, STREAM = "Latency, 8 B", "Streaming, 16 MiB"
RESNET, SMALL = "ResNet-50 round trip", "1,000 tensors of 4 KiB"
WORKLOADS = {
    LATENCY: bench.latency(8),
    "Latency, 4 KiB": bench.latency(4 << 10),
    "Latency, 64 KiB": bench.latency(64 << 10),
    "Streaming, 1 MiB": bench.stream(1 << 20),
    STREAM: bench.stream(16 << 20),
    "Streaming, 256 MiB": bench.stream(256 << 20),
    RESNET: bench.resnet50(),
    SMALL: bench.many(1000, 4 << 10),
}
# The table that several suites add rows to.
OTHER_CASES = "Case"

Connect = Callable[[bench.Place], bench.Contender]


def serve(contender: bench.Contender, member: Member) -> None:
    def turn(row: str) -> float | None:
        [result] = bench.measure(contender, [WORKLOADS[row]], member.seconds, fit=False)
        return result and result.cost

    member.serve(turn)
    contender.close()


def _work(connect: Connect, where: Mapping[str, Any], member: Member) -> None:
    serve(connect(bench.Place(member.rank, member.ports, member.folder, **where)), member)


def job(connect: Connect, where: Mapping[str, Any] | None = None, **options: Any) -> Job:
    """`where` has the fields of `Place` for a network other than loopback."""
    return Job(functools.partial(_work, connect, where or {}), **options)


def ours(link: str, idiom: type[bench.Ours] = bench.Ours, **options: Any) -> Job:
    return job(functools.partial(idiom.connect, link), **options)


def open_mpi(settings: Mapping[str, str]) -> Job:
    return job(mpi.OpenMPI, launcher=mpi.mpirun(settings))
