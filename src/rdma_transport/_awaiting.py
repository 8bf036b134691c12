"""Lets asyncio wait for a transfer."""

import asyncio
import contextlib
import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from rdma_transport._diagnosis import Diagnosis, Subject

if TYPE_CHECKING:
    from rdma_transport._core import Transfer


def _future_of_end(transfer: "Transfer") -> asyncio.Future[None]:
    loop = asyncio.get_running_loop()
    ended: asyncio.Future[None] = loop.create_future()

    def wake(_: object) -> None:
        # The loop may have been closed since.
        with contextlib.suppress(RuntimeError):
            loop.call_soon_threadsafe(ended.set_result, None)

    transfer.add_done_callback(wake)
    return ended


async def wait(
    transfer: "Transfer",
    diagnosis: Diagnosis,
    subject: Callable[[], Subject],
    timeout: float,
    stall_warning: float,
) -> Any:
    """As with `recv`, a time-out withdraws the transfer unless its payload is moving."""
    if transfer.done():
        return transfer.wait()
    ended = _future_of_end(transfer)
    waited = 0.0
    try:
        while not ended.done():
            until = min(max(stall_warning, 2 * waited), timeout)
            await asyncio.wait([ended], timeout=None if math.isinf(until) else until - waited)
            waited = until
            if not ended.done() and waited < timeout:
                diagnosis.warn([subject()], waited)
            elif not ended.done():
                error = diagnosis.timeout([subject()], timeout)
                if transfer.cancel():
                    raise error
                timeout = math.inf
    except asyncio.CancelledError:
        # The caller is about to reuse the memory, so a payload that is moving must end first.
        if not transfer.cancel():
            await asyncio.wait([ended])
        raise
    return transfer.wait()
