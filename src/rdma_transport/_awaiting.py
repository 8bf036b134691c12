"""Lets asyncio wait for a transfer."""

import asyncio
import contextlib
import math
import sys
from collections.abc import Callable
from types import FrameType
from typing import TYPE_CHECKING, Any

from rdma_transport._diagnosis import Diagnosis

if TYPE_CHECKING:
    from rdma_transport._core import Transfer

Callback = Callable[["Transfer"], object]

# Between two looks at whether the peer of a cancelled payload still answers.
_PROBE_INTERVAL = 0.1


def loop_of_callback(callback: Callback) -> asyncio.AbstractEventLoop | None:
    """`asyncio.wait` takes a transfer for a future, and its callback must run on its own loop."""
    from_asyncio = getattr(callback, "__module__", None) == asyncio.wait.__module__
    return asyncio.get_running_loop() if from_asyncio else None


def wake(loop: asyncio.AbstractEventLoop, waker: Callback, transfer: "Transfer") -> None:
    # The loop may have been closed since.
    with contextlib.suppress(RuntimeError):
        loop.call_soon_threadsafe(waker, transfer)


async def _ends_within(transfer: "Transfer", seconds: float) -> bool:
    if transfer._has_ended():
        return True
    loop = asyncio.get_running_loop()
    woken: asyncio.Future[None] = loop.create_future()

    def resume(_: object) -> None:
        if not woken.done():
            woken.set_result(None)

    transfer._add_waker(loop, resume)
    timer = None if math.isinf(seconds) else loop.call_later(seconds, resume, None)
    try:
        await woken
    finally:
        transfer.remove_done_callback(resume)
        if timer:
            timer.cancel()
    return transfer._has_ended()


async def _withdraw(transfer: "Transfer") -> None:
    """The caller is about to reuse the memory, so a payload that is moving must end first."""
    transfer._urge_end()
    while not await _ends_within(transfer, _PROBE_INTERVAL):
        transfer._urge_end()


async def _finish(
    transfer: "Transfer", diagnosis: Diagnosis, timeout: float, stall_warning: float
) -> None:
    waited, until = 0.0, min(stall_warning, timeout)
    while not await _ends_within(transfer, until - waited):
        if until >= timeout:
            error = diagnosis.timeout([transfer._subject()], timeout)
            transfer._mark_overdue()
            await _withdraw(transfer)
            if transfer._was_cancelled():
                raise error
            return
        diagnosis.warn([transfer._subject()], until)
        waited, until = until, min(2 * until, timeout)


def _gathering_task(transfer: "Transfer", awaiter: FrameType) -> asyncio.Task[Any] | None:
    """The current task, if asyncio made it for this transfer and keeps it from the program.

    There is no public way to ask. If asyncio's private marks change, the answer is None.
    """
    if awaiter.f_code.co_name != "_wrap_awaitable":
        return None
    task = asyncio.current_task()
    is_internal = not getattr(task, "_log_destroy_pending", True)
    return task if is_internal and awaiter.f_locals.get("awaitable") is transfer else None


def _hand_over_when_gathered(transfer: "Transfer", task: asyncio.Task[Any]) -> Any:
    """Returns the task's result, which stays the transfer's until `gather` asks the task for it.

    A cancelled `gather` drops its results, but first calls `cancel` on the finished tasks too.
    """
    value = transfer._peek()
    withdrawn = False

    def result() -> Any:
        if not withdrawn:
            transfer._hand_over()
        return value

    def cancel(msg: object = None) -> bool:
        nonlocal withdrawn
        withdrawn = True
        transfer._withdraw()
        return True

    task.result, task.cancel = result, cancel  # type: ignore[method-assign]
    return value


async def wait(
    transfer: "Transfer", diagnosis: Diagnosis, timeout: float, stall_warning: float
) -> Any:
    """As with `recv`, any exception withdraws the transfer, and loses no tensor."""
    try:
        try:
            await _finish(transfer, diagnosis, timeout, stall_warning)
        except asyncio.CancelledError:
            await _withdraw(transfer)
            raise
        if task := _gathering_task(transfer, sys._getframe(1)):
            return _hand_over_when_gathered(transfer, task)
        return transfer.wait()
    except BaseException:
        transfer._withdraw()
        raise
