"""Fetching weights and cache pages, against NIXL's prepared reads and Ray's object store."""

import contextlib
import functools
from typing import Any

import rdma_transport as rt
from benchmarks.launch import Job
from benchmarks.member import Member
from benchmarks.peers import nixl, ray_actors
from benchmarks.reads import (
    MANY,
    NEW_MANY,
    NEW_WEIGHTS,
    PAGES,
    SENT_PAGES,
    SOURCE,
    WEIGHTS,
    Memory,
    state_dict,
    time_reads,
)
from benchmarks.tables import Row, Table, versus
from benchmarks.turns import LINKS, OURS, Contest, Runs

REPEATS, SECONDS = 5, 0.1

_ROWS = (WEIGHTS, PAGES, SENT_PAGES, MANY, NEW_MANY)


def _give(me: rt.Endpoint, row: str, value: Any) -> None:
    """A send or a new version starts when the reader asks."""
    [reader] = me.guests
    with contextlib.ExitStack() as published:
        if row not in (SENT_PAGES, NEW_MANY):
            published.enter_context(me.publish(row, value))
        while me.recv("more", reader):
            if row == SENT_PAGES:
                me.send(row, value, reader)
            else:
                published.close()
                published.enter_context(me.publish(row, value))


def _ours(link: str, member: Member) -> None:
    step = -1

    @functools.cache
    def prepare(row: str) -> tuple[Memory, Any]:
        memory = Memory.of(row, member.rank)
        value = state_dict(memory.tensors)
        if memory.pages is not None:
            value = rt.Rows(memory.tensors[0], memory.pages)
        closing.enter_context(rt.register(value))
        return memory, value

    def read(row: str, out: Any) -> None:
        nonlocal step
        if row == SENT_PAGES:
            pages = me.irecv(row, source, out=out)
            me.send("more", True, source)
            pages.wait()
        elif row == NEW_MANY:
            me.send("more", True, source)
            me.fetch(row, source, newer_than=step, out=out)
            step += 1
        else:
            me.fetch(row, source, out=out)

    def turn(row: str) -> float | None:
        memory, value = prepare(row)
        if member.rank == SOURCE:
            return _give(me, row, value)
        time = time_reads(lambda: read(row, value), memory, member.seconds)
        me.send("more", False, source)
        return time

    with rt.Endpoint(rank=0, size=1, transport=link) as me, contextlib.ExitStack() as closing:
        address = member.gather(me.listen("127.0.0.1:0"))[SOURCE]
        source = None if member.rank == SOURCE else me.connect(address)
        member.serve(turn)


def measure(contest: Contest) -> None:
    for link in LINKS:
        entries = {f"{name} ({link})": (nixl.job(name, link), nixl.ROWS) for name in nixl.NAMES}
        contest.run({f"{OURS} ({link})": (Job(functools.partial(_ours, link)), _ROWS), **entries})
    # On one host, Ray's store is shared memory.
    contest.run({"Ray (shm)": (Job(ray_actors.work, 1), ray_actors.ROWS)})


def tables(runs: Runs) -> list[Table]:
    # NIXL has no sends, so its one read of the pages stands beside both of ours.
    theirs = {WEIGHTS: WEIGHTS, PAGES: PAGES, SENT_PAGES: PAGES}
    rows = [Row(row, "NIXL", row, list(nixl.NAMES), OURS, it) for row, it in theirs.items()]
    for case in (WEIGHTS, NEW_WEIGHTS):
        for way in (ray_actors.FETCH, ray_actors.TRANSPORT):
            row, stored = f"{case}, by {way}", f"{case}, by {ray_actors.STORE}"
            rows.append(Row(row, "Ray's store", row, ["Ray"], "Ray", stored))
    rows += [Row(row, "", row, []) for row in (MANY, NEW_MANY)]
    return [versus("Read", runs, rows)]
