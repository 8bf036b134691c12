"""A plain loop on libfabric's tcp provider as a contender. The loop is in fabric.c."""

import ctypes
import subprocess
from pathlib import Path
from typing import Any

from benchmarks.member import Member
from rdma_transport.bench import Array, BenchError, Contender, Loop

_NAME_SIZE = 64


def _writes(arrays: list[Array], first_key: int) -> Any:
    keyed = enumerate(arrays, first_key)
    fields = [field for key, array in keyed for field in (array.ctypes.data, array.nbytes, key)]
    return (ctypes.c_uint64 * len(fields))(*fields)


class PlainLibfabric(Contender):
    def __init__(self, member: Member) -> None:
        self.rank = member.rank
        self._member = member
        self._loops = 0
        source, library = Path(__file__).with_suffix(".c"), member.folder / f"fabric{self.rank}.so"
        flags = ["-O2", "-shared", "-fPIC", "-D_GNU_SOURCE"]
        subprocess.run(["cc", *flags, source, "-o", library, "-ldl"], check=True)
        self._library = ctypes.CDLL(library)
        name = ctypes.create_string_buffer(_NAME_SIZE)
        self._call("open", b"127.0.0.1", name)
        self._call("connect", member.gather(name.raw)[1 - self.rank])

    def _call(self, name: str, *arguments: object) -> None:
        function = getattr(self._library, f"fabric_{name}")
        function.restype = ctypes.c_bool
        if not function(*arguments):
            raise BenchError(f"fabric_{name} failed; FI_LOG_LEVEL=warn has libfabric say why")

    def exchange(self, outgoing: list[Array], incoming: list[Array]) -> Loop:
        self._loops += 1
        first_key = self._loops << 32
        for key, array in enumerate(incoming, first_key):
            self._call("expose", _writes([array], key))
        writes = _writes(outgoing, first_key)

        def loop(count: int) -> list[float]:
            # Nothing asks for a write, so the peer must be known to be ready for it.
            self._member.gather()
            stamps = (ctypes.c_double * (count + 1))()
            sizes = len(outgoing), len(incoming), count
            self._call("passes", self.rank == 0, writes, *sizes, stamps)
            return [] if self.rank else list(stamps)

        return loop

    def close(self) -> None:
        self._member.gather()
