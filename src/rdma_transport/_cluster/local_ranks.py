"""Which of its host's processes this one is, so that they can share the host's cards."""

import os
import re
from typing import NamedTuple

from rdma_transport._addresses import is_loopback
from rdma_transport._cluster.launchers import LOCAL_RANKS, Environment
from rdma_transport._cluster.layout import Layout


class LocalRank(NamedTuple):
    rank: int = 0
    size: int = 1


def _number(environment: Environment, name: str) -> int | None:
    text = environment.get(name, "").strip()
    return int(text) if re.fullmatch(r"[0-9]{1,4}", text) else None


def _slurm_size(environment: Environment) -> int | None:
    """Slurm lists every node's count, as in 8(x2),4."""
    node = _number(environment, "SLURM_NODEID") or 0
    counts = environment.get("SLURM_STEP_TASKS_PER_NODE", "")
    for count, nodes in re.findall(r"([0-9]{1,4})(?:\(x([0-9]{1,9})\))?", counts):
        node -= int(nodes or 1)
        if node < 0:
            return int(count)
    return None


def from_launcher(environment: Environment = os.environ) -> LocalRank:
    for rank_name, size_name in LOCAL_RANKS.items():
        if (rank := _number(environment, rank_name)) is not None:
            slurm = rank_name == "SLURM_LOCALID"
            size = _slurm_size(environment) if slurm else _number(environment, size_name)
            return LocalRank(rank, max(size or 0, rank + 1))
    return LocalRank()


def _from_addresses(layout: Layout) -> LocalRank:
    hosts = [
        {"localhost" if is_loopback(address.host) else address.host for address in addresses}
        for addresses in layout.addresses
    ]
    me = layout.members.rank
    here = [rank for rank, theirs in enumerate(hosts) if rank == me or theirs & hosts[me]]
    return LocalRank(here.index(me), len(here))


def find(layout: Layout, environment: Environment = os.environ) -> LocalRank:
    """By whichever knows of more: a task may start several members, or only some tasks join."""
    return max(from_launcher(environment), _from_addresses(layout), key=lambda it: it.size)
