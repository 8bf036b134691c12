"""What no library can beat by much: memcpy, and bare sockets. The loops are in limits.c."""

import contextlib
import ctypes
import socket
import time
from pathlib import Path
from typing import Any

import numpy as np

from harness.native import compile_library
from rdma_transport.bench import _payloads
from rdma_transport.bench._contender import Array, Contender, Loop, Place
from rdma_transport.bench._errors import BenchError
from rdma_transport.bench._results import Result
from rdma_transport.bench._workloads import Workload

_PATIENCE = 60


def _spans(arrays: list[Array]) -> Any:
    """An array of `struct iovec`."""
    fields = [field for array in arrays for field in (array.ctypes.data, array.nbytes)]
    return (ctypes.c_size_t * len(fields))(*fields)


def measure_memcpy(workload: Workload, seconds: float, two_threads: bool) -> Result:
    copy = ctypes.CDLL(compile_library("limits")).copy_passes
    copy.restype = ctypes.c_double
    sources = [np.empty(shape, workload.dtype) for shape in workload.shapes]
    targets = [np.empty(shape, workload.dtype) for shape in workload.shapes]

    def time_passes(count: int) -> float:
        taken = copy(_spans(sources), _spans(targets), len(sources), count, two_threads)
        if taken < 0:
            raise BenchError("a second thread could not be started")
        return float(taken) / count

    _payloads.fill(sources, 1)
    time_passes(1)
    count = max(1, round(seconds / time_passes(1)))
    _payloads.fill(sources, 2)
    each = time_passes(count)
    if damage := _payloads.find_damage(targets, 2):
        raise BenchError(f"memcpy left wrong data from {damage} on")
    return Result.of(workload, [each] * count, {})


def connect_sockets(place: Place) -> socket.socket:
    address = place.hosts[0], place.ports[0]
    if place.rank == 0:
        with socket.create_server(address) as listener:
            listener.settimeout(_PATIENCE)
            return listener.accept()[0]
    deadline = time.monotonic() + _PATIENCE
    while time.monotonic() < deadline:
        with contextlib.suppress(ConnectionRefusedError):
            return socket.create_connection(address)
        time.sleep(0.01)
    raise BenchError("the other rank never listened")


class Sockets(Contender):
    def __init__(self, library: Path, place: Place) -> None:
        self.rank = place.rank
        self._passes = ctypes.CDLL(library).socket_passes
        self._passes.restype = ctypes.c_bool
        self._socket = connect_sockets(place)
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def exchange(self, outgoing: list[Array], incoming: list[Array]) -> Loop:
        first, second = (incoming, outgoing) if self.rank else (outgoing, incoming)

        def loop(count: int) -> list[float]:
            stamps = (ctypes.c_double * (count + 1))()
            spans = _spans(first), len(first), _spans(second), len(second)
            if not self._passes(self._socket.fileno(), self.rank == 0, *spans, count, stamps):
                raise BenchError("the connection broke")
            return [] if self.rank else list(stamps)

        return loop

    def close(self) -> None:
        self._socket.close()
