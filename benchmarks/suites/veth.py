"""TCP between two network namespaces, where every contender has the host's congestion control."""

from benchmarks import namespaces, pairs
from benchmarks.launch import Command
from benchmarks.pairs import LATENCY, RESNET, STREAM
from benchmarks.peers import mpi, ucx
from benchmarks.tables import Row, Table, versus
from benchmarks.turns import OURS, Contest, Runs

REPEATS, SECONDS = 7, 0.1

_ROWS = {LATENCY: "8 B", STREAM: "16 MiB", RESNET: "ResNet-50"}
_WHERE = {"hosts": namespaces.VETH_HOSTS, "interface": namespaces.VETH}


def measure(contest: Contest) -> None:
    with namespaces.veth_pair() as far:

        def apart(ranks: list[Command]) -> list[Command]:
            return [ranks[0], far + ranks[1]]

        jobs = {
            f"{OURS} (tcp)": pairs.ours("tcp", where=_WHERE, launcher=apart),
            "Open MPI (tcp)": pairs.job(
                mpi.OpenMPI,
                variables=mpi.VETH_ENVIRONMENT,
                launcher=lambda ranks: mpi.mpirun(mpi.VETH_SETTINGS)(apart(ranks)),
            ),
            # sysfs shows the namespace of whoever mounts it, so that comes after `far`.
            "UCXX (tcp)": pairs.job(
                ucx.UCXX,
                variables=ucx.environment("veth"),
                launcher=lambda ranks: apart([namespaces.OWN_SYSFS + it for it in ranks]),
            ),
        }
        contest.run({name: (job, _ROWS) for name, job in jobs.items()})


def tables(runs: Runs) -> list[Table]:
    rivals = ["Open MPI", "UCXX"]
    rows = [Row(f"{it}, over veth", "MPI or UCXX", row, rivals) for row, it in _ROWS.items()]
    return [versus(pairs.OTHER_CASES, runs, rows)]
