"""The collectives against Open MPI's through mpi4py. mpirun starts and binds the ranks of both."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator

import numpy as np

import rdma_transport as rt
from benchmarks.launch import Job
from benchmarks.member import Member
from benchmarks.peers import mpi
from benchmarks.tables import Row, Table, speedup, versus
from benchmarks.turns import LINKS, OURS, Contest, Runs
from rdma_transport import collectives
from rdma_transport.bench import Array, BenchError

REPEATS, SECONDS = 7, 0.04

_SIZES = {"8 B": 8, "64 KiB": 64 << 10, "1 MiB": 1 << 20, "25 MiB": 25 << 20}
_KINDS = ("all_reduce", "broadcast", "all_gather", "reduce_scatter", "all_to_all")
_FOUR, _KINDS_OF_FOUR = ", four ranks", _KINDS[:2]
_BUSY = "`all_reduce`, 25 MiB, beside a busy thread"
_OF_TWO = {
    "`barrier`": ("barrier", 0),
    **{f"`{kind}`, {name}": (kind, size) for kind in _KINDS for name, size in _SIZES.items()},
    _BUSY: ("all_reduce", _SIZES["25 MiB"]),
}
_OF_FOUR = {
    f"`{kind}`{_FOUR}, {name}": (kind, size)
    for kind in _KINDS_OF_FOUR
    for name, size in _SIZES.items()
}

# Given the tensors `x`, `part`, `whole` and `other`, it returns the call of each kind.
Calls = Callable[[Array, Array, Array, Array], dict[str, Callable[[], object]]]


@contextlib.contextmanager
def _busy_thread() -> Iterator[None]:
    stopped: list[bool] = []

    def spin() -> None:
        while not stopped:
            pass

    thread = threading.Thread(target=spin)
    thread.start()
    try:
        yield
    finally:
        stopped.append(True)
        thread.join()


def _serve(member: Member, calls: Calls) -> None:
    ranks = len(member.ports)

    @functools.cache
    def prepare(size: int) -> dict[str, Callable[[], object]]:
        """`size` is the bytes of the larger tensor, or at least one float for each rank."""
        each = max(size // 4 // ranks, 1)
        # Pages that were never written are all one page, which stays in the cache.
        whole, other = np.full((2, ranks, each), 0, np.float32)
        x = np.full(size // 4, member.rank + 1, np.float32)
        prepared = calls(x, np.full(each, 0, np.float32), whole, other)
        prepared["all_reduce"]()
        if not (x == ranks * (ranks + 1) // 2).all():
            raise BenchError("all_reduce gave a wrong sum")
        # Sums of zeros stay finite however often they are taken.
        x.fill(0)
        return prepared

    def turn(row: str) -> float:
        kind, size = (_OF_TWO | _OF_FOUR)[row]
        call = prepare(size or 8)[kind]
        with _busy_thread() if row == _BUSY else contextlib.nullcontext():
            return member.time(call)

    member.serve(turn)


def _ours(link: str, member: Member) -> None:
    def calls(x: Array, part: Array, whole: Array, other: Array) -> dict[str, Callable[[], object]]:
        row = part[None]
        return {
            "barrier": lambda: collectives.barrier(),
            "all_reduce": lambda: collectives.all_reduce(x),
            "broadcast": lambda: collectives.broadcast(x),
            "all_gather": lambda: collectives.all_gather(part, out=whole),
            "reduce_scatter": lambda: collectives.reduce_scatter(whole, out=row),
            "all_to_all": lambda: collectives.all_to_all(whole, out=other),
        }

    rt.init({"rank": member.addresses}, rank=member.rank, transport=link)
    _serve(member, calls)
    rt.shutdown()


def _open_mpi(member: Member) -> None:
    import mpi4py

    # Its quickest level that allows the busy thread.
    mpi4py.rc.thread_level = "funneled"
    from mpi4py.MPI import COMM_WORLD, IN_PLACE

    def calls(x: Array, part: Array, whole: Array, other: Array) -> dict[str, Callable[[], object]]:
        return {
            "barrier": lambda: COMM_WORLD.Barrier(),
            "all_reduce": lambda: COMM_WORLD.Allreduce(IN_PLACE, x),
            "broadcast": lambda: COMM_WORLD.Bcast(x),
            "all_gather": lambda: COMM_WORLD.Allgather(part, whole),
            "reduce_scatter": lambda: COMM_WORLD.Reduce_scatter_block(whole, part),
            "all_to_all": lambda: COMM_WORLD.Alltoall(whole, other),
        }

    _serve(member, calls)


def measure(contest: Contest) -> None:
    for ranks, rows in ((2, _OF_TWO), (4, _OF_FOUR)):
        for link in LINKS:
            works = {f"{OURS} ({link})": (functools.partial(_ours, link), {})}
            works |= {name: (_open_mpi, it) for name, it in mpi.SETTINGS.items() if link in name}
            contest.run(
                {
                    name: (Job(work, ranks, launcher=mpi.mpirun(settings)), rows)
                    for name, (work, settings) in works.items()
                }
            )


def tables(runs: Runs) -> list[Table]:
    def against_mpi(row: str) -> Row:
        return Row(row, "Open MPI", row, mpi.NAMES)

    first = [row for row, (kind, _) in _OF_TWO.items() if kind in ("barrier", "all_reduce")]
    columns = [(link, size) for link in LINKS for size in _SIZES]
    others = [
        ["Speed-up", *(f"{link}: {size}" if size == "8 B" else size for link, size in columns)]
    ]
    for kind in [*(f"`{it}`" for it in _KINDS[1:]), *(f"`{it}`{_FOUR}" for it in _KINDS_OF_FOUR)]:
        sides = (against_mpi(f"{kind}, {size}").sides(runs, link) for link, size in columns)
        others.append([kind, *(speedup(*it, spread=False) for it in sides)])
    return [versus("Collective", runs, map(against_mpi, first)), others]
