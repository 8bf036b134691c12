"""A check-in's time limit. Its warnings and its error say who is absent."""

import asyncio
import math
import time
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, TypeVar

from rdma_transport import _cancellation
from rdma_transport._cluster.acceptor import run_to_end
from rdma_transport._errors import TransferTimeoutError, logger
from rdma_transport._members import Members
from rdma_transport._settings import Settings

# How many of the absent a message names.
MOST_NAMED = 20
_SLICE = 0.02

_Result = TypeVar("_Result")


class Deadline:
    def __init__(self, members: Members, settings: Settings, where: str) -> None:
        self._members = members
        self._where = where
        self._limit = settings.connect_timeout
        self._started = time.monotonic()
        self._warn_after = settings.stall_warning
        self.obstacle = ""
        # Brings the absent and the obstacle up to date. Awaited only when they are to be shown.
        self.refresh: Callable[[], Awaitable[None]] | None = None
        self.set_absent([0] if members.rank else range(1, len(members.names)))

    def set_absent(self, ranks: Sequence[int], count: int = 0) -> None:
        """`count` is how many there are, where `ranks` has only the first."""
        self._absent = [self._members.names[rank] for rank in ranks[:MOST_NAMED]]
        self._unnamed = max(count, len(ranks)) - len(self._absent)

    def lift(self) -> None:
        """For last steps that have a time limit of their own."""
        self._limit = self._warn_after = math.inf

    def run(self, work: Callable[[], Awaitable[_Result]]) -> _Result:
        """Runs it on an event loop of its own, until it ends or the time is up."""
        return run_to_end(self._enforce(work))

    async def _enforce(self, work: Callable[[], Awaitable[_Result]]) -> _Result:
        task = asyncio.ensure_future(work())
        try:
            while not (await asyncio.wait([task], timeout=_SLICE))[0]:
                _cancellation.check()
                waited = time.monotonic() - self._started
                if waited >= min(self._limit, self._warn_after):
                    if self.refresh:
                        await self.refresh()
                    if not task.done():
                        self._report(waited)
            return task.result()
        finally:
            await _cancel(task)

    def _state(self) -> str:
        if not self._absent:
            return self.obstacle
        rest = f" and {self._unnamed} more" if self._unnamed else ""
        verb = "has" if len(self._absent) == 1 and not rest else "have"
        obstacle = f" ({self.obstacle})" if self.obstacle else ""
        return f"{', '.join(self._absent)}{rest} {verb} not checked in {self._where}{obstacle}"

    def _report(self, waited: float) -> None:
        if waited >= self._limit:
            raise TransferTimeoutError(
                f"{self._members.name} gave up after connect_timeout ({self._limit:g} s): "
                f"{self._state()}. Was every member started?",
                peer=next(iter(self._absent), None),
            )
        if waited >= self._warn_after:
            logger.warning("%s has waited %.3g s: %s", self._members.name, waited, self._state())
            self._warn_after = 2 * waited


async def first_of(*works: Awaitable[_Result]) -> _Result:
    """The result of whichever ends first, or of the earlier in the list. The rest are cancelled."""
    tasks = [asyncio.ensure_future(work) for work in works]
    try:
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        return next(task for task in tasks if task.done()).result()
    finally:
        await _cancel(*tasks)


async def _cancel(*tasks: asyncio.Future[Any]) -> None:
    """Returns when they have ended, however they did."""
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)
