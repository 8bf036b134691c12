"""A synchronous parameter server over gRPC, written for speed alone.

Each worker keeps one bidirectional stream of raw bytes to each server, so there is no protobuf and
no call to set up. As in rdma_transport.ps, the servers have equal shares, which travel in pieces of
1 MiB, and use its optimizers. A piece is updated as soon as all its gradients are in, is serialized
once for all workers, and goes back while later pieces still come. It does nothing to survive a
failure, so it keeps no backups and takes no vote.
"""

import ctypes
import queue
import threading
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np

from rdma_transport import ps
from rdma_transport.bench import Array

_PIECE = (1 << 20) // 4
_PATIENCE = 120
_READ_AHEAD = 4
_OPTIONS = (
    ("grpc.enable_http_proxy", 0),
    ("grpc.so_reuseport", 0),
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_receive_message_length", -1),
)
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3


def _keep_freed_memory() -> None:
    """Otherwise glibc returns each message's pages to the kernel, and faults new ones in."""
    mallopt = ctypes.CDLL(None).mallopt
    mallopt(_M_MMAP_THRESHOLD, 32 << 20)
    mallopt(_M_TRIM_THRESHOLD, 1 << 30)


def _pieces(elements: int, server: int, servers: int) -> list[slice]:
    """Of the flattened model, whose elements are float32."""
    first, end = (elements * it // servers for it in (server, server + 1))
    return [slice(start, min(start + _PIECE, end)) for start in range(first, end, _PIECE)]


class Server:
    def __init__(
        self, addresses: list[str], index: int, workers: int, elements: int, optimizer: ps.Optimizer
    ) -> None:
        _keep_freed_memory()
        self._optimizer, self._blocks = optimizer, []
        for piece in _pieces(elements, index, len(addresses)):
            shape = 1 + len(optimizer.slots), piece.stop - piece.start
            params, *state = np.zeros(shape, np.float32)
            self._blocks.append((params, dict(zip(optimizer.slots, state, strict=True))))
        self._inboxes = [queue.Queue[bytes | None](_READ_AHEAD) for _ in range(workers)]
        self._outboxes = [queue.SimpleQueue[bytes | None]() for _ in range(workers)]
        methods = {"Train": grpc.stream_stream_rpc_method_handler(self._handle)}
        handlers = [grpc.method_handlers_generic_handler("ps", methods)]
        self._server = grpc.server(ThreadPoolExecutor(workers), handlers, options=_OPTIONS)
        self._server.add_insecure_port(addresses[index])
        self._server.start()

    def _handle(self, requests: Iterator[bytes], context: object) -> Iterator[bytes]:
        rank = int(next(requests))

        def read() -> None:
            for request in requests:
                self._inboxes[rank].put(request)
            self._inboxes[rank].put(None)

        threading.Thread(target=read, daemon=True).start()
        return iter(self._outboxes[rank].get, None)

    def serve(self) -> None:
        scratch = np.empty(_PIECE, np.float32)
        step = 0
        while self._step(step, scratch):
            step += 1
        for outbox in self._outboxes:
            outbox.put(None)
        self._server.stop(_PATIENCE).wait()

    def _step(self, step: int, scratch: Array) -> bool:
        for params, state in self._blocks:
            messages = [inbox.get() for inbox in self._inboxes]
            if None in messages:
                return False
            mean = scratch[: len(params)]
            first, *others = (np.frombuffer(it, np.float32) for it in messages)
            for other in others:
                first = np.add(first, other, out=mean)
            np.divide(first, len(messages), out=mean)
            self._optimizer.update("model", step, params, mean, state)
            reply = params.tobytes()
            for outbox in self._outboxes:
                outbox.put(reply)
        return True


class Worker:
    """It cuts the gradients' arrays into pieces once, so every step must use the same arrays."""

    def __init__(self, addresses: list[str], rank: int, grads: Mapping[str, Array]) -> None:
        _keep_freed_memory()
        flat = [it.reshape(-1) for it in grads.values()]
        *starts, elements = np.cumsum([0, *map(len, flat)])
        self._flat = np.zeros(elements, np.float32)
        self._params = dict(zip(grads, np.split(self._flat, starts[1:]), strict=True))

        def parts_of(piece: slice) -> list[Array]:
            return [
                tensor[max(0, piece.start - start) : piece.stop - start]
                for tensor, start in zip(flat, starts, strict=True)
                if piece.start - len(tensor) < start < piece.stop
            ]

        self._pieces = [_pieces(elements, it, len(addresses)) for it in range(len(addresses))]
        self._sources = [list(map(parts_of, pieces)) for pieces in self._pieces]
        self._readers = ThreadPoolExecutor(len(addresses))
        self._outboxes = [queue.SimpleQueue[list[list[Array]] | None]() for _ in addresses]
        self._channels = [grpc.insecure_channel(address, _OPTIONS) for address in addresses]
        self._streams = []
        for channel, outbox in zip(self._channels, self._outboxes, strict=True):
            grpc.channel_ready_future(channel).result(_PATIENCE)
            self._streams.append(channel.stream_stream("/ps/Train")(self._requests(rank, outbox)))

    @staticmethod
    def _requests(
        rank: int, outbox: queue.SimpleQueue[list[list[Array]] | None]
    ) -> Iterator[bytes]:
        yield str(rank).encode()
        for sources in iter(outbox.get, None):
            yield from map(b"".join, sources)

    def _pull(self, server: int) -> None:
        for piece in self._pieces[server]:
            self._flat[piece] = np.frombuffer(next(self._streams[server]), np.float32)

    def step(self) -> dict[str, Array]:
        for outbox, sources in zip(self._outboxes, self._sources, strict=True):
            outbox.put(sources)
        list(self._readers.map(self._pull, range(len(self._streams))))
        return self._params

    def close(self) -> None:
        for outbox in self._outboxes:
            outbox.put(None)
        for stream, channel in zip(self._streams, self._channels, strict=True):
            next(stream, None)
            channel.close()
