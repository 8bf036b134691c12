"""Links processes that agree on no list of members, but can swap cards some other way.

A card holds a port and a random token, which a caller must quote. The token is no key, since cards
travel in the open. Each link takes a spare rank of the engine and starts afresh, and one that is
lost is not redialled.
"""

import asyncio
import collections
import concurrent.futures
import contextlib
import functools
import itertools
import secrets
import socket
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from rdma_transport import _core
from rdma_transport._addresses import Address
from rdma_transport._cluster import keys
from rdma_transport._cluster.control import BootstrapSocket
from rdma_transport._cluster.handshake import Introduction, Refusal, expect, refuse
from rdma_transport._cluster.linking import FIRST_DELAY, LONGEST_DELAY, Linker, call_each_address
from rdma_transport._errors import logger
from rdma_transport._members import Members
from rdma_transport._settings import Settings
from rdma_transport._tracing import Tracer

# Beyond twice the members that are known at the start.
SPARE_RANKS = 1024


class ConnectionManager(Linker):
    """`on_link` is called with each new link's rank, on the connection manager's thread."""

    def __init__(self, known: Members, listener: socket.socket, settings: Settings) -> None:
        chosen = keys.choose(settings)
        size = 2 * len(known.names) + SPARE_RANKS
        self.members = Members([known.name] * size, known.rank)
        engine = _core.Engine(self.members, settings)
        try:
            self._tracer = Tracer(engine, self.members, settings.trace)
        except BaseException:
            engine.close()
            raise
        super().__init__(engine, listener, settings, chosen)
        self.on_link: Callable[[int], object] = lambda rank: None
        self.card = f"{listener.getsockname()[1]} {self._me.incarnation}"

        # Oldest first, so that whoever used a rank has long since heard of its loss.
        self._spare = collections.deque(self.members.others())
        self._tokens: dict[int, str] = {}
        self._calling: set[str] = set()
        self._answering: set[str] = set()
        # The engine counts by rank. Each name that a rank has had, with its counts until then.
        self._tenants: dict[int, list[tuple[str, dict[str, Any]]]] = {}
        self._start_thread()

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
            self.stop()
            self.engine.close()
            self._tracer.stop()

    # ---- The thread ----

    def _want(self, rank: int) -> None:
        """A rank means nobody until a card has been used."""

    def _lose(self, rank: int, reason: str) -> bool:
        if self._tokens.pop(rank, None) is None:
            return False
        self._spare.append(rank)
        return True

    def _rank_of(self, token: str) -> int | None:
        self.read_notices()
        return next((rank for rank, held in self._tokens.items() if held == token), None)

    async def _reach(self, name: str, token: str, addresses: list[Address]) -> int:
        task = asyncio.current_task()
        assert task
        self._cancel_on_stop(task)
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
        call, rank = functools.partial(self._call, token), None
        try:
            rank = await call_each_address(addresses, call, failures, past_strangers=True)
        except TimeoutError:
            failures.append(f"{addresses[0]}: no answer")
        if rank is None:
            raise ConnectionError("; ".join(failures) or "its address is not known")
        return rank

    async def _call(self, token: str, sock: BootstrapSocket) -> int:
        async with asyncio.timeout(self._handshake_time):
            hello = await self._handshake.call(sock, token=token, **self._me.fields())
            await expect(sock, "accept")
        return await self._link(sock, Introduction.read(hello), calling=True)

    async def _answer(self, sock: BootstrapSocket) -> None:
        async with asyncio.timeout(self._handshake_time):
            hello = await self._handshake.hear(sock)
            quoted = hello.text("token").encode() if "token" in hello else b""
            if not secrets.compare_digest(quoted, self._me.incarnation.encode()):
                raise await refuse(sock, "stranger", f"that address leads to {self._me.name}")
            await self._handshake.answer(sock, hello, **self._me.fields())
        sock.trusted = True
        peer = Introduction.read(hello)
        token = peer.incarnation
        # When two call at once, the call of the lower token wins.
        outranked = token in self._calling and self._me.incarnation < token
        if outranked or token in self._answering or self._rank_of(token) is not None:
            raise await refuse(sock, "busy", "it has a link already, or is making one")
        with _holding(self._answering, token):
            await sock.send("accept")
            await self._link(sock, peer, calling=False)

    async def _link(self, sock: BootstrapSocket, peer: Introduction, *, calling: bool) -> int:
        async with asyncio.timeout(self._linking_time):
            kind, link = await self._negotiate(sock, peer, calling)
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
            same_host=sock.same_host or kind == "shm",
            cpus=peer.cpus,
            restarted=True,
            reassigned=True,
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
