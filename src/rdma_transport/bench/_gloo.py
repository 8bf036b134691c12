"""Gloo as a contender, through torch's process group itself rather than its Python wrappers."""

import importlib
import os
from datetime import timedelta
from time import perf_counter
from typing import Any

from rdma_transport.bench._contender import Array, Contender, Loop, Place
from rdma_transport.bench._errors import UnavailableError

_PATIENCE = timedelta(seconds=120)


class Gloo(Contender):
    def __init__(self, place: Place) -> None:
        os.environ["GLOO_SOCKET_IFNAME"] = place.interface
        self._torch = importlib.import_module("torch")
        distributed = importlib.import_module("torch.distributed")
        if not (distributed.is_available() and distributed.is_gloo_available()):
            raise UnavailableError("this build of torch has no Gloo")
        self.rank = place.rank
        store = distributed.FileStore(str(place.folder / "store"), 2)
        self._group = distributed.ProcessGroupGloo(store, place.rank, 2, _PATIENCE)

    def _arguments(self, arrays: list[Array]) -> list[tuple[list[Any], int, int]]:
        wrap, peer = self._torch.from_numpy, 1 - self.rank
        return [([wrap(array)], peer, tag) for tag, array in enumerate(arrays)]

    def exchange(self, outgoing: list[Array], incoming: list[Array]) -> Loop:
        send, recv = self._group.send, self._group.recv
        sends, receives = self._arguments(outgoing), self._arguments(incoming)

        def lead(count: int) -> list[float]:
            stamps = [perf_counter()]
            for _ in range(count):
                # Gloo sends nothing until it has heard of the receive, so those go first.
                works = [recv(*arguments) for arguments in receives]
                works += [send(*arguments) for arguments in sends]
                for work in works:
                    work.wait()
                stamps.append(perf_counter())
            return stamps

        def follow(count: int) -> list[float]:
            for _ in range(count):
                for work in [recv(*arguments) for arguments in receives]:
                    work.wait()
                for work in [send(*arguments) for arguments in sends]:
                    work.wait()
            return []

        return follow if self.rank else lead

    def close(self) -> None:
        self._group.barrier().wait()
