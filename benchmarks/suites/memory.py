"""What peers, large transfers and readers cost in memory, and what waiting costs in processor time.

Each row has processes of its own, and is measured once, while they start.
"""

import contextlib
import functools
import time
from collections.abc import Callable

import numpy as np

import rdma_transport as rt
from benchmarks import machine
from benchmarks.launch import Job
from benchmarks.member import Member
from benchmarks.reads import SOURCE, WEIGHTS, Memory, state_dict
from benchmarks.suites.ps import MEMORY
from benchmarks.tables import Table, size, turns_of
from benchmarks.turns import LINKS, OURS, Contest, Runs
from rdma_transport.bench import Array, BenchError, fill, find_damage

REPEATS, SECONDS = 1, 2.0

_PEERS, _PUBLISHERS, _READERS = 64, 4, 8
_ANYWHERE = "127.0.0.1:0"

# Makes an endpoint that is in no cluster, and closes it when the row has been measured.
Alone = Callable[[], rt.Endpoint]


def _resident() -> int:
    return machine.memory("RssAnon") + machine.memory("RssShmem")


def _each_peer(tensors: int, length: int, alone: Alone, member: Member) -> float | None:
    """The growth of one server, when its guests have each sent and received so many tensors."""
    me, tensor = alone(), np.ones(length, np.uint8)
    address, before = member.gather(me.listen(_ANYWHERE))[0], _resident()
    for _ in range(_PEERS):
        if member.rank:
            guest = alone()
            server = guest.connect(address)
        for _ in range(tensors):
            if member.rank:
                guest.send("push", tensor, server)
                guest.recv("pull", server, out=tensor)
            else:
                push = me.irecv("push", out=tensor)
                me.send("pull", push.wait(), push.peer)
    return None if member.rank else (_resident() - before) / _PEERS


def _large_transfer(alone: Alone, member: Member) -> float:
    tensor = np.empty(1 << 30, np.uint8)
    fill([tensor], member.rank)
    rise, me = machine.watch_peak(), alone()
    address = member.gather(me.listen(_ANYWHERE))[1]
    if member.rank:
        me.irecv("x", out=tensor).wait()
    else:
        me.isend("x", tensor, me.connect(address)).wait()
    peak = rise()
    if damage := find_damage([tensor], 0):
        raise BenchError(f"rank {member.rank} has wrong data from {damage} on")
    return peak


def _blocked(alone: Alone, member: Member) -> float | None:
    me = alone()
    address = member.gather(me.listen(_ANYWHERE))[0]
    if not member.rank:
        return None
    server, used = me.connect(address), time.process_time()
    with contextlib.suppress(rt.TransferTimeoutError):
        me.recv("never", server, timeout=member.seconds)
    return (time.process_time() - used) / member.seconds


def _shards(wholes: list[Array], axis: int, part: int, parts: int) -> list[rt.Shard]:
    """Dense copies of one part of each tensor. Vectors are split along their only axis."""
    shards = []
    for whole in wholes:
        along = min(axis, whole.ndim - 1)
        split = np.array_split(whole, parts, along)
        offset = [0] * whole.ndim
        offset[along] = sum(it.shape[along] for it in split[:part])
        shards.append(rt.Shard(split[part].copy(), offset, whole.shape))
    return shards


def _publishing(publishers: int, alone: Alone, member: Member) -> float | None:
    """Rank 0's publishers hold rows, and rank 1's readers all fetch their columns at once.

    One publisher gives the rise of its memory, and several give the most that a reader received.
    """
    wholes = Memory.of(WEIGHTS, SOURCE).tensors
    if member.rank == 0:
        states = [state_dict(_shards(wholes, 0, it, publishers)) for it in range(publishers)]
        rise, endpoints = machine.watch_peak(), [alone() for _ in states]
        for me, state in zip(endpoints, states, strict=True):
            me.publish("policy", state)
        member.gather([me.listen(_ANYWHERE) for me in endpoints])
        member.gather()
        return rise() if publishers == 1 else None
    addresses, readers = member.gather()[0], []
    for part in range(_READERS):
        me, expected = alone(), _shards(wholes, 1, part, _READERS)
        out = [rt.Shard(np.zeros_like(it.tensor), it.offset, it.shape) for it in expected]
        readers.append((me, [me.connect(it) for it in addresses], out, expected))
    rt.wait_all([me.ifetch("policy", at, out=state_dict(out)) for me, at, out, _ in readers])
    member.gather()
    ratios = []
    for me, _, out, expected in readers:
        if [it.tensor.tobytes() for it in out] != [it.tensor.tobytes() for it in expected]:
            raise BenchError("a reader has wrong data in its shard")
        received = sum(it["bytes_received"] for it in me.stats()["peers"].values())
        ratios.append(received / sum(it.tensor.nbytes for it in out))
    return None if publishers == 1 else max(ratios)


# Each row's function, and how its figure is shown.
_ROWS = {
    "Each of 64 idle peers": (functools.partial(_each_peer, 1, 100), size),
    "Each of 64 peers, after 20 tensors of 60 kB each way": (
        functools.partial(_each_peer, 20, 60_000),
        size,
    ),
    "Moving 1 GiB by `isend` and `out=`, beyond the tensor": (_large_transfer, size),
    "Publishing ResNet-50 to 8 readers, beyond the tensors": (
        functools.partial(_publishing, 1),
        size,
    ),
    "Bytes received over a reader's shard, from 4 publishers' rows to 8 readers' columns": (
        functools.partial(_publishing, _PUBLISHERS),
        lambda turns: f"{turns[0]:.3f}",
    ),
    "Share of a core while blocked in `recv`": (_blocked, lambda turns: f"{turns[0]:.2%}"),
}


def _work(row: str, link: str, member: Member) -> None:
    with contextlib.ExitStack() as endpoints:

        def alone() -> rt.Endpoint:
            return endpoints.enter_context(rt.Endpoint(rank=0, size=1, transport=link))

        figure = _ROWS[row][0](alone, member)
        member.serve(lambda row: figure)


def measure(contest: Contest) -> None:
    for row in _ROWS:
        for link in LINKS:
            contest.run({f"{OURS} ({link})": (Job(functools.partial(_work, row, link)), [row])})


def tables(runs: Runs) -> list[Table]:
    table = [[MEMORY, *LINKS]]
    for row, (_, show) in _ROWS.items():
        measured = (turns_of(runs, OURS, link, row) for link in LINKS)
        table.append([row, *(show(turns) if turns else "" for turns in measured)])
    return [table]
