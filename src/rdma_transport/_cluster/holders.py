"""Asks whether the process that holds a rank is alive, before another may take its place."""

import asyncio
import contextlib
import functools
from collections.abc import Sequence

from rdma_transport import _core
from rdma_transport._addresses import Address
from rdma_transport._cluster.control import BootstrapSocket, ControlMessage
from rdma_transport._cluster.dialling import LONGEST_DELAY, call_each_address
from rdma_transport._cluster.handshake import Refusal, expect, refuse

# How long to wait for a holder where something else has shown, or will show, that it is gone.
BRIEF_TIME = 1.0


def taken(name: str, where: str) -> str:
    return (
        f"another process is running as {name}, so another job seems to use "
        f"{where}; give each job its own, or stop that process"
    )


async def _ask(cluster: str, name: str, sock: BootstrapSocket) -> ControlMessage:
    await sock.send("hello", version=_core.PROTOCOL_VERSION, probe=True, cluster=cluster, to=name)
    return await expect(sock, "holder")


async def answer(
    sock: BootstrapSocket,
    hello: ControlMessage,
    cluster: str,
    name: str,
    incarnation: str,
    *,
    closing: bool = False,
) -> None:
    """Answers a probe. It needs no key: a job with another must also learn that a rank is taken."""
    if (hello.text("cluster"), hello.text("to")) != (cluster, name):
        raise await refuse(sock, "stranger", f"that address leads to {name}")
    await sock.send("holder", incarnation=incarnation, closing=closing)


async def find(
    addresses: Sequence[Address], cluster: str, name: str, patience: float, newcomer: str = ""
) -> str:
    """The incarnation that is alive under `name`, or "" if none is but `newcomer`.

    A holder that is closing, or that accepts the call and says nothing, is awaited for `patience`.
    """
    ask = functools.partial(_ask, cluster, name)
    with contextlib.suppress(OSError, Refusal):
        async with asyncio.timeout(patience):
            while holder := await call_each_address(addresses, ask, [], past_strangers=True):
                if holder.text("incarnation") == newcomer:
                    break
                if not holder.field("closing", bool):
                    return holder.text("incarnation")
                await asyncio.sleep(LONGEST_DELAY)
    return ""
