"""A plain loop on libfabric's tcp provider as a contender. The loop is in fabric.c."""

import ctypes
import socket
from pathlib import Path
from typing import Any

from harness.limits import connect_sockets
from rdma_transport.bench._contender import Array, Contender, Loop, Place
from rdma_transport.bench._errors import BenchError

_NAME_SIZE = 64


def _writes(arrays: list[Array], first_key: int) -> Any:
    keyed = enumerate(arrays, first_key)
    fields = [field for key, array in keyed for field in (array.ctypes.data, array.nbytes, key)]
    return (ctypes.c_uint64 * len(fields))(*fields)


class PlainLibfabric(Contender):
    def __init__(self, library: Path, place: Place) -> None:
        self.rank = place.rank
        self._library = ctypes.CDLL(library)
        self._socket = connect_sockets(place)
        self._loops = 0
        name = ctypes.create_string_buffer(_NAME_SIZE)
        self._call("open", place.hosts[place.rank].encode(), name)
        self._call("connect", self._swap(name.raw))

    def _call(self, name: str, *arguments: object) -> None:
        function = getattr(self._library, f"fabric_{name}")
        function.restype = ctypes.c_bool
        if not function(*arguments):
            raise BenchError(f"fabric_{name} failed; FI_LOG_LEVEL=warn has libfabric say why")

    def _swap(self, mine: bytes) -> bytes:
        self._socket.sendall(mine)
        return self._socket.recv(len(mine), socket.MSG_WAITALL)

    def exchange(self, outgoing: list[Array], incoming: list[Array]) -> Loop:
        self._loops += 1
        first_key = self._loops << 32
        for key, array in enumerate(incoming, first_key):
            self._call("expose", _writes([array], key))
        writes = _writes(outgoing, first_key)

        def loop(count: int) -> list[float]:
            # Nothing asks for a write, so the peer must be known to be ready for it.
            self._swap(b"\0")
            stamps = (ctypes.c_double * (count + 1))()
            sizes = len(outgoing), len(incoming), count
            self._call("passes", self.rank == 0, writes, *sizes, stamps)
            return [] if self.rank else list(stamps)

        return loop

    def close(self) -> None:
        self._swap(b"\0")
        self._socket.close()
