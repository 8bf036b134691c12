"""Open MPI as a contender, through mpi4py, with persistent requests."""

import importlib
from collections.abc import Mapping
from pathlib import Path
from time import perf_counter
from typing import Any

from harness.namespaces import VETH
from rdma_transport.bench._contender import Array, Contender, Loop, Place
from rdma_transport.bench._pair import Command

SETTINGS = {
    "shm": {"btl": "self,sm"},
    "tcp": {"btl": "self,tcp", "btl_tcp_if_include": "lo"},
    "veth": {"btl": "self,tcp", "btl_tcp_if_include": VETH},
}


def environment(peers: Path, link: str) -> dict[str, str]:
    variables = {"MPI4PY_LIBMPI": str(peers / "lib" / "libmpi.so.40")}
    if link == "veth":
        # The far rank has another loopback, so it must reach mpirun across the pair.
        variables["PMIX_MCA_ptl_base_if_include"] = VETH
        variables["PRTE_MCA_pmix_remote_connections"] = "1"
    return variables


def mpirun(peers: Path, settings: Mapping[str, str], *ranks: Command) -> Command:
    # In a user namespace everybody is root.
    command = [str(peers / "bin" / "mpirun"), "--allow-run-as-root", "--use-hwthread-cpus"]
    for name, value in {"pml": "ob1", **settings}.items():
        command += ["--mca", name, value]
    command += ["--prtemca", "prte_if_include", settings.get("btl_tcp_if_include", "lo")]
    return [*command, *[word for rank in ranks for word in (":", "-n", "1", *rank)][1:]]


class OpenMPI(Contender):
    def __init__(self, place: Place) -> None:
        # Its quickest level, and all that these loops need.
        importlib.import_module("mpi4py").rc.thread_level = "single"
        self._mpi = importlib.import_module("mpi4py.MPI")
        self._world = self._mpi.COMM_WORLD
        self.rank = place.rank

    def _requests(self, make: Any, arrays: list[Array]) -> list[Any]:
        peer, byte = 1 - self.rank, self._mpi.BYTE
        return [make([array, byte], peer, tag) for tag, array in enumerate(arrays)]

    def ping_pong(self, outgoing: Array, incoming: Array) -> Loop:
        [send] = self._requests(self._world.Send_init, [outgoing])
        [receive] = self._requests(self._world.Recv_init, [incoming])
        start_send, end_send = send.Start, send.Wait
        start_receive, end_receive = receive.Start, receive.Wait

        def lead(count: int) -> list[float]:
            stamps = [perf_counter()]
            for _ in range(count):
                start_send()
                start_receive()
                end_send()
                end_receive()
                stamps.append(perf_counter())
            return stamps

        def follow(count: int) -> list[float]:
            for _ in range(count):
                start_receive()
                end_receive()
                start_send()
                end_send()
            return []

        return follow if self.rank else lead

    def exchange(self, outgoing: list[Array], incoming: list[Array]) -> Loop:
        sends = self._requests(self._world.Send_init, outgoing)
        receives = self._requests(self._world.Recv_init, incoming)
        both = sends + receives
        start, wait = self._mpi.Prequest.Startall, self._mpi.Prequest.Waitall

        def lead(count: int) -> list[float]:
            stamps = [perf_counter()]
            for _ in range(count):
                start(both)
                wait(both)
                stamps.append(perf_counter())
            return stamps

        def follow(count: int) -> list[float]:
            for _ in range(count):
                start(receives)
                wait(receives)
                start(sends)
                wait(sends)
            return []

        return follow if self.rank else lead

    def close(self) -> None:
        self._world.Barrier()
