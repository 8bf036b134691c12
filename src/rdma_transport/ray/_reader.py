"""Connects to objects' sources, and fetches from them."""

import math
import threading
import time
from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, Future, wait
from typing import Any

import torch

import rdma_transport as rt
from rdma_transport.ray._source import Location

# A source listens before anyone has its address, so only a frozen or cut off one takes this long.
_CONNECT_TIME = 15.0


class Connections:
    """One link to each source, made in the background so that a reader can give up on it."""

    def __init__(self, endpoint: rt.Endpoint) -> None:
        self.endpoint = endpoint
        self._lock = threading.Lock()
        self._by_address: dict[str, Future[str]] = {}

    def to(self, address: str) -> Future[str]:
        """The source's name as a guest."""
        with self._lock:
            known = self._by_address.get(address)
            if known and not self._ended([known]):
                return known
            ended = self._ended(list(self._by_address.values()))
            self._by_address = {at: it for at, it in self._by_address.items() if it not in ended}
            connection = self._by_address[address] = Future[str]()
        threading.Thread(
            target=self._connect, args=(address, connection), name="rt-ray-connect", daemon=True
        ).start()
        return connection

    def _ended(self, connections: list[Future[str]]) -> set[Future[str]]:
        done = [it for it in connections if it.done()]
        linked = set(self.endpoint.guests)
        return {it for it in done if it.exception() or it.result() not in linked}

    def _connect(self, address: str, connection: Future[str]) -> None:
        try:
            connection.set_result(self.endpoint.connect(address, _CONNECT_TIME))
        except Exception as error:
            connection.set_exception(error)


class Fetch:
    """One read of an object. Only `abort` may be called from another thread.

    `out` is written only during `wait`, because Ray drops the fetches of a `ray.get` that fails.
    """

    def __init__(
        self, connections: Connections, object_id: str, location: Location, out: rt.Tree | None
    ) -> None:
        self._subject = f"Ray object {object_id} from {location.source}"
        self._step = location.step
        self._connection = connections.to(location.address)
        self._ifetch: Callable[[str], rt.Transfer] = lambda source: connections.endpoint.ifetch(
            location.key, source, newer_than=location.step - 1, out=out, framework="torch"
        )
        self._lock = threading.Lock()
        self._aborted = Future[None]()
        self._transfer: rt.Transfer | None = None
        if out is None and self._connection.done() and not self._connection.exception():
            self._start()

    def wait(self, timeout: float) -> list[torch.Tensor]:
        """Raises `TimeoutError` only for `timeout`, since Ray takes any for its own."""
        deadline = time.monotonic() + timeout
        transfer = self._transfer or self._start_once_connected(timeout)
        try:
            tensors: list[torch.Tensor] = transfer.wait(max(0, deadline - time.monotonic()))
        except (rt.PeerLostError, rt.TransferCancelledError) as error:
            raise self._failure(type(error), error) from None
        except rt.TensorMismatchError as error:
            # Ray has checked `out` against this object, so its key holds another by now.
            raise self._failure(rt.TransferCancelledError, "it has been freed") from error
        except BaseException:
            transfer.cancel()
            raise
        if transfer.step != self._step:
            raise self._failure(rt.TransferCancelledError, "it has been freed")
        return tensors

    def abort(self) -> None:
        with self._lock:
            if not self._aborted.done():
                self._aborted.set_result(None)
        if self._transfer:
            self._transfer.cancel()

    def _start_once_connected(self, timeout: float) -> rt.Transfer:
        either: list[Future[Any]] = [self._connection, self._aborted]
        if not wait(either, None if math.isinf(timeout) else timeout, FIRST_COMPLETED).done:
            raise self._failure(rt.TransferTimeoutError, "the source has not answered")
        return self._start()

    def _start(self) -> rt.Transfer:
        with self._lock:
            if self._aborted.done():
                raise self._failure(rt.TransferCancelledError, "Ray has aborted the transfer")
            if error := self._connection.exception():
                kind = rt.ConfigError if isinstance(error, rt.ConfigError) else rt.PeerLostError
                raise self._failure(kind, error)
            try:
                self._transfer = self._ifetch(self._connection.result())
            except rt.PeerLostError as lost:
                raise self._failure(rt.PeerLostError, lost) from None
            return self._transfer

    def _failure(self, kind: type[rt.TransportError], cause: object) -> rt.TransportError:
        return kind(f"cannot fetch {self._subject}: {cause}")
