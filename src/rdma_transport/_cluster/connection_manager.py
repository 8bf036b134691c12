"""Calls and answers other processes, on a thread of its own, and attaches the links to the engine.

A member has a fixed rank. It is dialled when the engine wants it, and again when its link is lost.
Guests are served on the same thread, by `Guests`.
"""

import asyncio
import concurrent.futures
import contextlib
import dataclasses
import functools
import math
import threading
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

from rdma_transport import _core
from rdma_transport._addresses import Address
from rdma_transport._cluster import cards, generations, holders, keys, links, local_ranks
from rdma_transport._cluster.acceptor import Acceptor, handshake_time, new_loop, run_and_close
from rdma_transport._cluster.address_table import Joined
from rdma_transport._cluster.admission import Admission
from rdma_transport._cluster.control import BootstrapSocket, ControlMessage
from rdma_transport._cluster.dialling import FIRST_DELAY, LONGEST_DELAY, call_each_address
from rdma_transport._cluster.guest_address import GuestAddress
from rdma_transport._cluster.guest_table import GuestTable
from rdma_transport._cluster.guests import Guests
from rdma_transport._cluster.handshake import Handshake, Introduction, Refusal, expect, refuse
from rdma_transport._cluster.peer import Peer
from rdma_transport._diagnosis import Ending
from rdma_transport._errors import TransferCancelledError, logger
from rdma_transport._settings import Settings

LONGEST_REDIAL_DELAY = 1.0

_Result = TypeVar("_Result")


def _keys(joined: Joined, settings: Settings) -> keys.Keys:
    if joined.keys:
        return joined.keys
    if len(joined.layout.members.names) == 1:
        return keys.Keys((keys.new_key().encode(),), "a key that nobody else has")
    return keys.choose(settings)


