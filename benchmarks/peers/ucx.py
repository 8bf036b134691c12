"""UCXX as a contender: its lowest layer, polled from the calling thread, with tags."""

import importlib
import time
from time import perf_counter
from typing import Any

from benchmarks.namespaces import VETH
from rdma_transport.bench import Array, BenchError, Contender, Loop, Place

_PATIENCE = 120
_LINGER = 0.05


def environment(link: str) -> dict[str, str]:
    common = {"UCX_NET_DEVICES": VETH if link == "veth" else "lo", "UCX_WARN_UNUSED_ENV_VARS": "n"}
    if link == "shm":
        return {**common, "UCX_TLS": "sm,self,tcp"}
    # Its defaults over TCP are several times slower.
    segments = {"UCX_TCP_TX_SEG_SIZE": "256k", "UCX_TCP_RX_SEG_SIZE": "256k"}
    return {**common, **segments, "UCX_TLS": "tcp", "UCX_RNDV_THRESH": "inf"}


def _swap_addresses(place: Place, mine: bytes) -> bytes:
    draft = place.folder / f"draft{place.rank}"
    draft.write_bytes(mine)
    draft.rename(place.folder / f"address{place.rank}")
    theirs = place.folder / f"address{1 - place.rank}"
    deadline = time.monotonic() + _PATIENCE
    while not theirs.exists():
        if time.monotonic() > deadline:
            raise BenchError("the other UCXX worker never gave its address")
        time.sleep(0.01)
    return theirs.read_bytes()


class UCXX(Contender):
    def __init__(self, place: Place) -> None:
        self._api = api = importlib.import_module("ucxx._lib.libucxx")
        self._wrap = importlib.import_module("ucxx._lib.arr").Array
        self.rank = place.rank
        self._worker = api.UCXWorker(api.UCXContext(feature_flags=(api.Feature.TAG,)))
        address = _swap_addresses(place, bytes(self._worker.address))
        # With error handling, UCX would not use shared memory.
        self._endpoint = api.UCXEndpoint.create_from_worker_address(
            self._worker, api.UCXAddress.create_from_buffer(address), endpoint_error_handling=False
        )

    def _arguments(self, arrays: list[Array]) -> list[tuple[Any, Any]]:
        return [(self._wrap(array), self._api.UCXXTag(tag)) for tag, array in enumerate(arrays)]

    def ping_pong(self, outgoing: Array, incoming: Array) -> Loop:
        send, recv = self._endpoint.tag_send, self._endpoint.tag_recv
        progress = self._worker.progress_once
        [(source, tag)], [(target, _)] = self._arguments([outgoing]), self._arguments([incoming])

        def lead(count: int) -> list[float]:
            stamps = [perf_counter()]
            for _ in range(count):
                sending, receiving = send(source, tag), recv(target, tag)
                while not (receiving.completed and sending.completed):
                    progress()
                stamps.append(perf_counter())
            return stamps

        def follow(count: int) -> list[float]:
            for _ in range(count):
                receiving = recv(target, tag)
                while not receiving.completed:
                    progress()
                sending = send(source, tag)
                while not sending.completed:
                    progress()
            return []

        return follow if self.rank else lead

    def exchange(self, outgoing: list[Array], incoming: list[Array]) -> Loop:
        send, recv = self._endpoint.tag_send, self._endpoint.tag_recv
        progress = self._worker.progress_once
        sends, receives = self._arguments(outgoing), self._arguments(incoming)

        def wait(requests: list[Any]) -> None:
            for request in requests:
                while not request.completed:
                    progress()

        def lead(count: int) -> list[float]:
            stamps = [perf_counter()]
            for _ in range(count):
                requests = [send(array, tag) for array, tag in sends]
                requests += [recv(array, tag) for array, tag in receives]
                wait(requests)
                stamps.append(perf_counter())
            return stamps

        def follow(count: int) -> list[float]:
            for _ in range(count):
                wait([recv(array, tag) for array, tag in receives])
                wait([send(array, tag) for array, tag in sends])
            return []

        return follow if self.rank else lead

    def close(self) -> None:
        # The last message may still be in its buffers.
        deadline = time.monotonic() + _LINGER
        while time.monotonic() < deadline:
            self._worker.progress_once()
