"""The thread on which links are made, and what making one takes wherever the peer was found."""

import abc
import asyncio
import contextlib
import socket
import threading
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, TypeVar

from rdma_transport import _core
from rdma_transport._addresses import Address
from rdma_transport._cluster import links
from rdma_transport._cluster.acceptor import (
    CALL_FAILURES,
    Acceptor,
    handshake_time,
    new_loop,
    run_and_close,
)
from rdma_transport._cluster.control import BootstrapSocket, connect_to_each
from rdma_transport._cluster.handshake import Handshake, Introduction, Refusal
from rdma_transport._cluster.keys import Keys
from rdma_transport._errors import logger
from rdma_transport._settings import Settings

FIRST_DELAY = 0.005
LONGEST_DELAY = 0.25
# How long an attempt waits for an address that neither accepts nor refuses.
CONNECT_TIME = 5.0

_Result = TypeVar("_Result")


async def call_each_address(
    addresses: Sequence[Address],
    call: Callable[[BootstrapSocket], Awaitable[_Result]],
    failures: list[str],
    *,
    past_strangers: bool,
) -> _Result | None:
    """None if `failures` tells of them all. Raises a refusal, or TimeoutError on silence."""
    async with contextlib.aclosing(connect_to_each(addresses, failures)) as socks:
        while True:
            # In Python 3.11, wait_for swallows a cancellation that comes just as its future ends.
            async with asyncio.timeout(CONNECT_TIME):
                sock = await anext(socks, None)
            if sock is None:
                return None
            try:
                with sock:
                    return await call(sock)
            except CALL_FAILURES as error:
                final = isinstance(error, Refusal) and not (
                    past_strangers and error.cause == "stranger"
                )
                if final:
                    raise
                failures.append(f"{sock.there}: {str(error) or 'no answer'}")


class Linker(abc.ABC):
    """A subclass starts the thread, once it is ready for calls and notices."""

    def __init__(
        self, engine: _core.Engine, listener: socket.socket | None, settings: Settings, keys: Keys
    ) -> None:
        self.engine = engine
        self._settings = settings
        self._handshake = Handshake(keys)
        self._me = Introduction.new(engine.members.name, settings)
        self._handshake_time = handshake_time(settings)
        self._linking_time = self._handshake_time + links.MOST_ATTEMPTS * links.probe_time(settings)
        self._tasks: set[asyncio.Task[Any]] = set()
        self._loop = new_loop()
        self._stopping = asyncio.Event()
        self._thread = threading.Thread(
            target=lambda: run_and_close(self._loop, self._serve(listener)),
            name="rdma_transport links",
            daemon=True,
        )

    def _start_thread(self) -> None:
        try:
            self._thread.start()
        except RuntimeError:
            self._loop.close()
            raise

    def stop(self) -> None:
        self._loop.call_soon_threadsafe(self._stopping.set)
        if self._thread is not threading.current_thread():
            self._thread.join()

    def read_notices(self) -> None:
        while notice := self.engine.next_notice():
            kind, rank, text = notice
            name = self.engine.members.names[rank]
            if kind == "wanted":
                self._want(rank)
            elif kind == "reopening":
                self._await_successor(rank)
            elif kind == "warning":
                logger.warning("%s, with %s: %s", self._me.name, name, text)
            elif self._lose(rank, text):
                log = logger.warning if kind == "lost" else logger.info
                log("%s lost %s: %s", self._me.name, name, text)

    @abc.abstractmethod
    async def _answer(self, sock: BootstrapSocket) -> None: ...

    @abc.abstractmethod
    def _want(self, rank: int) -> None: ...

    @abc.abstractmethod
    def _lose(self, rank: int, reason: str) -> bool:
        """Whether that is news."""

    def _await_successor(self, rank: int) -> None:
        """Only members at fixed addresses count their endpoints, and so can reopen."""
        raise NotImplementedError

    async def _serve(self, listener: socket.socket | None) -> None:
        self._loop.add_reader(self.engine.notice_descriptor, self.read_notices)
        async with contextlib.AsyncExitStack() as serving:
            if listener:
                serving.enter_context(listener)
                await serving.enter_async_context(Acceptor(listener, self._me.name, self._answer))
            await self._stopping.wait()
            for task in self._tasks:
                task.cancel()
        self._loop.remove_reader(self.engine.notice_descriptor)
        await asyncio.gather(*self._tasks, return_exceptions=True)

    def _cancel_on_stop(self, task: asyncio.Task[Any]) -> None:
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        if self._stopping.is_set():
            task.cancel()

    async def _negotiate(
        self, sock: BootstrapSocket, peer: Introduction, calling: bool
    ) -> tuple[str, _core.Lane]:
        return await links.Negotiation(
            self.engine, sock, self._settings, self._me, peer, calling
        ).run()
