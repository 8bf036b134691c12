"""Two members that have shaken hands agree on the best link that works."""

import asyncio
import contextlib
import os
import secrets
import socket
import struct
from collections.abc import Awaitable, Callable
from typing import Any

from rdma_transport import _core
from rdma_transport._addresses import require_same_user
from rdma_transport._cluster import rdma
from rdma_transport._cluster.control import BootstrapSocket, ControlMessage, Garbled, track
from rdma_transport._cluster.handshake import Introduction, Refusal, expect
from rdma_transport._errors import TransportError, warn_once
from rdma_transport._settings import TRANSPORTS, Settings

MOST_ROUTES = 32
MOST_ATTEMPTS = 3

_PARCEL = struct.Struct("<16sQ")
_Fields = dict[str, object] | None


class _Unavailable(Exception):
    """Both sides know that this kind of link cannot be had."""


def probe_time(settings: Settings) -> float:
    return min(max(settings.peer_timeout / 6, 2), 60)


class Negotiation:
    def __init__(
        self,
        sock: BootstrapSocket,
        settings: Settings,
        me: Introduction,
        peer: Introduction,
        calling: bool,
    ) -> None:
        self._sock = sock
        self._settings = settings
        self._me = me
        self._peer = peer
        self._calling = calling
        self._problems: dict[str, str] = {}

    async def run(self) -> tuple[str, _core.Link]:
        makers = {"shm": self._make_shm, "verbs": self._make_verbs, "tcp": self._make_tcp}
        for kind in TRANSPORTS:
            if kind not in self._me.transports or kind not in self._peer.transports:
                continue
            try:
                link = await makers[kind]()
            except _Unavailable as problem:
                self._problems[kind] = str(problem)
            else:
                self._tell_of_fallback(kind)
                return kind, link
        raise Refusal("config", self._why_none())

    def _why_none(self) -> str:
        if self._problems:
            return "; ".join(f"{kind} cannot be had: {why}" for kind, why in self._problems.items())
        return (
            f"{self._me.name} insists on transport {'/'.join(self._me.transports)} and "
            f"{self._peer.name} on {'/'.join(self._peer.transports)!s:.80}"
        )

    def _tell_of_fallback(self, kind: str) -> None:
        missed = "shm" if self._sock.same_host else "verbs"
        why = self._problems.get(missed)
        if kind == "tcp" and missed in self._me.transports and missed not in self._peer.transports:
            why = f"on {self._peer.name}, the transport setting insists on tcp"
        if why:
            # One line for each cause, not for each of a thousand peers.
            topic = (missed, why.removeprefix(f"on {self._peer.name}, "))
            warn_once(
                topic,
                "%s uses %s to %s, which is slower than %s: %s",
                *(self._me.name, kind, self._peer.name, missed, why),
            )

    async def _agree(
        self, step: Callable[[], _Fields | Awaitable[_Fields]] | None
    ) -> ControlMessage:
        """Each side takes its step, if it has one, and tells the other how that went."""
        problem = ""
        fields: _Fields = None
        try:
            outcome = step() if step else None
            fields = await outcome if isinstance(outcome, Awaitable) else outcome
        except (TransportError, OSError) as error:
            problem = f"on {self._me.name}, {error}"
        await self._sock.send("step", problem=problem, **(fields or {}))
        theirs = await expect(self._sock, "step")
        if problem or theirs.text("problem"):
            raise _Unavailable(problem or theirs.text("problem"))
        return theirs

    async def _make_tcp(self) -> _core.Link:
        return _core.open_tcp(self._sock.socket.fileno())

    # ---- Shared memory: only passing a memfd proves that two processes share a host ----

    async def _make_shm(self) -> _core.Link:
        with contextlib.ExitStack() as sockets:
            passage = _Passage(sockets)
            if self._calling:
                invitation = await self._agree(None)
                name, token = invitation.hex("socket", 16), invitation.hex("token", 16)
                await self._agree(lambda: passage.call(name, token))
                await self._agree(None)
                await self._agree(passage.take)
            else:
                await self._agree(passage.invite)
                await self._agree(None)
                await self._agree(passage.answer)
                await self._agree(None)
        if passage.refusal:
            warn_once(
                "process_vm_readv",
                "%s may not read the memory of %s (%s), so large tensors are copied twice, unless "
                "they come from rdma_transport.empty",
                *(self._me.name, self._peer.name, os.strerror(passage.refusal)),
            )
        return passage.link

    # ---- Verbs ----

    async def _make_verbs(self) -> _core.Link:
        mine: list[rdma.Port] = []

        def list_routes() -> _Fields:
            ports = rdma.by_preference(rdma.usable_ports(self._settings), self._sock.here.host)
            mine.extend(rdma.nearest_gpu_first(ports, self._settings)[:MOST_ROUTES])
            return {"routes": [{"gid": it.gid.hex(), "roce": it.roce_version} for it in mine]}

        theirs = [
            rdma.Route(route.hex("gid", 16), route.count("roce", 3))
            for route in (await self._agree(list_routes)).messages("routes")[:MOST_ROUTES]
        ]
        pairs = rdma.pair_up(mine, theirs) if self._calling else rdma.pair_up(theirs, mine)
        problems = []
        for pair in pairs[:MOST_ATTEMPTS]:
            try:
                return await self._connect_verbs(mine[pair[not self._calling]])
            except _Unavailable as problem:
                problems.append(str(problem))
        raise _Unavailable(problems[0] if problems else "the two have no kind of port in common")

    async def _connect_verbs(self, port: rdma.Port) -> _core.Link:
        opened: list[_core.Link] = []

        def open_pair() -> _Fields:
            descriptor = self._sock.socket.fileno()
            link = _core.open_verbs(
                descriptor, port.device, port.port, port.gid_index, self._settings
            )
            opened.append(link)
            return {**link.address, "gid": link.address["gid"].hex()}

        try:
            address = _read_verbs_address(await self._agree(open_pair))
            await self._agree(lambda: opened[0].connect_verbs(**address))
            await self._agree(lambda: self._probe(opened[0], port))
        except BaseException:
            for link in opened:
                link.close()
            raise
        return opened[0]

    async def _probe(self, link: _core.Link, port: rdma.Port) -> None:
        loop = asyncio.get_running_loop()
        deadline = loop.time() + probe_time(self._settings)
        while not link.probe_verbs():
            if loop.time() > deadline:
                raise OSError(
                    f"a full-sized packet from {port} was not acknowledged; check the switches' "
                    "MTU (RDMA_MTU lowers ours), and that UDP port 4791 passes"
                )
            await asyncio.sleep(0.001)


