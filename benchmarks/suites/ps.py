"""A dense step of ResNet-50 in sync mode, with no computing between steps, against gRPC."""

import functools
import math
import zlib
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from time import perf_counter

import numpy as np

import rdma_transport as rt
from benchmarks import machine
from benchmarks.launch import Job
from benchmarks.member import Member
from benchmarks.tables import Row, Table, size, turns_of, versus
from benchmarks.turns import LINKS, OURS, Contest, Runs
from rdma_transport import ps
from rdma_transport.bench import Array, BenchError, resnet50

REPEATS, SECONDS = 7, 0.3

SERVERS, WORKERS = 2, 2
STEPS, MEMORY = "Step", "Memory"

_SHAPES = {f"tensor{index}": shape for index, shape in enumerate(resnet50().shapes)}
_STEP, _CHECKSUM, _PEAK = "Dense ResNet-50", "Checksum of the weights", "A server's peak"
_STEPS_A_SECOND = 10


def endpoint(link: str, member: Member) -> rt.Endpoint:
    cluster = {"ps": member.addresses[:SERVERS], "worker": member.addresses[SERVERS:]}
    return rt.Endpoint(cluster, rank=member.rank, transport=link)


def run_server(serve: Callable[[], object], member: Member, peak: Callable[[], int] | None) -> None:
    """The server has a thread, since this one must answer the command."""
    serving = ThreadPoolExecutor(1).submit(serve)
    member.serve(lambda row: peak() if peak and row == _PEAK else None)
    serving.result()


def time_steps(step: Callable[[], object], count: int) -> float:
    """Every contender makes the same steps. The first lines the workers up, and is not timed."""
    step()
    started = perf_counter()
    for _ in range(count):
        step()
    return (perf_counter() - started) / count


def _gradients(rank: int) -> dict[str, Array]:
    values = np.random.default_rng(rank).random(100_003, np.float32) + 0.5
    return {name: np.resize(values, shape) for name, shape in _SHAPES.items()}


def _run_worker(step: Callable[[], Mapping[str, Array]], member: Member) -> None:
    def turn(row: str) -> float | None:
        if row == _STEP:
            return time_steps(step, max(1, round(_STEPS_A_SECOND * member.seconds)))
        return checksum if row == _CHECKSUM else None

    # In these steps, pages are touched and windows grow.
    step()
    params = step()
    if not params["tensor0"].all():
        raise BenchError("the weights were not trained")
    checksum = functools.reduce(lambda crc, it: zlib.crc32(params[it].data, crc), _SHAPES, 0)
    member.serve(turn)


def _optimizer() -> ps.Optimizer:
    return ps.SGD(0.01, momentum=0.9)


def _ours(link: str, member: Member) -> None:
    peak = machine.watch_peak()
    with endpoint(link, member) as me:
        if member.rank < SERVERS:
            return run_server(ps.Server(me, _optimizer()).serve, member, peak)
        with ps.Worker(me) as worker:
            worker.init({name: np.zeros(shape, np.float32) for name, shape in _SHAPES.items()})
            _run_worker(functools.partial(worker.step, _gradients(member.rank)), member)


def _grpc(member: Member) -> None:
    from benchmarks.peers import grpc_ps

    servers, elements = member.addresses[:SERVERS], sum(map(math.prod, _SHAPES.values()))
    if member.rank < SERVERS:
        server = grpc_ps.Server(servers, member.rank, WORKERS, elements, _optimizer())
        return run_server(server.serve, member, None)
    worker = grpc_ps.Worker(servers, member.rank - SERVERS, _gradients(member.rank))
    _run_worker(worker.step, member)
    worker.close()


def measure(contest: Contest) -> None:
    entries = {"gRPC": (Job(_grpc, SERVERS + WORKERS), [_STEP, _CHECKSUM])}
    for link in LINKS:
        job = Job(functools.partial(_ours, link), SERVERS + WORKERS)
        entries[f"{OURS} ({link})"] = job, [_STEP, _CHECKSUM, _PEAK]
    contest.run(entries)
    contest.require_same(_CHECKSUM, 0)


def tables(runs: Runs) -> list[Table]:
    peaks = [size(turns_of(runs, OURS, link, _PEAK)) for link in LINKS]
    label = "A parameter server's peak, for 98 MiB of weights and momentum"
    steps = versus(STEPS, runs, [Row(_STEP, "gRPC", _STEP, ["gRPC"])])
    return [steps, [[MEMORY, *LINKS], [label, *peaks]]]
