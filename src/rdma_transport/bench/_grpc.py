"""gRPC as a contender: one bidirectional stream of raw bytes, with no protobuf to pay for."""

import importlib
import queue
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from time import perf_counter

from rdma_transport.bench._contender import Array, Contender, Loop, Place, as_bytes
from rdma_transport.bench._sizes import MIB

_CHUNK = MIB
_PATIENCE = 60
_OPTIONS = (
    ("grpc.enable_http_proxy", 0),
    ("grpc.so_reuseport", 0),
    # The client may dial before the server listens.
    ("grpc.initial_reconnect_backoff_ms", 100),
)

_Replier = Callable[[Iterator[bytes]], Iterator[bytes]]


def connect_grpc(place: Place) -> Contender:
    return (_Server if place.rank else _Client)(place.addresses[1])


def _chunks(tensors: list[Array]) -> list[memoryview]:
    views = [as_bytes(tensor).data for tensor in tensors]
    return [view[start : start + _CHUNK] for view in views for start in range(0, len(view), _CHUNK)]


class _Client(Contender):
    rank = 0

    def __init__(self, address: str) -> None:
        grpc = importlib.import_module("grpc")
        self._channel = grpc.insecure_channel(address, _OPTIONS)
        grpc.channel_ready_future(self._channel).result(_PATIENCE)
        self._outbox: queue.SimpleQueue[list[memoryview] | None] = queue.SimpleQueue()
        self._replies = self._channel.stream_stream("/bench/Exchange")(self._requests())

    def _requests(self) -> Iterator[bytes]:
        while chunks := self._outbox.get():
            yield from map(bytes, chunks)

    def exchange(self, outgoing: list[Array], incoming: list[Array]) -> Loop:
        sends, receives = _chunks(outgoing), _chunks(incoming)
        put, replies = self._outbox.put, self._replies

        def lead(count: int) -> list[float]:
            stamps = [perf_counter()]
            for _ in range(count):
                put(sends)
                for chunk in receives:
                    chunk[:] = next(replies)
                stamps.append(perf_counter())
            return stamps

        return lead

    def close(self) -> None:
        self._outbox.put(None)
        next(self._replies, None)
        self._channel.close()


class _Server(Contender):
    """Its loops run on the handler's thread, so that no message has to change threads."""

    rank = 1

    def __init__(self, address: str) -> None:
        grpc = importlib.import_module("grpc")
        self._repliers: queue.SimpleQueue[_Replier | None] = queue.SimpleQueue()
        self._finished: queue.SimpleQueue[None] = queue.SimpleQueue()
        methods = {"Exchange": grpc.stream_stream_rpc_method_handler(self._handle)}
        handlers = [grpc.method_handlers_generic_handler("bench", methods)]
        self._server = grpc.server(ThreadPoolExecutor(1), handlers, options=_OPTIONS)
        self._server.add_insecure_port(address)
        self._server.start()

    def _handle(self, requests: Iterator[bytes], context: object) -> Iterator[bytes]:
        while replier := self._repliers.get():
            yield from replier(requests)
            self._finished.put(None)
        # Stopping before the client has ended its side would fail its call.
        next(requests, None)
        self._finished.put(None)

    def exchange(self, outgoing: list[Array], incoming: list[Array]) -> Loop:
        sends, receives = _chunks(outgoing), _chunks(incoming)

        def follow(count: int) -> list[float]:
            def reply(requests: Iterator[bytes]) -> Iterator[bytes]:
                for _ in range(count):
                    for chunk in receives:
                        chunk[:] = next(requests)
                    yield from map(bytes, sends)

            self._repliers.put(reply)
            self._finished.get()
            return []

        return follow

    def close(self) -> None:
        self._repliers.put(None)
        self._finished.get()
        self._server.stop(_PATIENCE).wait()