def _read_verbs_address(message: ControlMessage) -> dict[str, Any]:
    numbers = ("queue_pair", "psn", "lid", "mtu", "receives")
    return {
        **{name: message.count(name, 2**32) for name in numbers},
        **{name: message.field(name, bool) for name in ("ethernet", "global_route")},
        "gid": message.hex("gid", 16),
    }


class _Passage:
    """The Unix socket over which two sides pass their shared memory. Nothing here blocks."""

    link: _core.Link
    refusal = 0

    def __init__(self, sockets: contextlib.ExitStack) -> None:
        self._sockets = sockets
        self._token = secrets.token_bytes(16)

    def _keep(self, connection: socket.socket) -> socket.socket:
        return self._sockets.enter_context(track(connection))

    @staticmethod
    def _path(name: bytes) -> bytes:
        return b"\0rdma_transport." + name.hex().encode()

    def _give(self) -> None:
        *descriptors, cookie_address = self.link.address
        parcel = _PARCEL.pack(self._token, cookie_address)
        socket.send_fds(self._socket, [parcel], descriptors, socket.MSG_NOSIGNAL)

    def invite(self) -> _Fields:
        name = secrets.token_bytes(16)
        self._socket = self._keep(socket.socket(socket.AF_UNIX))
        self._socket.bind(self._path(name))
        self._socket.listen()
        return {"socket": name.hex(), "token": self._token.hex()}

    def call(self, name: bytes, token: bytes) -> None:
        self._token = token
        self._socket = self._keep(socket.socket(socket.AF_UNIX))
        if self._socket.connect_ex(self._path(name)):
            raise OSError("the peer is on another host, or in another network namespace")
        require_same_user(self._socket)
        self.link = _core.open_shm(self._socket.fileno())
        self._give()

    def answer(self) -> None:
        self._socket = self._keep(self._socket.accept()[0])
        require_same_user(self._socket)
        self.link = _core.open_shm(self._socket.fileno())
        # Only after the caller has shown the token does it get our memory.
        parcel = self._receive()
        try:
            self._give()
        finally:
            self.refusal = self.link.connect_shm(*parcel)

    def take(self) -> None:
        self.refusal = self.link.connect_shm(*self._receive())

    def _receive(self) -> tuple[int, int, int]:
        raw, descriptors, _, _ = socket.recv_fds(self._socket, _PARCEL.size, 2)
        for descriptor in descriptors:
            os.set_inheritable(descriptor, False)
        if len(raw) != _PARCEL.size or len(descriptors) != 2 or raw[:16] != self._token:
            for descriptor in descriptors:
                os.close(descriptor)
            raise Garbled("the peer did not pass its shared memory")
        return descriptors[0], descriptors[1], _PARCEL.unpack(raw)[1]
