"""Runs one group's collectives in the order of their calls."""

import collections
import threading
from typing import Any

import rdma_transport as rt
from rdma_transport.collectives._call import Call
from rdma_transport.collectives._group import Group
from rdma_transport.torch._threads import Threads
from rdma_transport.torch._work import CollectiveWork, Work, for_torch


class Turns:
    def __init__(self, group: Group, threads: Threads) -> None:
        self._group = group
        self._threads = threads
        self._lock = threading.Lock()
        self._became_idle = threading.Condition(self._lock)
        self._running: Call | None = None
        self._waiting: collections.deque[CollectiveWork] = collections.deque()
        self._closed = False

    def take(
        self, name: str, timeout: float, blocking: bool, results: list[Any], *arguments: Any
    ) -> Work:
        """A blocking call with nothing ahead of it stays on the caller's thread."""
        with self._lock:
            if self._closed:
                raise for_torch(rt.TransferCancelledError("the process group has been destroyed"))
            call = Call(self._group, name, timeout, tracked=False)
            if self._running or not blocking:
                work = CollectiveWork(results, call, arguments)
                self._waiting.append(work)
                if not self._running:
                    self._start_next()
                return work
            self._running = call
        try:
            call.run(*arguments)
        except rt.TransportError as error:
            raise for_torch(error) from error
        finally:
            self._pass_on()
        return Work(results)

    def _start_next(self) -> None:
        work = self._waiting.popleft()
        self._running = work.call
        self._threads.start(lambda: self._run(work))

    def _run(self, work: CollectiveWork) -> None:
        work.run()
        self._pass_on()
        work.end()

    def _pass_on(self) -> None:
        with self._lock:
            self._running = None
            if self._waiting:
                self._start_next()
            elif self._closed:
                self._became_idle.notify_all()

    def close(self, timeout: float) -> None:
        """Lets the calls that were made finish, for so long, and then fails them everywhere."""
        with self._lock:
            self._closed = True
            try:
                self._became_idle.wait_for(lambda: not self._running, timeout)
            finally:
                for call in [self._running, *(work.call for work in self._waiting)]:
                    if call:
                        call.abandon(rt.TransferCancelledError("its process group was destroyed"))
