"""Streaming over libfabric's tcp provider, against a plain loop on the same provider.

LD_LIBRARY_PATH chooses another libfabric for both.
"""

from benchmarks import pairs
from benchmarks.launch import Job
from benchmarks.member import Member
from benchmarks.peers.fabric import PlainLibfabric
from benchmarks.tables import Row, Table, versus
from benchmarks.turns import OURS, Contest, Runs

REPEATS, SECONDS = 7, 0.2

_ROWS = {f"Streaming, {size}": size for size in ("1 MiB", "16 MiB", "256 MiB")}


def _plain_loop(member: Member) -> None:
    pairs.serve(PlainLibfabric(member), member)


def measure(contest: Contest) -> None:
    ours = pairs.ours("ofi", variables={"RDMA_TRANSPORT_OFI_PROVIDER": "tcp"})
    contest.run({f"{OURS} (tcp)": (ours, _ROWS), "plain loop": (Job(_plain_loop), _ROWS)})


def tables(runs: Runs) -> list[Table]:
    rows = [Row(f"{it}, over ofi", "A loop in C", row, ["plain loop"]) for row, it in _ROWS.items()]
    return [versus(pairs.OTHER_CASES, runs, rows)]
