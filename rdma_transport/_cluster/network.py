"""Calls and answers the other members, on a thread of its own, whenever the core needs a link."""

import asyncio
import contextlib
import math
import threading
from collections.abc import AsyncIterator, Coroutine
from typing import Any

from rdma_transport import _core
from rdma_transport._addresses import Address
from rdma_transport._cluster import links
from rdma_transport._cluster.handshake import Greeter, Introduction, Refusal, expect, refuse
from rdma_transport._cluster.line import Line, Note, lines_to
from rdma_transport._cluster.reception import (
    CALL_FAILURES,
    Reception,
    greeting_time,
    new_loop,
    run_and_close,
)
from rdma_transport._cluster.roster import Entry, Joined
from rdma_transport._diagnosis import Ending
from rdma_transport._errors import logger
from rdma_transport._settings import Settings

FIRST_DELAY = 0.005
LONGEST_DELAY = 0.25
LONGEST_REDIAL_DELAY = 1.0
# How long an attempt waits for an address that neither accepts nor refuses.
CONNECT_TIME = 5.0


async def _next_line(lines: AsyncIterator[Line]) -> Line | None:
    # In Python 3.11, wait_for swallows a cancellation that comes just as its future ends.
    async with asyncio.timeout(CONNECT_TIME):
        return await anext(lines, None)


