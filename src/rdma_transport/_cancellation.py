"""Lets `shutdown` cancel an `init` that is waiting, from a signal handler or another thread."""

import contextvars
from dataclasses import dataclass

from rdma_transport._errors import TransferCancelledError


@dataclass
class Token:
    cancelled: bool = False


# The token of the `init` in progress. The check-in's asyncio tasks inherit it.
current: contextvars.ContextVar[Token] = contextvars.ContextVar("rdma_transport init")


def check() -> None:
    if current.get(Token()).cancelled:
        raise TransferCancelledError("init was cancelled by shutdown()")
