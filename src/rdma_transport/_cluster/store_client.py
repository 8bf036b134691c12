"""Reads and writes JSON in a key-value store, whose calls may block for as long as they like."""

import asyncio
import contextlib
import functools
import json
import queue
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any, Protocol, TypeVar

from rdma_transport._cluster.control import ControlMessage, Garbled, decode

_SLICE = 0.02
# Without `check`, a `get` that is this much slower than usual is held to await an absent key.
SLOWEST_GET = 0.5

_Result = TypeVar("_Result")


class Store(Protocol):
    def set(self, key: str, value: Any, /) -> object: ...
    def get(self, key: str, /) -> Any: ...


def poll_delays() -> Iterator[float]:
    delay = 0.005
    while True:
        yield delay
        delay = min(1.5 * delay, 0.25)


class CallThread:
    """Makes blocking calls in turn, on a daemon thread, since nothing can interrupt them."""

    def __init__(self) -> None:
        self._calls: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._run, name="rdma_transport store", daemon=True)
        self._thread.start()

    def _run(self) -> None:
        for call in iter(self._calls.get, None):
            call()

    def submit(self, function: Callable[[], _Result]) -> asyncio.Future[_Result]:
        loop = asyncio.get_running_loop()
        future: asyncio.Future[_Result] = loop.create_future()

        def call() -> None:
            try:
                deliver = functools.partial(future.set_result, function())
            except BaseException as error:
                deliver = functools.partial(future.set_exception, error)
            # The loop has closed if the check-in has given up.
            with contextlib.suppress(RuntimeError):
                loop.call_soon_threadsafe(lambda: future.done() or deliver())

        self._calls.put(call)
        return future

    def close(self, seconds: float = 0) -> None:
        """The thread ends after the calls that it has. Waits so long for that."""
        self._calls.put(None)
        self._thread.join(seconds)


def _decode(value: object) -> ControlMessage | None:
    if not isinstance(value, str | bytes | bytearray | None):
        raise Garbled(f"its get returned {value!r:.40}, which is neither bytes nor text")
    if not value:
        return None
    return decode(value.encode() if isinstance(value, str) else bytes(value))


class StoreClient:
    """The keys of a store that start with `prefix`."""

    def __init__(self, store: Store, prefix: str) -> None:
        self._store: Any = store
        self._prefix = prefix
        self._thread = CallThread()
        # For `get_if_set`, whose read may block for ever.
        self._spare: CallThread | None = None
        # The reads of `get_if_set` that are still blocked, by key. Each holds a thread.
        self._blocked: dict[str, asyncio.Future[Any]] = {}

    def close(self, seconds: float = 0) -> None:
        for read in self._blocked.values():
            # Its error, if it has one, is of no interest.
            if not read.cancel():
                read.exception()
        self._blocked.clear()
        if self._spare:
            self._spare.close()
        self._thread.close(seconds)

    def duplicate(self) -> "StoreClient":
        """One with a thread of its own, which a blocked `get` of this one does not hold up."""
        return StoreClient(self._store, self._prefix)

    async def set(self, key: str, value: object) -> None:
        encoded = json.dumps(value).encode()
        await self._thread.submit(lambda: self._store.set(self._prefix + key, encoded))

    def _get(self, key: str) -> Any:
        if hasattr(self._store, "check") and not self._store.check([key]):
            return None
        try:
            return self._store.get(key)
        except (LookupError, TimeoutError):
            return None

    async def get(self, key: str) -> ControlMessage | None:
        """For an absent key this returns None, or waits for it if the store's `get` does."""
        return _decode(await self._thread.submit(lambda: self._get(self._prefix + key)))

    async def wait_for(self, key: str) -> ControlMessage:
        delays = poll_delays()
        while (value := await self.get(key)) is None:
            await asyncio.sleep(next(delays))
        return value

    async def get_if_set(self, key: str) -> ControlMessage | None:
        """None for an absent key, even if `get` blocks. A slow `get` must not pass for that."""
        if hasattr(self._store, "check"):
            return await self.get(key)
        if key not in self._blocked:
            self._spare = self._spare or CallThread()
            self._blocked[key] = self._spare.submit(lambda: self._get(self._prefix + key))
            await self._await_unless_blocked(key)
            if not self._blocked[key].done():
                self._spare.close()
                self._spare = None
        return _decode(self._blocked.pop(key).result()) if self._blocked[key].done() else None

    async def _await_unless_blocked(self, key: str) -> None:
        read = self._blocked[key]
        if (await asyncio.wait([read], timeout=_SLICE))[0]:
            return
        started = time.monotonic()
        await self.set(f"probe/{key}", {"probe": True})
        await self.get(f"probe/{key}")
        # Slices are counted, so that a pause of this whole process uses up only one.
        for _ in range(round((time.monotonic() - started + SLOWEST_GET) / _SLICE)):
            if (await asyncio.wait([read], timeout=_SLICE))[0]:
                return