class ConnectionManager:
    """`flush_trace` writes out the trace's records so far."""

    def __init__(
        self,
        engine: _core.Engine,
        joined: Joined,
        settings: Settings,
        flush_trace: Callable[[], None],
    ) -> None:
        layout = joined.layout
        self._engine = engine
        self._joined = joined
        self._settings = settings
        self._obstacles = engine.diagnosis.obstacles
        self._handshake = Handshake(_keys(joined, settings))
        self._me = dataclasses.replace(
            Introduction.new(layout.members.name, settings), generation=generations.current(joined)
        )
        self._handshake_time = handshake_time(settings)
        chooser = cards.Chooser(settings, local_ranks.find(layout))
        self._linker = links.Linker(engine, settings, chooser, self._me)

        members = [
            Peer(name, layout.addresses[rank], rank)
            for rank, name in enumerate(layout.members.names)
        ]
        self._admission = Admission(joined, settings, members, self._is_linked)
        self._other_members = [members[rank] for rank in layout.members.others()]
        self._peers = {peer.rank: peer for peer in self._other_members}
        self._untried: set[Peer] = set()

        self._flush_trace = flush_trace
        self.guest_table = GuestTable(engine, self._flush)
        self._guests = Guests(engine, settings, self._me, self._linker, self.guest_table)

        self._tasks: set[asyncio.Task[Any]] = set()
        self._acceptor: Acceptor | None = None
        self._loop = new_loop()
        self._stopping = asyncio.Event()
        self._thread = threading.Thread(
            target=lambda: run_and_close(self._loop, self._serve()),
            name="rdma_transport links",
            daemon=True,
        )
        try:
            self._thread.start()
        except RuntimeError:
            self._loop.close()
            raise
        if joined.returning:
            self.reach_everyone()

    # ---- From other threads ----

    def reach_everyone(self) -> None:
        for peer in self._other_members:
            if peer.incarnation is None and peer.deadline is None:
                self._untried.add(peer)
                with contextlib.suppress(RuntimeError):
                    self._loop.call_soon_threadsafe(self._want, peer)

    @property
    def has_tried_everyone(self) -> bool:
        """Whether each member that should hear of an abort has been called once."""
        return not self._untried

    def listen(self, at: Address | None) -> GuestAddress:
        return self._run("listen", lambda: self._guests.listen(at))

    def connect(self, address: GuestAddress, seconds: float) -> str:
        return self._run(f"connect to {address}", lambda: self._guests.connect(address, seconds))

    def _run(self, what: str, work: Callable[[], Awaitable[_Result]]) -> _Result:
        """Runs it on the manager's thread, and waits. An interrupt cancels it."""

        async def run() -> _Result:
            task = asyncio.current_task()
            assert task
            self._cancel_on_stop(task)
            await asyncio.sleep(0)
            return await work()

        if not (self._engine.inert or self._linker.closing):
            running = run()
            try:
                future = asyncio.run_coroutine_threadsafe(running, self._loop)
            except RuntimeError:
                running.close()
            else:
                try:
                    while self._thread.is_alive() and not future.done():
                        concurrent.futures.wait([future], 0.1)
                    if future.done() and not future.cancelled():
                        return future.result()
                finally:
                    with contextlib.suppress(RuntimeError):
                        future.cancel()
        raise TransferCancelledError(f"{what} was cancelled: {self._engine.diagnosis.closure()}")

    def leave(self) -> None:
        self._linker.closing = True

    def stop_linking(self) -> bool:
        """Begins no more links. True once those under way are attached or have failed."""
        return self._linker.stop()

    def stop(self) -> None:
        self._loop.call_soon_threadsafe(self._stopping.set)
        if self._thread is not threading.current_thread():
            self._thread.join()

    # ---- The thread, and the engine's notices ----

    async def _serve(self) -> None:
        self._loop.add_reader(self._engine.notice_descriptor, self.read_notices)
        async with contextlib.AsyncExitStack() as serving:
            serving.push_async_callback(self._guests.stop_listening)
            if listener := self._joined.listener:
                serving.enter_context(listener)
                self._acceptor = Acceptor(listener, self._me.name, self._answer)
                await serving.enter_async_context(self._acceptor)
            await self._stopping.wait()
            for task in self._tasks:
                task.cancel()
        self._loop.remove_reader(self._engine.notice_descriptor)
        await asyncio.gather(*self._tasks, return_exceptions=True)

    def _cancel_on_stop(self, task: asyncio.Task[Any]) -> None:
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        if self._stopping.is_set():
            task.cancel()

    def read_notices(self) -> None:
        while notice := self._engine.next_notice():
            kind, rank, text = notice
            name = self._engine.members.name_of(rank)
            if kind in ("warning", "recovered"):
                log = logger.warning if kind == "warning" else logger.info
                log("%s, with %s: %s", self._me.name, name, text)
            elif kind in ("lost", "left"):
                self._lose(rank, text)
                log = logger.warning if kind == "lost" else logger.info
                log("%s lost %s: %s", self._me.name, name, text)
            elif peer := self._peers.get(rank):
                (self._want if kind == "wanted" else self._await_successor)(peer)

    def _flush(self) -> None:
        self.read_notices()
        self._flush_trace()

    def _is_linked(self, peer: Peer) -> bool:
        self.read_notices()
        return peer.linked

    def _want(self, peer: Peer) -> None:
        self._dial(peer, self._loop.time() + self._settings.connect_timeout)

    def _await_successor(self, peer: Peer) -> None:
        peer.linked, peer.reopening = False, True
        self._obstacles[peer.rank] = "it has closed its endpoint, and has not opened the next"
        self._want(peer)

    def _lose(self, rank: int, reason: str) -> None:
        if peer := self._peers.get(rank):
            peer.linked = False
            self._obstacles[rank] = reason
            self._dial(peer, math.inf)
        else:
            self.guest_table.remove(rank)

    # ---- Dialling ----

    def _dial(self, peer: Peer, deadline: float) -> None:
        if self._stopping.is_set():
            return
        if peer.deadline is None:
            self._cancel_on_stop(self._loop.create_task(self._keep_calling(peer)))
        peer.deadline = max(deadline, peer.deadline or 0)

    async def _keep_calling(self, peer: Peer) -> None:
        delay = FIRST_DELAY
        try:
            while not peer.linked and not (self._linker.closing and peer.is_lost):
                if not peer.answering and not await self._attempt(peer):
                    return
                if self._loop.time() >= (peer.deadline or 0) and not peer.linked:
                    self._give_up(peer)
                    return
                await asyncio.sleep(0 if peer.linked else delay)
                delay = min(1.5 * delay, LONGEST_REDIAL_DELAY if peer.is_lost else LONGEST_DELAY)
        finally:
            peer.deadline = None
            self._untried.discard(peer)

    def _give_up(self, peer: Peer) -> None:
        obstacle = self._obstacles.get(peer.rank, "no answer")
        refusal = self._acceptor.last_refusal if self._acceptor else ""
        reason = (
            f"{peer.name} was not reached within connect_timeout "
            f"({self._settings.connect_timeout:g} s): {obstacle}. Was it started?"
            f"{' Meanwhile ' + refusal if refusal else ''}"
        )
        self._engine.give_up(peer.rank, Ending.UNREACHABLE, reason)

    async def _attempt(self, peer: Peer) -> bool:
        """False if calling again would not help."""
        failures: list[str] = []
        deadline = peer.deadline or 0
        try:
            async with asyncio.timeout_at(None if math.isinf(deadline) else deadline):
                await self._call_each_address(peer, failures)
        except TimeoutError:
            # An attempt that the deadline cut short knows less than the one before it.
            if self._loop.time() < deadline or peer.rank not in self._obstacles:
                failures.append(f"{peer.addresses[0]}: no answer")
        except Refusal as refusal:
            if refusal.cause != "busy":
                return self._on_refusal(peer, refusal)
            # An endpoint that is closing is busy too, which says less than that it is closing.
            if not peer.reopening:
                self._obstacles[peer.rank] = str(refusal)
            return True
        if not peer.answering:
            self._untried.discard(peer)
        if failures and peer.incarnation is None:
            self._obstacles[peer.rank] = "; ".join(failures[:4])
        return True

    def _on_refusal(self, peer: Peer, refusal: Refusal) -> bool:
        self._obstacles[peer.rank] = str(refusal)
        if refusal.cause == "secret":
            self._engine.give_up(peer.rank, Ending.PEER_LOST, str(refusal))
            peer.incarnation = peer.incarnation or ""
            peer.deadline = math.inf
        else:
            reason = f"there can be no link to {peer.name}: {refusal}"
            self._engine.give_up(peer.rank, Ending.UNAVAILABLE, reason)
        self._untried.discard(peer)
        # Whatever holds a lost member's port now may yet make way for its successor.
        return peer.incarnation is not None

    # ---- Calling ----

    async def _call_each_address(self, peer: Peer, failures: list[str]) -> bool:
        """False if every address failed."""
        call = functools.partial(self._call, peer)
        strangers = len(peer.addresses) > 1
        return bool(
            await call_each_address(peer.addresses, call, failures, past_strangers=strangers)
        )

    async def _call(self, peer: Peer, sock: BootstrapSocket) -> bool:
        if peer.linked or peer.answering or peer.calling:
            return True
        peer.calling = sock
        try:
            async with asyncio.timeout(self._handshake_time):
                fields = {**self._me.fields(), **self._addressing(peer)}
                hello = await self._handshake.call(sock, **fields)
                await expect(sock, "accept")
            await self._link(peer, sock, Introduction.read(hello), calling=True)
        finally:
            peer.calling = None
        return True

    def _addressing(self, peer: Peer) -> dict[str, object]:
        """The fields of a hello that say whom it is for."""
        entry = self._joined.entry.fields() if self._joined.entry else {}
        return {"cluster": self._joined.layout.identity, "to": peer.name, **entry}

    # ---- Answering ----

    async def _answer(self, sock: BootstrapSocket) -> None:
        async with asyncio.timeout(self._handshake_time):
            hello = await self._handshake.hear(sock)
        if "probe" in hello:
            me, cluster = self._me, self._joined.layout.identity
            return await holders.answer(
                sock, hello, cluster, me.name, me.incarnation, closing=self._linker.closing
            )
        if "guest" in hello:
            reason = f"that is the port of {self._me.name} for members; guests need its listen()"
            raise await refuse(sock, "stranger", reason)
        if "job" in hello:
            return await self._admission.check_in_again(sock, hello, self._handshake)
        async with asyncio.timeout(self._handshake_time):
            peer = await self._admission.identify(sock, hello)
            await self._handshake.answer(sock, hello, **self._me.fields())
        sock.trusted = True
        await self._accept(peer, sock, hello)

    async def _accept(self, peer: Peer, sock: BootstrapSocket, hello: ControlMessage) -> None:
        await self._admission.refuse_a_second(peer, sock, hello)
        await self._admission.refuse_if_linked(peer, sock)
        self._admission.learn_address(peer, hello)
        # When two call at once, the call of the lower rank wins.
        if peer.answering or (peer.calling and self._joined.layout.members.rank < peer.rank):
            raise await refuse(sock, "busy", "it is in the middle of another call")
        peer.answering = True
        try:
            await sock.send("accept")
            await self._link(peer, sock, Introduction.read(hello), calling=False)
        except Refusal as refusal:
            # The caller gives up too, and may be gone before a call of ours could learn why.
            if refusal.cause == "config":
                self._on_refusal(peer, refusal)
            raise
        finally:
            peer.answering = False

    # ---- Linking ----

    async def _link(
        self, peer: Peer, sock: BootstrapSocket, theirs: Introduction, *, calling: bool
    ) -> None:
        async with self._linker.linking():
            await self._make_link(peer, sock, theirs, calling)

    async def _make_link(
        self, peer: Peer, sock: BootstrapSocket, theirs: Introduction, calling: bool
    ) -> None:
        restarted = peer.incarnation not in (None, "", theirs.incarnation)
        if peer.reopening and not restarted:
            raise Refusal("busy", "it is still closing its last endpoint")
        counts = self._engine.peer_stats(peer.rank)
        seen = 0 if restarted else counts["headers_seen"]
        await sock.send("resume", seen=seen, kept=counts["credits_kept"])
        resume = await expect(sock, "resume")
        seen_by_peer = resume.count("seen")
        kept_by_peer = resume.count("kept", 2**32) if "kept" in resume else 0
        kind, lane = await self._linker.negotiate(sock, theirs, calling)
        peer.incarnation = theirs.incarnation
        with contextlib.closing(lane):
            self._engine.attach(
                peer.rank,
                lane,
                peer_timeout=theirs.peer_timeout,
                same_host=sock.same_host or kind == "shm",
                cpus=theirs.cpus,
                restarted=restarted,
                lead=theirs.generation - self._me.generation,
                headers_seen=seen_by_peer,
                credits_kept=kept_by_peer,
            )
        peer.linked, peer.reopening = True, False
        self._obstacles.pop(peer.rank, None)
        logger.info("%s is linked to %s over %s", self._me.name, peer.name, kind)
