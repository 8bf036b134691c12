"""The `step` control messages, by which two members connect lanes in lockstep."""

import asyncio
import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from rdma_transport import _core
from rdma_transport._cluster.control import BootstrapSocket, ControlMessage, Garbled
from rdma_transport._cluster.handshake import expect
from rdma_transport._errors import TransportError
from rdma_transport._settings import Settings

# Seconds for which a doubtful lane is awaited once another has connected.
GRACE = 0.25
_LONGEST_PROBLEM = 500
_TOO_LONG = "connecting took too long"


class Unavailable(Exception):
    """Both sides know that this kind of link cannot be had."""


def probe_time(settings: Settings) -> float:
    return min(max(settings.peer_timeout / 6, 2), 60)


@dataclass(eq=False)
class Attempt:
    """One lane that is being connected. It ends with a `problem`, or connected."""

    route: _core.VerbsRoute | _core.OfiRoute | None = None
    overdue: str = _TOO_LONG
    # If not, it has only GRACE once another lane has connected.
    expected: bool = True
    # The first lane of its pair of cards. An error there is not worth meeting twice.
    follows: "Attempt | None" = None
    lane: _core.Lane | None = None
    mine: bytes = b""
    theirs: bytes = b""
    last: bool = False
    problem: str = ""

    def close(self) -> None:
        if self.lane:
            self.lane.close()


class Steps:
    def __init__(
        self,
        engine: _core.Engine,
        sock: BootstrapSocket,
        settings: Settings,
        name: str,
        calling: bool,
    ) -> None:
        self._engine = engine
        self._sock = sock
        self._probe_time = probe_time(settings)
        self.name = name
        self.calling = calling
        self.local_host = sock.here.host

    def _blame(self, cause: object) -> str:
        return f"on {self.name}, {cause}"

    async def _swap(self, problem: str, /, **fields: object) -> ControlMessage:
        await self._sock.send("step", problem=problem, **fields)
        theirs = await expect(self._sock, "step")
        if problem or theirs.text("problem"):
            raise Unavailable(problem or theirs.text("problem"))
        return theirs

    async def agree(self, work: Callable[[], dict[str, object]]) -> ControlMessage:
        """Each side does its work, and tells the other how that went."""
        try:
            fields = work()
        except (TransportError, OSError) as error:
            return await self._swap(self._blame(error))
        return await self._swap("", **fields)

    def _advance(self, transport: str, attempt: Attempt, deadline: float) -> bool:
        """Whether its part of this step is over."""
        if attempt.follows and attempt.follows.problem:
            attempt.problem = attempt.follows.problem
            return True
        # A card can take a second to refuse a route, and a round has many.
        if time.monotonic() > deadline:
            attempt.problem = self._blame(_TOO_LONG)
            return True
        try:
            attempt.lane = attempt.lane or _core.Lane(
                self._engine, transport, self._sock.socket.fileno(), self.calling, attempt.route
            )
            outcome = attempt.lane.connect(attempt.theirs)
        except (TransportError, OSError) as error:
            attempt.problem = self._blame(error)
            return True
        if outcome:
            attempt.mine, attempt.last = outcome
        return bool(outcome)

    async def _work(self, transport: str, attempts: Sequence[Attempt], deadline: float) -> None:
        pending = [it for it in attempts if not self._advance(transport, it, deadline)]
        until = min(time.monotonic() + self._probe_time, deadline)
        while pending and time.monotonic() < until:
            if any(it.last for it in attempts) and not any(it.expected for it in pending):
                until = min(until, time.monotonic() + GRACE)
            await asyncio.sleep(0.001)
            pending = [it for it in pending if not self._advance(transport, it, math.inf)]
        for attempt in pending:
            attempt.problem = self._blame(attempt.overdue)

    async def _swap_one(self, attempt: Attempt) -> None:
        fields = {} if attempt.problem else {"address": attempt.mine.hex()}
        try:
            attempt.theirs = (await self._swap(attempt.problem, **fields)).opaque("address")
        except Unavailable as problem:
            attempt.problem = str(problem)

    async def _swap_several(self, attempts: Sequence[Attempt]) -> None:
        lanes = [
            {"problem": it.problem[:_LONGEST_PROBLEM], "address": it.mine.hex()} for it in attempts
        ]
        answers = (await self._swap("", lanes=lanes)).messages("lanes")
        if len(answers) != len(attempts):
            raise Garbled("it has too few or too many 'lanes'")
        for attempt, answer in zip(attempts, answers, strict=True):
            attempt.problem = attempt.problem or answer.text("problem")
            attempt.theirs = answer.opaque("address")

    async def connect(
        self,
        transport: str,
        attempts: Sequence[Attempt],
        *,
        several: bool = False,
        deadline: float = math.inf,
    ) -> None:
        """Takes every attempt to its end, all at once, and closes the lanes that fail.

        Unless `several`, there is one attempt, whose fields are the message's own. What is not
        connected by `deadline` fails.
        """
        try:
            while live := [it for it in attempts if not it.problem and not it.last]:
                await self._work(transport, live, deadline)
                await (self._swap_several(live) if several else self._swap_one(*live))
                for attempt in live:
                    if attempt.problem:
                        attempt.close()
        except BaseException:
            for attempt in attempts:
                attempt.close()
            raise
