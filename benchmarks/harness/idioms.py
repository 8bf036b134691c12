"""Other ways of using rdma_transport than `isend`, `irecv` and `out=` on ordinary arrays."""

from time import perf_counter

import numpy as np

import rdma_transport as rt
from rdma_transport.bench._contender import Array, Loop, Place
from rdma_transport.bench._ours import Ours
from rdma_transport.bench._resnet import Shape


class FromEmpty(Ours):
    def allocate(self, shape: Shape, dtype: str) -> Array:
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
    def connect_with(cls, keys: int, link: str, place: Place) -> "AmidPending":
        self = cls.connect(link, place)
        endpoint, peer = self.endpoint, self.peer
        self._awaited = [endpoint.irecv(f"awaited/{index}", peer) for index in range(keys // 2)]
        self._unexpected = [f"unexpected/{index}" for index in range(keys - keys // 2)]
        self._sent = [endpoint.isend(key, 0, peer) for key in self._unexpected]
        return self

    def counters(self) -> dict[str, int]:
        # `stats` lists every pending key, which would empty the caches between batches.
        return {}

    def close(self) -> None:
        for transfer in self._awaited:
            transfer.cancel()
        rt.wait_all([self.endpoint.irecv(key, self.peer) for key in self._unexpected] + self._sent)
        super().close()
