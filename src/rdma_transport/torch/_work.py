"""The handles that torch waits on."""

import contextlib
import datetime
import threading
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

import rdma_transport as rt
from rdma_transport.collectives._call import Call
from rdma_transport.collectives._staging import WriteBack
from rdma_transport.torch._cuda import devices_of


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


def _future_of(outcome: Callable[[], object], tensors: list[Any]) -> tuple[Any, Callable[[], None]]:
    """A future, and what ends it with the result or the exception of `outcome`.

    `set_exception` only stores the exception as a value, which DDP would read as tensors and
    crash. An exception from a `then` callback fails the future for C++ too.
    """
    trigger = torch.futures.Future(devices=devices_of(tensors))
    return trigger.then(lambda _: outcome()), lambda: trigger.set_result(None)


class Work(dist.Work):  # type: ignore[misc]
    """One that has succeeded already, and the base of the others."""

    _error: BaseException | None = None

    def __init__(self, tensors: list[Any]) -> None:
        dist.Work.__init__(self)
        self._tensors = tensors

    def wait(self, timeout: datetime.timedelta | None = None) -> bool:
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
        future = torch.futures.Future(devices=devices_of(self._tensors))
        future.set_result(self._tensors)
        return future


class TransferWork(Work):
    """A send or a receive. Its transfer holds the tensor in place, so it is dropped at the end."""

    _peer: str | None = None

    def __init__(
        self, tensors: list[Any], transfer: rt.Transfer, write_back: WriteBack | None, group: Any
    ) -> None:
        dist.Work.__init__(self)
        self._tensors = tensors
        self._transfer: rt.Transfer | None = transfer
        self._write_back = write_back
        self._group = group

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
                if write_back := self._write_back:
                    write_back()
            self._peer = transfer.peer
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

    def _source_rank(self) -> int:
        self.wait()
        return int(self._group._members.names.index(self._peer))

    source_rank = _source_rank

    def get_future(self) -> Any:
        future, complete = _future_of(self.result, self._tensors)
        self._group._links.threads.start(complete)
        return future


class CollectiveWork(Work):
    """A collective that waits its turn, and runs on another thread."""

    def __init__(self, tensors: list[Any], call: Call, arguments: tuple[Any, ...]) -> None:
        super().__init__(tensors)
        self.call = call
        self._arguments = arguments
        self._lock = threading.Lock()
        self._ended = threading.Event()
        self._future: Any = None
        self._complete: Callable[[], None] | None = None

    def run(self) -> None:
        try:
            self.call.run(*self._arguments)
        except BaseException as error:
            self._error = for_torch(error)
        self._arguments = ()

    def end(self) -> None:
        """Runs the future's callbacks, which may start collectives and wait for them."""
        with self._lock:
            complete, self._complete = self._complete, None
            if not complete:
                self._ended.set()
        if complete:
            complete()

    def _outcome(self) -> list[Any]:
        if self._error:
            raise self._error
        return self._tensors

    def wait(self, timeout: datetime.timedelta | None = None) -> bool:
        """The call itself keeps to the group's time-out. One given here leaves it running."""
        seconds = seconds_of(timeout)
        if not self._ended.wait(seconds):
            raise dist.DistBackendError(f"the wait for {self.call} timed out after {seconds:g} s")
        self._outcome()
        return True

    def is_completed(self) -> bool:
        return self._ended.is_set() or (self._future is not None and self._future.done())

    def get_future(self) -> Any:
        with self._lock:
            if self._future is None:
                self._future, complete = _future_of(self._outcome, self._tensors)
                ended = self._ended
                if ended.is_set():
                    complete()
                else:
                    # So that whoever has waited for the work finds its future complete.
                    self._future.add_done_callback(lambda _: ended.set())
                    self._complete = complete
            return self._future
