"""The handles that torch waits on."""

import contextlib
import datetime
import threading
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

import rdma_transport as rt
from rdma_transport.collectives import Call
from rdma_transport.torch._dynamo import untraced
from rdma_transport.torch._threads import Threads

# The last step of a collective, given the new arrays of its call.
Finish = Callable[[list[Any]], None]


def for_torch(error: BaseException) -> BaseException:
    """Programs written for Gloo catch RuntimeError."""
    if not isinstance(error, rt.TransportError):
        return error
    translated: BaseException = dist.DistBackendError(str(error))
    translated.__cause__ = error
    return translated


def seconds_of(timeout: datetime.timedelta | None) -> float | None:
    """torch writes "none given" as zero in some places, and as -1 ms in others."""
    seconds = timeout.total_seconds() if timeout else 0.0
    return seconds if seconds > 0 else None


def _new_future(tensors: list[Any]) -> Any:
    """It must be told the devices, or its callbacks do not wait for the streams that fill them."""
    return torch.futures.Future(devices=list({it.device for it in tensors if it.is_cuda}))


def _future_of(outcome: Callable[[], object], tensors: list[Any]) -> tuple[Any, Callable[[], None]]:
    """A future, and what ends it with the result or the exception of `outcome`.

    `set_exception` only stores the exception as a value, which DDP would read as tensors and
    crash. An exception from a `then` callback fails the future for C++ too.
    """
    trigger = _new_future(tensors)
    return trigger.then(lambda _: outcome()), lambda: trigger.set_result(None)


@untraced
class Work(dist.Work):  # type: ignore[misc]
    """One that has ended already, and the base of the others."""

    _error: BaseException | None = None
    _on_done: Callable[[], object] | None = None

    def __init__(self, tensors: list[Any]) -> None:
        dist.Work.__init__(self)
        self._tensors = tensors

    @staticmethod
    def failed(error: BaseException) -> "Work":
        work = Work([])
        work._error = for_torch(error)
        return work

    def wait(self, timeout: datetime.timedelta | None = None) -> bool:
        if self._error:
            raise self._error
        return True

    def is_completed(self) -> bool:
        return True

    def exception(self) -> BaseException | None:
        return self._error if self.is_completed() else None

    def is_success(self) -> bool:
        return self.exception() is None

    def result(self) -> list[Any]:
        self.wait()
        return self._tensors

    def get_future(self) -> Any:
        future, complete = _future_of(self.result, self._tensors)
        complete()
        return future

    def when_done(self, fn: Callable[[], object]) -> None:
        """Calls `fn()` once it has ended, and again as a wait returns. `fn` must not block."""
        fn()


@untraced
class TransferWork(Work):
    """A send or a receive. Its transfer holds the tensor in place, so it is dropped at the end."""

    def __init__(
        self,
        tensors: list[Any],
        transfer: rt.Transfer,
        write_back: Callable[[], None] | None,
        group: Any,
        rank: int | None,
    ) -> None:
        dist.Work.__init__(self)
        self._tensors = tensors
        self._transfer: rt.Transfer | None = transfer
        self._write_back = write_back
        self._group = group
        self._rank = rank

    def wait(self, timeout: datetime.timedelta | None = None) -> bool:
        """The group's time-out withdraws the transfer. One given here leaves it pending."""
        if transfer := self._transfer:
            try:
                if timeout and (seconds := seconds_of(timeout)):
                    transfer.wait(seconds)
                else:
                    rt.wait_all((transfer,), self._group._timeout)
            except rt.TransportError as error:
                if transfer.exception() is None:
                    raise for_torch(error) from error
                self._error = for_torch(error)
            else:
                if self._rank is None:
                    self._rank = self._group._members.names.index(transfer.peer)
                if write_back := self._write_back:
                    write_back()
            if self._on_done:
                self._on_done()
            self._transfer = self._write_back = transfer = None
        if self._error:
            raise self._error
        return True

    def is_completed(self) -> bool:
        if (transfer := self._transfer) and transfer.done():
            del transfer
            with contextlib.suppress(dist.DistBackendError):
                self.wait()
        return self._transfer is None

    def _source_rank(self) -> int | None:
        self.wait()
        return self._rank

    source_rank = _source_rank

    def get_future(self) -> Any:
        future, complete = _future_of(self.result, self._tensors)
        self._group._links.threads.start(complete)
        return future

    def when_done(self, fn: Callable[[], object]) -> None:
        if transfer := self._transfer:
            self._on_done = fn
            transfer.add_done_callback(lambda _: fn())
        else:
            fn()


@untraced
class CollectiveWork(Work):
    """A collective that has been started. No thread waits for it."""

    def __init__(
        self, tensors: list[Any], call: Call, finish: Finish | None, threads: Threads
    ) -> None:
        dist.Work.__init__(self)
        self._tensors = tensors
        self._call = call
        self._finish = finish
        self._threads = threads
        self._lock = threading.Lock()
        self._collected = False
        self._future: Any = None
        self._future_done: threading.Event | None = None
        if finish:
            # The last step is taken also if nobody waits.
            call.add_done_callback(lambda _: threads.start(self._collect))

    def _collect(self) -> None:
        """For a call that has ended."""
        with self._lock:
            if self._collected:
                return
            try:
                if error := self._call.exception():
                    self._error = for_torch(error)
                elif self._finish:
                    self._finish(self._call.wait())
            except Exception as failure:
                self._error = for_torch(failure)
            self._collected, self._finish = True, None
            if self._on_done:
                self._on_done()

    def _outcome(self) -> list[Any]:
        self._collect()
        if self._error:
            raise self._error
        return self._tensors

    def wait(self, timeout: datetime.timedelta | None = None) -> bool:
        """The call itself keeps to the group's time-out. One given here leaves it running."""
        try:
            self._call.wait(seconds_of(timeout))
        except rt.TransportError as error:
            if not self._call.done():
                raise for_torch(error) from error
        # Whoever has waited for the work finds its future complete.
        if self._future_done:
            self._future_done.wait()
        self._outcome()
        return True

    def is_completed(self) -> bool:
        if not self._call.done() or (self._future is not None and not self._future.done()):
            return False
        self._collect()
        return True

    def get_future(self) -> Any:
        with self._lock:
            if self._future is not None:
                return self._future
            future, complete = _future_of(self._outcome, self._tensors)
            done = threading.Event()
            future.add_done_callback(lambda _: done.set())
            self._future, self._future_done = future, done
        if self._call.done():
            complete()
        else:
            # The future's callbacks may wait for other futures, so they get a thread of their own.
            self._call.add_done_callback(lambda _: self._threads.start(complete))
        return future

    def when_done(self, fn: Callable[[], object]) -> None:
        self._on_done = fn
        self._call.add_done_callback(lambda _: fn())
