"""Latency, streaming and round trips, against Open MPI, UCXX, Gloo and gRPC."""

from benchmarks import pairs
from benchmarks.pairs import LATENCY, RESNET, SMALL, STREAM, WORKLOADS
from benchmarks.peers import mpi, ucx
from benchmarks.tables import Row, Table, versus
from benchmarks.turns import LINKS, OURS, Contest, Runs
from rdma_transport import bench

REPEATS, SECONDS = 7, 0.1

_PLOTTED = (LATENCY, STREAM, RESNET, SMALL)


def measure(contest: Contest) -> None:
    jobs = {name: pairs.open_mpi(settings) for name, settings in mpi.SETTINGS.items()}
    for link in LINKS:
        jobs[f"{OURS} ({link})"] = pairs.ours(link)
        jobs[f"UCXX ({link})"] = pairs.job(ucx.UCXX, variables=ucx.environment(link))
    # Those of one link are neighbours.
    entries = {name: (jobs[name], WORKLOADS) for name in sorted(jobs, key=lambda it: "tcp" in it)}
    for name, connect in (("Gloo", bench.Gloo), ("gRPC", bench.connect_grpc)):
        entries[name] = pairs.job(connect), _PLOTTED
    contest.run(entries)


def tables(runs: Runs) -> list[Table]:
    rows = [Row(row, "MPI or UCXX", row, [*mpi.NAMES, "UCXX"]) for row in WORKLOADS]
    rows += [Row(RESNET, rival, RESNET, [rival]) for rival in ("Gloo", "gRPC")]
    return [versus("Transfer", runs, rows)]
