"""Calls a process at whichever of its addresses answers."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Sequence
from typing import TypeVar

from rdma_transport._addresses import Address
from rdma_transport._cluster.acceptor import CALL_FAILURES
from rdma_transport._cluster.control import BootstrapSocket, connect_to_each
from rdma_transport._cluster.handshake import Refusal

# Between one call and the next.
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
