"""The "rdma" backend against Gloo, through torch.distributed. torch_rank.py has the calls.

The backend's overhead is its time less that of two others: "direct", the library's own call with
the same tensor, and "idle", the same call of torch's on a group that does nothing.
"""

import functools
from statistics import median

from benchmarks.launch import Job
from benchmarks.member import Member
from benchmarks.tables import Row, Table, turns_of, versus
from benchmarks.turns import LINKS, OURS, Contest, Runs

REPEATS, SECONDS = 7, 0.1

_SMALL = {"`send` and `recv`, 8 B": ("send", 8), "`all_reduce`, 8 B": ("all_reduce", 8)}
_LARGE = {
    "`all_reduce`, 1 MiB": ("all_reduce", 1 << 20),
    "`all_reduce`, 100 MB": ("all_reduce", 100_000_000),
    "A DDP step": ("DDP", 0),
}
_WAYS = ("", ", direct", ", idle")
# A row's kind of call, its bytes, and what it goes through.
_ROWS = {row + way: (*it, way.lstrip(", ")) for row, it in _SMALL.items() for way in _WAYS}
_ROWS |= {row: (*it, "") for row, it in _LARGE.items()}


def _rank(backend: str, member: Member) -> None:
    from benchmarks.suites import torch_rank

    torch_rank.serve(member, backend, _ROWS)


def measure(contest: Contest) -> None:
    entries = {}
    for link in LINKS:
        job = Job(functools.partial(_rank, "rdma"), variables={"RDMA_TRANSPORT_TRANSPORT": link})
        entries[f"{OURS} ({link})"] = job, list(_ROWS)
    gloo = Job(functools.partial(_rank, "gloo"), variables={"GLOO_SOCKET_IFNAME": "lo"})
    contest.run({**entries, "Gloo": (gloo, [*_SMALL, *_LARGE])})


def _overhead(runs: Runs, link: str, row: str) -> str:
    turns = zip(*(turns_of(runs, OURS, link, row + way) for way in _WAYS), strict=False)
    extras = [1e6 * (whole - direct - idle) for whole, direct, idle in turns]
    return f"{median(extras):.1f} µs ({min(extras):.1f} to {max(extras):.1f})" if extras else ""


def tables(runs: Runs) -> list[Table]:
    table = versus("Call", runs, [Row(row, "Gloo", row, ["Gloo"]) for row in _SMALL | _LARGE])
    for row in _SMALL:
        cells = [cell for link in LINKS for cell in (_overhead(runs, link, row), "", "")]
        table.append([f"Overhead of {row}", "", *cells])
    return [table]
