"""Listens for guests and calls them, on the connection manager's thread.

Two endpoints have at most one link as guests, whichever calls. A lost link is not made again.
"""

import asyncio
import contextlib
import functools
import math
import socket
from collections.abc import Awaitable, Callable

from rdma_transport import _core
from rdma_transport._addresses import Address
from rdma_transport._cluster import keys
from rdma_transport._cluster.acceptor import CALL_FAILURES, Acceptor, handshake_time
from rdma_transport._cluster.address_table import own_hosts
from rdma_transport._cluster.control import BootstrapSocket, ControlMessage, connect_to_each
from rdma_transport._cluster.dialling import CONNECT_TIME, FIRST_DELAY, LONGEST_DELAY
from rdma_transport._cluster.guest_address import GuestAddress, new_token
from rdma_transport._cluster.guest_table import GuestLink, GuestTable
from rdma_transport._cluster.handshake import Handshake, Introduction, Refusal, expect, refuse
from rdma_transport._cluster.links import Linker
from rdma_transport._cluster.listening import EVERYWHERE, listen_at, listen_on_any_port
from rdma_transport._errors import ConfigError, PeerLostError, TransferTimeoutError, logger
from rdma_transport._settings import Settings

_WRONG_TOKEN = (
    "the token is wrong: the address was changed, or is that of an endpoint that has closed"
)


def _token_handshake(token: str) -> Handshake:
    return Handshake(keys.Keys((token.encode(),), "an address's token"), _WRONG_TOKEN)


