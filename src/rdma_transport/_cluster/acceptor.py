"""Accepts calls on a listening socket, and serves each apart, so that none holds up another."""

import asyncio
import contextlib
import contextvars
import selectors
import socket
import threading
from collections.abc import Awaitable, Callable, Coroutine
from concurrent.futures import Future, wait
from typing import Any, Self, TypeVar

from rdma_transport._cluster.control import BootstrapSocket
from rdma_transport._cluster.handshake import Refusal
from rdma_transport._errors import TransportError, logger, warn_once
from rdma_transport._settings import Settings

# Beyond this, the oldest caller that has not shaken hands makes way.
MOST_STRANGERS = 256
# Callers choose what they are refused for, and must not be able to fill the log.
MOST_COMPLAINTS = 8
CALL_FAILURES = (OSError, Refusal, TransportError)

_Result = TypeVar("_Result")


def handshake_time(settings: Settings) -> float:
    return min(max(settings.peer_timeout, 10), 600)


def new_loop() -> asyncio.AbstractEventLoop:
    # An epoll object would be shared with forked children, which could then disturb it.
    return asyncio.SelectorEventLoop(selectors.PollSelector())


def run_and_close(loop: asyncio.AbstractEventLoop, work: Awaitable[object]) -> None:
    with contextlib.closing(loop):
        loop.run_until_complete(asyncio.wait([asyncio.ensure_future(work, loop=loop)]))
        loop.run_until_complete(loop.shutdown_asyncgens())


def run_to_end(work: Coroutine[Any, Any, _Result]) -> _Result:
    """On another thread, since this one may have a loop running already, as in Jupyter."""
    ended: Future[asyncio.Task[_Result]] = Future()
    interrupted = False

    async def cancel_if_interrupted(task: asyncio.Task[_Result]) -> None:
        while not (interrupted or task.done()):
            await asyncio.wait([task], timeout=0.02)
        task.cancel()
        await asyncio.wait([task])

    def run() -> None:
        if not ended.set_running_or_notify_cancel():
            return
        try:
            loop = new_loop()
            task = loop.create_task(work)
            run_and_close(loop, cancel_if_interrupted(task))
            ended.set_result(task)
        except BaseException as error:
            ended.set_exception(error)

    context = contextvars.copy_context()
    try:
        threading.Thread(
            target=context.run, args=[run], name="rdma_transport check-in", daemon=True
        ).start()
        while not wait([ended], 0.1).done:
            pass
    except BaseException:
        interrupted = True
        if not ended.cancel():
            wait([ended])
        work.close()
        raise
    return ended.result().result()


class Acceptor:
    def __init__(
        self,
        listener: socket.socket,
        name: str,
        serve: Callable[[BootstrapSocket], Awaitable[None]],
    ) -> None:
        self._listener = listener
        self._name = name
        self._serve = serve
        self._calls: dict[BootstrapSocket, asyncio.Task[None]] = {}
        # The calls that had not shaken hands when the latest came, oldest first.
        self._strangers: list[BootstrapSocket] = []
        self._complaints: set[str] = set()
        self.last_refusal = ""

    async def __aenter__(self) -> Self:
        self._accepting = asyncio.ensure_future(self._accept())
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.finish(0)

    async def finish(self, seconds: float) -> None:
        """Stops answering, and gives the callers that have shaken hands a while to be served."""
        self._accepting.cancel()
        if trusted := [call for sock, call in self._calls.items() if sock.trusted]:
            await asyncio.wait(trusted, timeout=seconds)
        for call in self._calls.values():
            call.cancel()
        await asyncio.wait([self._accepting, *self._calls.values()])

    async def _accept(self) -> None:
        loop = asyncio.get_running_loop()
        readable = asyncio.Event()
        try:
            while True:
                loop.add_reader(self._listener, readable.set)
                await readable.wait()
                readable.clear()
                try:
                    self._take(BootstrapSocket(self._listener.accept()[0]))
                except (BlockingIOError, ConnectionError):
                    pass
                except OSError as error:
                    warn_once(("accept", error.errno), "%s cannot answer: %s", self._name, error)
                    loop.remove_reader(self._listener)
                    await asyncio.sleep(0.25)
        finally:
            loop.remove_reader(self._listener)

    def _take(self, sock: BootstrapSocket) -> None:
        strangers = [it for it in self._strangers if not it.trusted and it in self._calls]
        for oldest in strangers[:-MOST_STRANGERS]:
            self._calls[oldest].cancel()
        self._strangers = [*strangers[-MOST_STRANGERS:], sock]

        def hang_up(_: object) -> None:
            del self._calls[sock]
            sock.socket.close()

        self._calls[sock] = asyncio.ensure_future(self._answer(sock))
        self._calls[sock].add_done_callback(hang_up)

    async def _answer(self, sock: BootstrapSocket) -> None:
        try:
            if sock.socket.family != socket.AF_UNIX:
                sock.introduce()
            await self._serve(sock)
        except CALL_FAILURES as error:
            if isinstance(error, Refusal) and error.cause in ("secret", "config"):
                self._complain(sock, str(error))
            else:
                logger.debug("%s dropped a call: %r", self._name, error)

    def _complain(self, sock: BootstrapSocket, reason: str) -> None:
        self.last_refusal = f"a call from {sock.there.host} was refused: {reason}"
        if reason not in self._complaints and len(self._complaints) < MOST_COMPLAINTS:
            self._complaints.add(reason)
            logger.warning("%s refused a call from %s: %s", self._name, sock.there.host, reason)
