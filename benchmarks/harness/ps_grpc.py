"""A synchronous parameter server over gRPC, written for speed alone.

Each worker keeps one bidirectional stream of raw bytes to each server, so there is no protobuf and
no call to set up. Tensors are split and packed as in rdma_transport.ps. A piece is updated as soon
as all its gradients are in, is serialized once for all workers, and goes back while later pieces
still come. It does nothing to survive a failure, so it keeps no backups and takes no vote.
"""

import ctypes
import queue
import threading
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np

from rdma_transport import ps
from rdma_transport.ps._gradients import Gradients
from rdma_transport.ps._layout import Array
from rdma_transport.ps._replica import Replica, describe
from rdma_transport.ps._schema import Schema
from rdma_transport.ps._share import Share, Step

_METHOD = "/ps/Train"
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


class _ShareWithoutBackups(Share):
    def _divide_spare_memory(self, copies: float) -> None:
        pass


class Server:
    def __init__(
        self,
        address: str,
        schema: Schema,
        index: int,
        servers: int,
        workers: int,
        optimizer: ps.Optimizer,
    ) -> None:
        _keep_freed_memory()
        self._share = _ShareWithoutBackups(schema, index, servers, optimizer)
        for params in self._share.params.values():
            params[:] = 0
        self._inboxes = [queue.Queue[bytes | None](_READ_AHEAD) for _ in range(workers)]
        self._outboxes = [queue.SimpleQueue[bytes | None]() for _ in range(workers)]
        methods = {"Train": grpc.stream_stream_rpc_method_handler(self._handle)}
        handlers = [grpc.method_handlers_generic_handler("ps", methods)]
        self._server = grpc.server(ThreadPoolExecutor(workers), handlers, options=_OPTIONS)
        self._server.add_insecure_port(address)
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
        scratch = np.empty(max(it.piece.size for it in self._share.portions), np.uint8)
        step = 0
        while self._step(step, scratch):
            step += 1
        for outbox in self._outboxes:
            outbox.put(None)
        self._server.stop(_PATIENCE).wait()

    def _step(self, step: int, scratch: Array) -> bool:
        for portion in self._share.portions:
            messages = [inbox.get() for inbox in self._inboxes]
            if None in messages:
                return False
            mean = portion.piece.within(scratch, 0)
            first, *others = (np.frombuffer(it, mean.dtype) for it in messages)
            for other in others:
                first = np.add(first, other, out=mean)
            np.divide(first, len(messages), out=mean)
            self._share.update(portion, mean, Step(step, self._share.names.model, {}))
            reply = portion.params.tobytes()
            for outbox in self._outboxes:
                outbox.put(reply)
        self._share.updates = dict.fromkeys(self._share.updates, step + 1)
        return True


class Worker:
    def __init__(self, addresses: list[str], rank: int, params: Mapping[str, Array]) -> None:
        _keep_freed_memory()
        self._replica = Replica(describe(params, _PATIENCE)[0], params, len(addresses))
        self._readers = ThreadPoolExecutor(len(addresses))
        self._outboxes = [queue.SimpleQueue[list[Array] | None]() for _ in addresses]
        self._channels = [grpc.insecure_channel(address, _OPTIONS) for address in addresses]
        self._streams = []
        for channel, outbox in zip(self._channels, self._outboxes, strict=True):
            grpc.channel_ready_future(channel).result(_PATIENCE)
            self._streams.append(channel.stream_stream(_METHOD)(self._requests(rank, outbox)))

    @staticmethod
    def _requests(rank: int, outbox: queue.SimpleQueue[list[Array] | None]) -> Iterator[bytes]:
        yield str(rank).encode()
        for sources in iter(outbox.get, None):
            for source in sources:
                yield source.tobytes()

    def _pull(self, server: int) -> None:
        for piece in self._replica.pieces_of(self._replica.names.model):
            if piece.server == server:
                target = self._replica.targets[piece.index]
                target[:] = np.frombuffer(next(self._streams[server]), target.dtype)

    def step(self, grads: Mapping[str, Array]) -> dict[str, Array]:
        sources = list(Gradients(self._replica, grads).pieces())
        for server, outbox in enumerate(self._outboxes):
            outbox.put([source for piece, source in sources if piece.server == server])
        list(self._readers.map(self._pull, range(len(self._streams))))
        return self._replica.params

    def close(self) -> None:
        for outbox in self._outboxes:
            outbox.put(None)
        for stream, channel in zip(self._streams, self._channels, strict=True):
            next(stream, None)
            channel.close()
