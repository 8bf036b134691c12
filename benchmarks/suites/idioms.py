"""Other ways of using rdma_transport than `isend`, `irecv` and `out=` on ordinary arrays."""

import sys
from time import perf_counter
from typing import Self

import numpy as np

import rdma_transport as rt
from benchmarks import pairs
from benchmarks.launch import CHECKOUT, prefixed
from benchmarks.pairs import LATENCY, RESNET, SMALL, STREAM
from benchmarks.peers import mpi
from benchmarks.tables import Row, Table, versus
from benchmarks.turns import LINKS, OURS, Contest, Runs
from rdma_transport.bench import Array, Loop, Ours, Place

REPEATS, SECONDS = 5, 0.15

# There process_vm_readv is refused, as it is in many containers.
_CONTAINER = prefixed(sys.executable, str(CHECKOUT / "tests/failure/as_in_a_container.py"))
_PENDING = 100_000
_SHORT_STREAM = "Streaming, 1 MiB"


class FromEmpty(Ours):
    def allocate(self, shape: tuple[int, ...], dtype: str) -> Array:
        return rt.empty(shape, dtype)


class AsMapping(Ours):
    """All the tensors of a pass travel as one transfer."""

    def exchange(self, outgoing: list[Array], incoming: list[Array]) -> Loop:
        names = self.name_tensors(len(outgoing), len(incoming))
        sent = dict(zip(names[0], outgoing, strict=True))
        received = dict(zip(names[1], incoming, strict=True))
        isend, irecv, peer = self.endpoint.isend, self.endpoint.irecv, self.peer

        def lead(count: int) -> list[float]:
            stamps = [perf_counter()]
            for _ in range(count):
                rt.wait_all([isend("all", sent, peer), irecv("all", peer, out=received)])
                stamps.append(perf_counter())
            return stamps

        def follow(count: int) -> list[float]:
            for _ in range(count):
                irecv("all", peer, out=received).wait()
                isend("all", sent, peer).wait()
            return []

        return follow if self.rank else lead


class Plain(Ours):
    """Blocking `send`, and `recv` that is told no shape and returns a new array."""

    def exchange(self, outgoing: list[Array], incoming: list[Array]) -> Loop:
        send, recv, peer = self.endpoint.send, self.endpoint.recv, self.peer
        send_keys, receive_keys = self.name_tensors(len(outgoing), len(incoming))
        echoing = outgoing is incoming

        # Each pass lets go of the last one's, as a program that had used them would.
        results: list[Array] = []

        def receive() -> None:
            results.clear()
            results.extend([recv(key, peer) for key in receive_keys])

        def hand_over_for_checking() -> None:
            for target, result in zip(incoming, results, strict=True):
                np.copyto(target, result)

        def lead(count: int) -> list[float]:
            stamps = [perf_counter()]
            for _ in range(count):
                for key, tensor in zip(send_keys, outgoing, strict=True):
                    send(key, tensor, peer)
                receive()
                stamps.append(perf_counter())
            hand_over_for_checking()
            return stamps

        def follow(count: int) -> list[float]:
            for _ in range(count):
                receive()
                for key, tensor in zip(send_keys, results if echoing else outgoing, strict=True):
                    send(key, tensor, peer)
            hand_over_for_checking()
            return []

        return follow if self.rank else lead


class AmidPending(Ours):
    """Each rank has many other keys open: half awaited, and half sent and never claimed."""

    _awaited: list[rt.Transfer]
    _sent: list[rt.Transfer]
    _unexpected: list[str]

    @classmethod
    def connect(cls, link: str, place: Place) -> Self:
        self = super().connect(link, place)
        endpoint, peer = self.endpoint, self.peer
        self._awaited = [endpoint.irecv(f"awaited/{index}", peer) for index in range(_PENDING // 2)]
        self._unexpected = [f"unexpected/{index}" for index in range(_PENDING // 2)]
        self._sent = [endpoint.isend(key, 0, peer) for key in self._unexpected]
        return self

    def close(self) -> None:
        for transfer in self._awaited:
            transfer.cancel()
        rt.wait_all([self.endpoint.irecv(key, self.peer) for key in self._unexpected] + self._sent)
        super().close()


def measure(contest: Contest) -> None:
    entries = {
        "rt.empty (shm)": (pairs.ours("shm", FromEmpty), [_SHORT_STREAM]),
        "container (shm)": (pairs.ours("shm", launcher=_CONTAINER), [STREAM, RESNET]),
    }
    for link in LINKS:
        entries[f"{OURS} ({link})"] = pairs.ours(link), [LATENCY, _SHORT_STREAM]
        entries[f"mapping ({link})"] = pairs.ours(link, AsMapping), [SMALL]
        entries[f"plain ({link})"] = pairs.ours(link, Plain), [_SHORT_STREAM]
        entries[f"pending ({link})"] = pairs.ours(link, AmidPending), [LATENCY]
    for name, settings in mpi.SETTINGS.items():
        rows = [SMALL, STREAM, RESNET] if "smsc" in settings else [SMALL]
        entries[name] = pairs.open_mpi(settings), rows
    contest.run(entries)


def tables(runs: Runs) -> list[Table]:
    copying = ["Open MPI without CMA"]
    rows = [
        Row("1,000 of 4 KiB as one mapping", "Open MPI", SMALL, mpi.NAMES, "mapping"),
        Row("1 MiB from `rt.empty`", "Ordinary arrays", _SHORT_STREAM, [OURS], "rt.empty"),
        Row("1 MiB by plain `send` and `recv`", "`isend`, `out=`", _SHORT_STREAM, [OURS], "plain"),
        Row("8 B amid 100,000 pending keys", "None pending", LATENCY, [OURS], "pending"),
        Row("16 MiB, with CMA refused", "Open MPI", STREAM, copying, "container"),
        Row("ResNet-50, with CMA refused", "Open MPI", RESNET, copying, "container"),
    ]
    return [versus(pairs.OTHER_CASES, runs, rows)]
