"""Links between processes that agree on no list of members, but can swap cards some other way.

A card holds a port and a random token, which a caller must quote. Each link takes a spare rank of
the engine and starts afresh, and one that is lost is not redialled.
"""

import asyncio
import collections
import concurrent.futures
import contextlib
import itertools
import secrets
import socket
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from rdma_transport import _core
from rdma_transport._addresses import Address
from rdma_transport._cluster import links
from rdma_transport._cluster.handshake import Greeter, Introduction, Refusal, expect, refuse
from rdma_transport._cluster.line import Line, lines_to
from rdma_transport._cluster.network import CONNECT_TIME, FIRST_DELAY, LONGEST_DELAY
from rdma_transport._cluster.reception import (
    CALL_FAILURES,
    Reception,
    greeting_time,
    new_loop,
    run_and_close,
)
from rdma_transport._errors import logger
from rdma_transport._members import Members
from rdma_transport._settings import Settings
from rdma_transport._tracing import Tracer

# Beyond twice the members that are known at the start.
SPARE_RANKS = 1024


class Switchboard:
    """`on_link` is called with each new link's rank, on the switchboard's thread."""

    def __init__(self, known: Members, listener: socket.socket, settings: Settings) -> None:
        size = 2 * len(known.names) + SPARE_RANKS
        self.members = Members([known.name] * size, known.rank)
        self.engine = _core.Engine(self.members, settings)
        try:
            self._tracer = Tracer(self.engine, self.members, settings.trace)
        except BaseException:
            self.engine.close()
            raise
        self.on_link: Callable[[int], object] = lambda rank: None
        self._listener = listener
        self._settings = settings
        self._greeter = Greeter(settings.secret)
        self._me = Introduction.new(known.name, settings)
        self.card = f"{listener.getsockname()[1]} {self._me.incarnation}"

        # Oldest first, so that whoever used a rank has long since heard of its loss.
        self._spare = collections.deque(self.members.others())
        self._tokens: dict[int, str] = {}
        self._calls: set[asyncio.Task[int]] = set()
        self._calling: set[str] = set()
        self._answering: set[str] = set()
        # The engine counts by rank. Each name that a rank has had, with its counts until then.
        self._tenants: dict[int, list[tuple[str, dict[str, Any]]]] = {}
        self._loop = new_loop()
        self._stopping = asyncio.Event()
        self._thread = threading.Thread(
            target=run_and_close,
            args=(self._loop, self._serve()),
            name="rdma_transport links",
            daemon=True,
        )
        self._thread.start()

    # ---- From other threads ----

    def reach(self, name: str, card: str, hosts: Sequence[str]) -> concurrent.futures.Future[int]:
        """The rank of a link to the holder of `card`, who is on one of `hosts`."""
        port, token = card.split()
        addresses = [Address(host, int(port)) for host in hosts]
        return asyncio.run_coroutine_threadsafe(self._reach(name, token, addresses), self._loop)

    def traffic(self) -> Iterator[tuple[str, dict[str, Any], dict[str, Any]]]:
        """For each link that there has been: its peer, and the counts at its start and its end."""
        for rank, tenants in list(self._tenants.items()):
            tenants = [*tenants, ("", self.engine.peer_stats(rank))]
            for (name, start), (_, end) in itertools.pairwise(tenants):
                yield name, start, end

    def close(self, timeout: float) -> None:
        """Says goodbye, and waits so long for what was sent to be delivered."""
        if self.engine.inert or not self._thread.is_alive():
            return
        self.engine.leave()
        deadline = time.monotonic() + timeout
        try:
            while time.monotonic() < deadline and not self.engine.drain(0.1):
                pass
        finally:
            self._loop.call_soon_threadsafe(self._stopping.set)
            self._thread.join()
            self.engine.close()
            self._tracer.stop()

    # ---- The thread ----

    async def _serve(self) -> None:
        self._loop.add_reader(self.engine.notice_descriptor, self._read_notices)
        with self._listener:
            async with Reception(self._listener, self._me.name, self._answer):
                await self._stopping.wait()
        self._loop.remove_reader(self.engine.notice_descriptor)
        for call in self._calls:
            call.cancel()
        await asyncio.gather(*self._calls, return_exceptions=True)

    def _read_notices(self) -> None:
        while notice := self.engine.next_notice():
            kind, rank, text = notice
            if kind == "warning":
                logger.warning("%s, with %s: %s", self._me.name, self.members.names[rank], text)
            elif kind != "wanted" and rank in self._tokens:
                del self._tokens[rank]
                log = logger.warning if kind == "lost" else logger.info
                log("%s lost %s: %s", self._me.name, self.members.names[rank], text)
                self._spare.append(rank)

    def _rank_of(self, token: str) -> int | None:
        self._read_notices()
        return next((rank for rank, held in self._tokens.items() if held == token), None)

    async def _reach(self, name: str, token: str, addresses: list[Address]) -> int:
        task = asyncio.current_task()
        assert task
        self._calls.add(task)
        task.add_done_callback(self._calls.discard)
        deadline = self._loop.time() + self._settings.connect_timeout
        delay = FIRST_DELAY
        while (rank := self._rank_of(token)) is None:
            try:
                if token in self._calling | self._answering:
                    raise Refusal("busy", f"another call with {name} did not end")
                with _holding(self._calling, token):
                    return await self._call_each(token, addresses)
            except Refusal as refusal:
                if refusal.cause != "busy" or self._loop.time() >= deadline:
                    raise
            await asyncio.sleep(delay)
            delay = min(1.5 * delay, LONGEST_DELAY)
        return rank

    async def _call_each(self, token: str, addresses: list[Address]) -> int:
        """Its holder listened before giving out the card, so there is no point in trying again."""
        failures: list[str] = []
        async with contextlib.aclosing(lines_to(addresses, failures)) as lines:
            while True:
                try:
                    async with asyncio.timeout(CONNECT_TIME):
                        line = await anext(lines, None)
                except TimeoutError:
                    failures.append(f"{addresses[0]}: no answer")
                    line = None
                if line is None:
                    raise ConnectionError("; ".join(failures) or "its address is not known")
                try:
                    with line:
                        return await self._call(token, line)
                except CALL_FAILURES as error:
                    if isinstance(error, Refusal) and error.cause != "stranger":
                        raise
                    failures.append(f"{line.there}: {str(error) or 'no answer'}")

    async def _call(self, token: str, line: Line) -> int:
        async with asyncio.timeout(greeting_time(self._settings)):
            hello = await self._greeter.call(line, token=token, **self._me.fields())
            await expect(line, "accept")
        return await self._link(line, Introduction.read(hello), calling=True)

    async def _answer(self, line: Line) -> None:
        async with asyncio.timeout(greeting_time(self._settings)):
            hello = await self._greeter.hear(line)
            quoted = hello.text("token").encode() if "token" in hello else b""
            if not secrets.compare_digest(quoted, self._me.incarnation.encode()):
                raise await refuse(line, "stranger", f"that address leads to {self._me.name}")
            await self._greeter.answer(line, hello, **self._me.fields())
        line.trusted = True
        peer = Introduction.read(hello)
        token = peer.incarnation
        # When two call at once, the call of the lower token wins.
        outranked = token in self._calling and self._me.incarnation < token
        if outranked or token in self._answering or self._rank_of(token) is not None:
            raise await refuse(line, "busy", "it has a link already, or is making one")
        with _holding(self._answering, token):
            await line.send("accept")
            await self._link(line, peer, calling=False)

    async def _link(self, line: Line, peer: Introduction, *, calling: bool) -> int:
        settings = self._settings
        limit = greeting_time(settings) + links.MOST_ATTEMPTS * links.probe_time(settings)
        async with asyncio.timeout(limit):
            kind, link = await links.Negotiation(line, settings, self._me, peer, calling).run()
        if not self._spare:
            link.close()
            raise Refusal("config", f"{self._me.name} has {len(self._tokens)} links, its limit")
        rank = self._spare[0]
        names = self.members.names
        self.members.names = (*names[:rank], peer.name, *names[rank + 1 :])
        counts = self.engine.peer_stats(rank)
        self.engine.attach(
            rank,
            link,
            peer_timeout=peer.peer_timeout,
            same_host=line.same_host or kind == "shm",
            restarted=True,
            headers_seen=0,
        )
        self._tokens[self._spare.popleft()] = peer.incarnation
        self._tenants.setdefault(rank, []).append((peer.name, counts))
        self.on_link(rank)
        logger.info("%s is linked to %s over %s", self._me.name, peer.name, kind)
        return rank


@contextlib.contextmanager
def _holding(tokens: set[str], token: str) -> Iterator[None]:
    tokens.add(token)
    try:
        yield
    finally:
        tokens.discard(token)
