"""Calls and answers the other members, on a thread of its own, whenever the core needs a link."""

import asyncio
import contextlib
import dataclasses
import functools
import math
import socket

from rdma_transport import _core
from rdma_transport._addresses import as_ip, is_loopback
from rdma_transport._cluster import generations, holders, keys
from rdma_transport._cluster.address_table import AddressTable, Entry, Joined
from rdma_transport._cluster.control import BootstrapSocket, ControlMessage
from rdma_transport._cluster.handshake import Introduction, Refusal, expect, refuse
from rdma_transport._cluster.linking import FIRST_DELAY, LONGEST_DELAY, Linker, call_each_address
from rdma_transport._diagnosis import Ending
from rdma_transport._errors import logger
from rdma_transport._settings import Settings

LONGEST_REDIAL_DELAY = 1.0


def _keys(joined: Joined, settings: Settings) -> keys.Keys:
    if len(joined.layout.members.names) == 1:
        return keys.Keys((keys.new_key().encode(),), "a key that nobody else has")
    return joined.keys or keys.choose(settings)


class Network(Linker):
    def __init__(self, engine: _core.Engine, joined: Joined, settings: Settings) -> None:
        super().__init__(engine, joined.listener, settings, _keys(joined, settings))
        self._joined = joined
        self._layout = joined.layout
        self._names = joined.layout.members.names
        self._obstacles = engine.diagnosis.obstacles

        self._linked: set[int] = set()
        self._calling: dict[int, BootstrapSocket] = {}
        self._answering: set[int] = set()
        self._checking_in: set[int] = set()
        self._incarnations: dict[int, str] = {}
        self._deadlines: dict[int, float] = {}
        self._untried: set[int] = set()
        self._reopening: set[int] = set()
        self._leaving = False
        self._me = dataclasses.replace(self._me, generation=generations.current(joined))
        self._start_thread()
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

    # ---- Calling ----

    def _lose(self, rank: int, reason: str) -> bool:
        self._linked.discard(rank)
        self._obstacles[rank] = reason
        self._dial(rank, math.inf)
        return True

    def _await_successor(self, rank: int) -> None:
        self._linked.discard(rank)
        self._reopening.add(rank)
        self._obstacles[rank] = "it has closed its endpoint, and has not opened the next"
        self._want(rank)

    def _is_lost(self, rank: int) -> bool:
        return rank in self._incarnations and rank not in self._reopening

    def _want(self, rank: int) -> None:
        self._dial(rank, self._loop.time() + self._settings.connect_timeout)

    def _dial(self, rank: int, deadline: float) -> None:
        if self._stopping.is_set():
            return
        if rank not in self._deadlines:
            self._cancel_on_stop(self._loop.create_task(self._keep_calling(rank)))
        self._deadlines[rank] = max(deadline, self._deadlines.get(rank, 0))

    async def _keep_calling(self, rank: int) -> None:
        delay = FIRST_DELAY
        try:
            while rank not in self._linked and not (self._leaving and self._is_lost(rank)):
                if rank not in self._answering and not await self._attempt(rank):
                    return
                if self._loop.time() >= self._deadlines[rank] and rank not in self._linked:
                    self._give_up(rank)
                    return
                await asyncio.sleep(0 if rank in self._linked else delay)
                longest = LONGEST_REDIAL_DELAY if self._is_lost(rank) else LONGEST_DELAY
                delay = min(1.5 * delay, longest)
        finally:
            del self._deadlines[rank]
            self._untried.discard(rank)

    def _give_up(self, rank: int) -> None:
        reason = (
            f"{self._names[rank]} was not reached within connect_timeout "
            f"({self._settings.connect_timeout:g} s): {self._obstacles.get(rank, 'no answer')}. "
            "Was it started?"
        )
        self.engine.give_up(rank, Ending.UNREACHABLE, reason)

    async def _attempt(self, rank: int) -> bool:
        """False if calling again would not help."""
        failures: list[str] = []
        deadline = self._deadlines[rank]
        addresses, call = self._layout.addresses[rank], functools.partial(self._call, rank)
        try:
            async with asyncio.timeout_at(None if math.isinf(deadline) else deadline):
                await call_each_address(
                    addresses, call, failures, past_strangers=len(addresses) > 1
                )
        except TimeoutError:
            # An attempt that the deadline cut short knows less than the one before it.
            if self._loop.time() < deadline or rank not in self._obstacles:
                failures.append(f"{addresses[0]}: no answer")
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
            self.engine.give_up(rank, Ending.PEER_LOST, str(refusal))
            self._incarnations.setdefault(rank, "")
            self._deadlines[rank] = math.inf
        else:
            reason = f"there can be no link to {self._names[rank]}: {refusal}"
            self.engine.give_up(rank, Ending.UNAVAILABLE, reason)
        self._untried.discard(rank)
        # Whatever holds a lost member's port now may yet make way for its successor.
        return rank in self._incarnations

    async def _call(self, rank: int, sock: BootstrapSocket) -> None:
        if rank in self._linked or rank in self._answering:
            return
        self._calling[rank] = sock
        try:
            async with asyncio.timeout(self._handshake_time):
                hello = await self._handshake.call(
                    sock,
                    cluster=self._layout.identity,
                    to=self._names[rank],
                    **self._me.fields(),
                    **(self._joined.entry.fields() if self._joined.entry else {}),
                )
                await expect(sock, "accept")
            await self._link(rank, sock, Introduction.read(hello), calling=True)
        finally:
            del self._calling[rank]

    # ---- Answering ----

    async def _answer(self, sock: BootstrapSocket) -> None:
        async with asyncio.timeout(self._handshake_time):
            hello = await self._handshake.hear(sock)
        if "probe" in hello:
            me, cluster = self._me, self._layout.identity
            return await holders.answer(
                sock, hello, cluster, me.name, me.incarnation, closing=self._leaving
            )
        if "job" in hello:
            return await self._check_in_again(sock, hello)
        async with asyncio.timeout(self._handshake_time):
            rank = await self._identify(sock, hello)
            await self._handshake.answer(sock, hello, **self._me.fields())
        sock.trusted = True
        await self._admit(rank, sock, hello)

    async def _check_in_again(self, sock: BootstrapSocket, hello: ControlMessage) -> None:
        table = self._joined.table
        if table is None:
            raise await refuse(sock, "stranger", f"that address leads to {self._me.name}")
        async with asyncio.timeout(self._handshake_time):
            rank, entry = await table.identify(sock, hello, self._handshake)
        sock.trusted = True
        if rank in self._checking_in:
            raise await refuse(sock, "busy", f"another {self._names[rank]} is checking in")
        self._checking_in.add(rank)
        try:
            if await self._is_held(rank, table, entry):
                raise await refuse(sock, "config", holders.taken(self._names[rank], "this root"))
            await self._refuse_if_linked(rank, sock)
            table.entries[rank] = entry
        finally:
            self._checking_in.discard(rank)
        await sock.send("address_table", returning=True, **table.fields())

    async def _is_held(self, rank: int, table: AddressTable, newcomer: Entry) -> bool:
        if newcomer.has_port_of(table.entries[rank]):
            return False
        # Only a link shows for how long a holder has been silent already.
        patience = holders.BRIEF_TIME if rank in self._incarnations else self._settings.peer_timeout
        addresses = table.layout().addresses[rank]
        return bool(
            await holders.find(addresses, self._layout.identity, self._names[rank], patience)
        )

    def _may_be_a_second(
        self, rank: int, sock: BootstrapSocket, hello: ControlMessage, incarnation: str
    ) -> bool:
        """False if the caller is the process that we know, or is at its member's address."""
        if known := self._incarnations.get(rank):
            return incarnation != known
        addresses = self._layout.addresses[rank]
        if self._joined.entry and "hosts" in hello:
            return set(addresses).isdisjoint(Entry.read(hello).addresses())
        host = addresses[0].host
        if host == "localhost" or is_loopback(host):
            return not is_loopback(sock.there.host)
        return as_ip(host) != as_ip(sock.there.host)

    async def _refuse_a_second(
        self, rank: int, sock: BootstrapSocket, hello: ControlMessage
    ) -> None:
        name, caller = self._names[rank], Introduction.read(hello).incarnation
        if self._may_be_a_second(rank, sock, hello, caller):
            addresses = self._layout.addresses[rank]
            if await holders.find(
                addresses, self._layout.identity, name, holders.BRIEF_TIME, caller
            ):
                raise await refuse(sock, "config", holders.taken(name, "these addresses"))

    async def _refuse_if_linked(self, rank: int, sock: BootstrapSocket) -> None:
        self.read_notices()
        if rank in self._linked or rank == self._layout.members.rank:
            raise await refuse(sock, "busy", f"it has a link to a {self._names[rank]} already")

    async def _identify(self, sock: BootstrapSocket, hello: ControlMessage) -> int:
        name = hello.text("name")
        if hello.text("cluster") != self._layout.identity:
            raise await refuse(
                sock,
                "stranger",
                f"the {self._me.name} at that address belongs to another cluster; give every "
                "member the same names and addresses, in the same order",
            )
        if hello.text("to") != self._me.name or name == self._me.name or name not in self._names:
            raise await refuse(sock, "stranger", f"that address leads to {self._me.name}")
        return self._names.index(name)

    async def _admit(self, rank: int, sock: BootstrapSocket, hello: ControlMessage) -> None:
        await self._refuse_a_second(rank, sock, hello)
        await self._refuse_if_linked(rank, sock)
        if self._joined.entry and "hosts" in hello:
            self._learn_address(rank, Entry.read(hello))
        # When two call at once, the lower rank's call wins.
        if rank in self._answering or (rank in self._calling and self._layout.members.rank < rank):
            raise await refuse(sock, "busy", "it is in the middle of another call")
        self._answering.add(rank)
        try:
            await sock.send("accept")
            await self._link(rank, sock, Introduction.read(hello), calling=False)
        except Refusal as refusal:
            # The caller gives up too, and may be gone before a call of ours could learn why.
            if refusal.cause == "config":
                self._on_refusal(rank, refusal)
            raise
        finally:
            self._answering.discard(rank)

    def _learn_address(self, rank: int, entry: Entry) -> None:
        """A member that has restarted listens on a new port."""
        if set(self._layout.addresses[rank]).isdisjoint(entry.addresses()):
            self._layout.addresses[rank] = entry.addresses()
            # A call of ours that waits for a frozen predecessor would win over every call of its.
            if rank in self._calling:
                with contextlib.suppress(OSError):
                    self._calling[rank].socket.shutdown(socket.SHUT_RDWR)

    # ---- Both ----

    async def _link(
        self, rank: int, sock: BootstrapSocket, peer: Introduction, *, calling: bool
    ) -> None:
        restarted = self._incarnations.get(rank, "") not in ("", peer.incarnation)
        if rank in self._reopening and not restarted:
            raise Refusal("busy", "it is still closing its last endpoint")
        counts = self.engine.peer_stats(rank)
        seen = 0 if restarted else counts["headers_seen"]
        async with asyncio.timeout(self._linking_time):
            await sock.send("resume", seen=seen, kept=counts["credits_kept"])
            resume = await expect(sock, "resume")
            seen_by_peer = resume.count("seen")
            kept_by_peer = resume.count("kept", 2**32) if "kept" in resume else 0
            kind, link = await self._negotiate(sock, peer, calling)
        self._incarnations[rank] = peer.incarnation
        self.engine.attach(
            rank,
            link,
            peer_timeout=peer.peer_timeout,
            same_host=sock.same_host or kind == "shm",
            cpus=peer.cpus,
            restarted=restarted,
            lead=peer.generation - self._me.generation,
            headers_seen=seen_by_peer,
            credits_kept=kept_by_peer,
        )
        self._linked.add(rank)
        self._reopening.discard(rank)
        self._obstacles.pop(rank, None)
        logger.info("%s is linked to %s over %s", self._me.name, peer.name, kind)
