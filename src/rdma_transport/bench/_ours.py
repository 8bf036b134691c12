"""This library as a contender: its public interface, with ordinary arrays and default settings."""

import itertools
from collections.abc import Sequence
from time import perf_counter
from typing import Self

import rdma_transport as rt
from rdma_transport.bench._contender import Array, Contender, Loop, Place
from rdma_transport.bench._errors import UnavailableError

LINKS = ("shm", "verbs", "ofi", "tcp")


def open_endpoint(addresses: Sequence[str], rank: int, link: str) -> rt.Endpoint:
    return rt.Endpoint({"rank": addresses}, rank=rank, transport=link)


class Ours(Contender):
    def __init__(self, endpoint: rt.Endpoint) -> None:
        self.endpoint = endpoint
        self.rank = endpoint.rank
        self.peer = 1 - endpoint.rank
        self._serials = itertools.count()

    @classmethod
    def connect(cls, link: str, place: Place) -> Self:
        try:
            endpoint = open_endpoint(place.addresses, place.rank, link)
            endpoint.send("hello", 0)
            endpoint.recv("hello")
        except rt.ConfigError as error:
            raise UnavailableError(str(error)) from None
        return cls(endpoint)

    def name_tensors(self, outgoing: int, incoming: int) -> tuple[list[str], list[str]]:
        """A key for each, as a model's tensors have."""
        serial = next(self._serials)
        return (
            [f"{serial}/{index}" for index in range(outgoing)],
            [f"{serial}/{index}" for index in range(incoming)],
        )

    def ping_pong(self, outgoing: Array, incoming: Array) -> Loop:
        send, recv, peer = self.endpoint.send, self.endpoint.recv, self.peer
        [key], _ = self.name_tensors(1, 1)

        def lead(count: int) -> list[float]:
            stamps = [perf_counter()]
            for _ in range(count):
                send(key, outgoing, peer)
                recv(key, peer, out=incoming)
                stamps.append(perf_counter())
            return stamps

        def follow(count: int) -> list[float]:
            for _ in range(count):
                recv(key, peer, out=incoming)
                send(key, outgoing, peer)
            return []

        return follow if self.rank else lead

    def exchange(self, outgoing: list[Array], incoming: list[Array]) -> Loop:
        isend, irecv, peer = self.endpoint.isend, self.endpoint.irecv, self.peer
        send_keys, receive_keys = self.name_tensors(len(outgoing), len(incoming))
        sends = list(zip(send_keys, outgoing, strict=True))
        receives = list(zip(receive_keys, incoming, strict=True))

        def lead(count: int) -> list[float]:
            stamps = [perf_counter()]
            for _ in range(count):
                transfers = [isend(key, tensor, peer) for key, tensor in sends]
                transfers += [irecv(key, peer, out=tensor) for key, tensor in receives]
                rt.wait_all(transfers)
                stamps.append(perf_counter())
            return stamps

        def follow(count: int) -> list[float]:
            for _ in range(count):
                rt.wait_all([irecv(key, peer, out=tensor) for key, tensor in receives])
                rt.wait_all([isend(key, tensor, peer) for key, tensor in sends])
            return []

        return follow if self.rank else lead

    def close(self) -> None:
        self.endpoint.close()