class Guests:
    def __init__(
        self,
        engine: _core.Engine,
        settings: Settings,
        me: Introduction,
        linker: Linker,
        table: GuestTable,
    ) -> None:
        self._engine = engine
        self._settings = settings
        self._me = me
        self._linker = linker
        self._table = table
        self._names = engine.members.guests
        self._handshake_time = handshake_time(settings)
        self._token = new_token()
        # By the `at` that was asked for.
        self._addresses: dict[Address | None, GuestAddress] = {}
        self._listening = contextlib.AsyncExitStack()
        # The incarnations with which a link is being made, by who called.
        self._calling: set[str] = set()
        self._answering: set[str] = set()

    # ---- Listening ----

    async def listen(self, at: Address | None) -> GuestAddress:
        if at is None and self._addresses:
            return next(iter(self._addresses.values()))
        if at not in self._addresses:
            fixed = at and at.host not in EVERYWHERE
            hosts = [at.host] if at and fixed else own_hosts(self._settings, None)
            listener = self._listening.enter_context(self._bind(at))
            port = listener.getsockname()[1]
            answer = functools.partial(self._answer, needs_token=at is None)
            await self._listening.enter_async_context(Acceptor(listener, self._me.name, answer))
            address = GuestAddress(tuple(Address(host, port) for host in hosts), self._token)
            self._addresses[at] = address
            if at:
                self._addresses[at._replace(port=port)] = address
            self._engine.expect_guests()
            self._names.listening = True
            logger.info("%s listens for guests at %s", self._me.name, address)
        return self._addresses[at]

    def _bind(self, at: Address | None) -> socket.socket:
        if at:
            return listen_at(at, self._settings.ports, self._me.name)
        return listen_on_any_port(this_host_only=False, ports=self._settings.ports)

    async def stop_listening(self) -> None:
        await self._listening.aclose()

    async def _answer(self, sock: BootstrapSocket, *, needs_token: bool) -> None:
        async with asyncio.timeout(self._handshake_time):
            hello = await Handshake.hear(sock)
            handshake = await self._handshake_for(sock, hello, needs_token)
            await handshake.answer(sock, hello, **self._me.fields())
            sock.trusted = True
            await expect(sock, "connect")
        theirs = Introduction.read(hello)
        caller = theirs.incarnation
        if self._linker.closing:
            raise await refuse(sock, "closing", "it is closing its endpoint")
        # When two call at once, the call of the lower incarnation wins.
        ours_wins = caller in self._calling and self._me.incarnation <= caller
        if ours_wins or caller in self._answering or self._table.link_to(caller):
            raise await refuse(sock, "busy", "it has another link or call with this endpoint")
        self._answering.add(caller)
        try:
            await sock.send("accept")
            await self._link(sock, theirs, calling=False)
        finally:
            self._answering.remove(caller)

    async def _handshake_for(
        self, sock: BootstrapSocket, hello: ControlMessage, needs_token: bool
    ) -> Handshake:
        if "guest" not in hello:
            raise await refuse(sock, "stranger", f"that is where {self._me.name} takes guests")
        if hello.text("guest") == "token":
            return _token_handshake(self._token)
        if needs_token:
            reason = "it admits only those that have the whole address that its listen() returned"
            raise await refuse(sock, "secret", reason)
        try:
            return Handshake(keys.choose(self._settings))
        except ConfigError as error:
            raise await refuse(sock, "secret", f"on {self._me.name}, {error}") from None

    # ---- Calling ----

    async def connect(self, address: GuestAddress, seconds: float) -> str:
        """Calls again until the time is up, unless that cannot help."""
        token = address.token
        handshake = _token_handshake(token) if token else Handshake(keys.choose(self._settings))
        call = functools.partial(self._call, handshake, "token" if token else "key")
        obstacle, delay = "no answer, so it may be frozen or cut off", FIRST_DELAY
        try:
            async with asyncio.timeout(None if math.isinf(seconds) else seconds):
                while isinstance(outcome := await self._call_each_place(address, call), str):
                    obstacle = outcome
                    await asyncio.sleep(delay)
                    delay = min(1.5 * delay, LONGEST_DELAY)
        except TimeoutError:
            raise TransferTimeoutError(
                f"connect to {address} timed out after {seconds:g} s: {obstacle}"
            ) from None
        except Refusal as refusal:
            kind = PeerLostError if refusal.cause in ("closing", "gone") else ConfigError
            raise kind(f"connect to {address} failed: {refusal}") from None
        return outcome.guest.name

    async def _call_each_place(
        self, address: GuestAddress, call: Callable[[BootstrapSocket], Awaitable[GuestLink]]
    ) -> GuestLink | str:
        """The link, or an obstacle that may pass. Raises a refusal that will not."""
        unreached: list[str] = []
        passing: list[str] = []
        # One of a host's addresses, such as docker0's, may lead to another host's endpoint.
        wrong_place: Refusal | None = None
        broken = False
        async with contextlib.aclosing(connect_to_each(address.places, unreached)) as socks:
            while True:
                try:
                    async with asyncio.timeout(CONNECT_TIME):
                        sock = await anext(socks, None)
                except TimeoutError:
                    passing.append("no answer, so it may be down or behind a firewall")
                    break
                if sock is None:
                    break
                try:
                    with sock:
                        return await call(sock)
                except Refusal as refusal:
                    if refusal.cause == "busy":
                        return str(refusal)
                    if refusal.cause not in ("secret", "stranger"):
                        raise
                    wrong_place = refusal
                except CALL_FAILURES as error:
                    passing.append(str(error) or "no answer, so it may be frozen")
                    broken = True
        if wrong_place and not broken:
            raise wrong_place
        obstacle = "; ".join([*passing, *unreached][:4])
        # An address with a token comes from an endpoint that was listening already.
        if address.token and not passing:
            raise Refusal("gone", f"its endpoint has closed or cannot be reached ({obstacle})")
        return obstacle

    async def _call(self, handshake: Handshake, proof: str, sock: BootstrapSocket) -> GuestLink:
        async with asyncio.timeout(self._handshake_time):
            theirs = Introduction.read(await handshake.call(sock, guest=proof, **self._me.fields()))
        callee = theirs.incarnation
        if callee == self._me.incarnation:
            reason = f"that is this endpoint's own address; to send to itself, name {self._me.name}"
            raise Refusal("config", reason)
        link = self._table.link_to(callee) or await self._ask_for_link(sock, theirs)
        # Its first message shows that it has attached the link too, and so lists us as a guest.
        while not any(self._engine.peer_stats(link.guest.rank)["received"].values()):
            if link.ended.is_set():
                raise ConnectionError("the new link broke")
            await asyncio.sleep(0.001)
        return link

    async def _ask_for_link(self, sock: BootstrapSocket, theirs: Introduction) -> GuestLink:
        callee = theirs.incarnation
        if callee in self._calling or callee in self._answering:
            raise Refusal("busy", "another call with it has not ended")
        self._calling.add(callee)
        try:
            async with asyncio.timeout(self._handshake_time):
                await sock.send("connect")
                await expect(sock, "accept")
            return await self._link(sock, theirs, calling=True)
        finally:
            self._calling.remove(callee)

    # ---- Linking ----

    async def _link(
        self, sock: BootstrapSocket, theirs: Introduction, *, calling: bool
    ) -> GuestLink:
        async with self._linker.linking():
            kind, lane = await self._linker.negotiate(sock, theirs, calling)
            with contextlib.closing(lane):
                link = self._table.add(theirs.name, theirs.incarnation)
                try:
                    self._engine.attach(
                        link.guest.rank,
                        lane,
                        peer_timeout=theirs.peer_timeout,
                        same_host=sock.same_host or kind == "shm",
                        cpus=theirs.cpus,
                        restarted=True,
                        headers_seen=0,
                    )
                except BaseException:
                    self._table.remove(link.guest.rank)
                    raise
        if calling and not self._names.listening:
            others = set(self._table.linked()) - {link.guest.name}
            self._names.default = "" if others else link.guest.name
        logger.info("%s is linked to %s over %s", self._me.name, link.guest.name, kind)
        return link