class Network:
    def __init__(self, engine: _core.Engine, joined: Joined, settings: Settings) -> None:
        self._engine = engine
        self._joined = joined
        self._layout = layout = joined.layout
        self._names = layout.members.names
        self._settings = settings
        self._greeter = Greeter(settings.secret)
        self._me = Introduction.new(layout.members.name, settings)
        self._greeting_time = greeting_time(settings)
        self._obstacles = engine.diagnosis.obstacles

        self._linked: set[int] = set()
        self._calling: set[int] = set()
        self._answering: set[int] = set()
        self._incarnations: dict[int, str] = {}
        self._deadlines: dict[int, float] = {}
        self._untried: set[int] = set()
        self._leaving = False
        self._tasks: set[asyncio.Task[None]] = set()
        self._loop = new_loop()
        self._stopping = asyncio.Event()
        self._thread = threading.Thread(
            target=run_and_close,
            args=(self._loop, self._serve()),
            name="rdma_transport links",
            daemon=True,
        )
        self._thread.start()
        if joined.returning:
            self.reach_everyone()

    # ---- From other threads ----

    def reach_everyone(self) -> None:
        for rank in self._layout.members.others():
            if rank not in self._incarnations and rank not in self._deadlines:
                self._untried.add(rank)
                with contextlib.suppress(RuntimeError):
                    self._loop.call_soon_threadsafe(self._want, rank)

    @property
    def has_tried_everyone(self) -> bool:
        """Whether each member that should hear of an abort has been called once."""
        return not self._untried

    def leave(self) -> None:
        self._leaving = True

    def stop(self) -> None:
        self._loop.call_soon_threadsafe(self._stopping.set)
        if self._thread is not threading.current_thread():
            self._thread.join()

    # ---- The thread ----

    async def _serve(self) -> None:
        self._loop.add_reader(self._engine.notice_descriptor, self.read_notices)
        async with contextlib.AsyncExitStack() as serving:
            if listener := self._joined.listener:
                serving.enter_context(listener)
                await serving.enter_async_context(Reception(listener, self._me.name, self._answer))
            await self._stopping.wait()
            for task in self._tasks:
                task.cancel()
        self._loop.remove_reader(self._engine.notice_descriptor)
        await asyncio.gather(*self._tasks, return_exceptions=True)

    def _start(self, work: Coroutine[Any, Any, None]) -> None:
        task = self._loop.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    def read_notices(self) -> None:
        while notice := self._engine.next_notice():
            kind, rank, text = notice
            if kind == "wanted":
                self._want(rank)
            elif kind == "warning":
                logger.warning("%s, with %s: %s", self._me.name, self._names[rank], text)
            else:
                log = logger.warning if kind == "lost" else logger.info
                log("%s lost %s: %s", self._me.name, self._names[rank], text)
                self._linked.discard(rank)
                self._obstacles[rank] = text
                self._dial(rank, math.inf)

    # ---- Calling ----

    def _want(self, rank: int) -> None:
        self._dial(rank, self._loop.time() + self._settings.connect_timeout)

    def _dial(self, rank: int, deadline: float) -> None:
        if self._stopping.is_set():
            return
        if rank not in self._deadlines:
            self._start(self._keep_calling(rank))
        self._deadlines[rank] = max(deadline, self._deadlines.get(rank, 0))

    async def _keep_calling(self, rank: int) -> None:
        delay = FIRST_DELAY
        try:
            while rank not in self._linked and not (self._leaving and rank in self._incarnations):
                if rank not in self._answering and not await self._attempt(rank):
                    return
                if self._loop.time() >= self._deadlines[rank] and rank not in self._linked:
                    self._give_up(rank)
                    return
                await asyncio.sleep(0 if rank in self._linked else delay)
                known = rank in self._incarnations
                delay = min(1.5 * delay, LONGEST_REDIAL_DELAY if known else LONGEST_DELAY)
        finally:
            del self._deadlines[rank]
            self._untried.discard(rank)

    def _give_up(self, rank: int) -> None:
        reason = (
            f"{self._names[rank]} was not reached within connect_timeout "
            f"({self._settings.connect_timeout:g} s): {self._obstacles.get(rank, 'no answer')}. "
            "Was it started?"
        )
        self._engine.give_up(rank, Ending.UNREACHABLE, reason)

    async def _attempt(self, rank: int) -> bool:
        """False if calling again would not help."""
        failures: list[str] = []
        deadline = self._deadlines[rank]
        try:
            async with asyncio.timeout_at(None if math.isinf(deadline) else deadline):
                await self._call_each_address(rank, failures)
        except TimeoutError:
            # An attempt that the deadline cut short knows less than the one before it.
            if self._loop.time() < deadline or rank not in self._obstacles:
                failures.append(f"{self._layout.addresses[rank][0]}: no answer")
        except Refusal as refusal:
            if refusal.cause == "busy":
                self._obstacles[rank] = str(refusal)
                return True
            return self._on_refusal(rank, refusal)
        if rank not in self._answering:
            self._untried.discard(rank)
        if failures and rank not in self._incarnations:
            self._obstacles[rank] = "; ".join(failures[:4])
        return True

    def _on_refusal(self, rank: int, refusal: Refusal) -> bool:
        self._obstacles[rank] = str(refusal)
        if refusal.cause == "secret":
            self._engine.give_up(rank, Ending.PEER_LOST, str(refusal))
            self._incarnations.setdefault(rank, "")
            self._deadlines[rank] = math.inf
        else:
            reason = f"there can be no link to {self._names[rank]}: {refusal}"
            self._engine.give_up(rank, Ending.UNAVAILABLE, reason)
        self._untried.discard(rank)
        # Whatever holds a lost member's port now may yet make way for its successor.
        return rank in self._incarnations

    async def _call_each_address(self, rank: int, failures: list[str]) -> None:
        addresses = self._layout.addresses[rank]
        async with contextlib.aclosing(lines_to(addresses, failures)) as lines:
            while line := await _next_line(lines):
                try:
                    with line:
                        return await self._call(rank, line)
                except CALL_FAILURES as error:
                    stranger = isinstance(error, Refusal) and error.cause == "stranger"
                    if isinstance(error, Refusal) and not (stranger and len(addresses) > 1):
                        raise
                    failures.append(f"{line.there}: {str(error) or 'no answer'}")

    async def _call(self, rank: int, line: Line) -> None:
        if rank in self._linked or rank in self._answering:
            return
        self._calling.add(rank)
        try:
            async with asyncio.timeout(self._greeting_time):
                hello = await self._greeter.call(
                    line,
                    cluster=self._layout.identity,
                    to=self._names[rank],
                    **self._me.fields(),
                    **(self._joined.entry.fields() if self._joined.entry else {}),
                )
                await expect(line, "accept")
            await self._link(rank, line, Introduction.read(hello), calling=True)
        finally:
            self._calling.discard(rank)

    # ---- Answering ----

    async def _answer(self, line: Line) -> None:
        async with asyncio.timeout(self._greeting_time):
            hello = await self._greeter.hear(line)
            if "job" in hello:
                return await self._check_in_again(line, hello)
            rank = await self._identify(line, hello)
            await self._greeter.answer(line, hello, **self._me.fields())
        line.trusted = True
        await self._admit(rank, line, hello)

    async def _check_in_again(self, line: Line, hello: Note) -> None:
        register = self._joined.register
        if register is None:
            raise await refuse(line, "stranger", f"that address leads to {self._me.name}")
        rank, entry = await register.identify(line, hello, self._greeter)
        await self._refuse_if_linked(rank, line)
        register.entries[rank] = entry
        await line.send("roster", returning=True, **register.fields())

    async def _refuse_if_linked(self, rank: int, line: Line) -> None:
        self.read_notices()
        if rank in self._linked or rank == self._layout.members.rank:
            raise await refuse(line, "busy", f"it has a link to a {self._names[rank]} already")

    async def _identify(self, line: Line, hello: Note) -> int:
        name = hello.text("name")
        if hello.text("cluster") != self._layout.identity:
            raise await refuse(
                line,
                "stranger",
                f"the {self._me.name} at that address belongs to another cluster; give every "
                "member the same names and addresses, in the same order",
            )
        if hello.text("to") != self._me.name or name == self._me.name or name not in self._names:
            raise await refuse(line, "stranger", f"that address leads to {self._me.name}")
        return self._names.index(name)

    async def _admit(self, rank: int, line: Line, hello: Note) -> None:
        await self._refuse_if_linked(rank, line)
        # When two call at once, the lower rank's call wins.
        if rank in self._answering or (rank in self._calling and self._layout.members.rank < rank):
            raise await refuse(line, "busy", "it is in the middle of another call")
        self._answering.add(rank)
        try:
            await line.send("accept")
            if self._joined.entry and "hosts" in hello:
                self._learn_address(rank, Entry.read(hello))
            await self._link(rank, line, Introduction.read(hello), calling=False)
        except Refusal as refusal:
            # The caller gives up too, and may be gone before a call of ours could learn why.
            if refusal.cause == "config":
                self._on_refusal(rank, refusal)
            raise
        finally:
            self._answering.discard(rank)

    def _learn_address(self, rank: int, entry: Entry) -> None:
        """A member that has restarted listens on a new port."""
        if entry.port != self._layout.addresses[rank][0].port:
            self._layout.addresses[rank] = [Address(host, entry.port) for host in entry.hosts]

    # ---- Both ----

    async def _link(self, rank: int, line: Line, peer: Introduction, *, calling: bool) -> None:
        restarted = self._incarnations.get(rank, "") not in ("", peer.incarnation)
        seen = 0 if restarted else self._engine.peer_stats(rank)["headers_seen"]
        limit = self._greeting_time + links.MOST_ATTEMPTS * links.probe_time(self._settings)
        async with asyncio.timeout(limit):
            await line.send("resume", seen=seen)
            seen_by_peer = (await expect(line, "resume")).count("seen")
            kind, link = await links.Negotiation(
                line, self._settings, self._me, peer, calling
            ).run()
        self._incarnations[rank] = peer.incarnation
        self._engine.attach(
            rank,
            link,
            peer_timeout=peer.peer_timeout,
            same_host=line.same_host or kind == "shm",
            restarted=restarted,
            headers_seen=seen_by_peer,
        )
        self._linked.add(rank)
        self._obstacles.pop(rank, None)
        logger.info("%s is linked to %s over %s", self._me.name, peer.name, kind)
