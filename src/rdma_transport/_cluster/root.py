"""Check-in at rank 0, for launchers that bring no store."""

import asyncio
import collections
import contextlib
import errno
import os
import secrets
import socket
from collections.abc import AsyncGenerator
from dataclasses import dataclass

from rdma_transport._addresses import Address, is_loopback, require_same_user
from rdma_transport._cluster import address_table, holders, keys
from rdma_transport._cluster.acceptor import Acceptor, handshake_time, run_to_end
from rdma_transport._cluster.address_table import AddressTable, Deadline, Entry, Joined
from rdma_transport._cluster.control import (
    MAX_MESSAGE,
    BootstrapSocket,
    ControlMessage,
    Garbled,
    connect_to_each,
    track,
)
from rdma_transport._cluster.handshake import Handshake, Refusal, expect, refuse
from rdma_transport._cluster.layout import digest
from rdma_transport._cluster.listening import listen, listen_on_any_port
from rdma_transport._errors import ConfigError, PeerLostError
from rdma_transport._members import Members
from rdma_transport._settings import Settings

_SLICE = 0.05
_BYTES_PER_ENTRY = 2048
_NO_RESTART = "members of a running cluster are calling, but the root cannot restart alone"

# A process's second endpoint must not be taken for its first one, restarted.
_rounds: collections.Counter[tuple[object, ...]] = collections.Counter()


@dataclass(frozen=True)
class _Meeting:
    members: Members
    settings: Settings
    job: str
    # None on one host, where a Unix socket named for the job serves.
    root: Address | None
    keys: keys.Keys

    @property
    def local(self) -> bool:
        # Any other name for this host may mean loopback here and the network elsewhere.
        return self.root is None or self.root.host == "localhost" or is_loopback(self.root.host)

    @property
    def path(self) -> bytes:
        return f"\0rdma_transport.{digest([self.job, str(os.geteuid())])}".encode()

    def deadline(self) -> Deadline:
        return Deadline(self.members, self.settings, f"at {self.root or 'this host'}")

    def entry(self, listener: socket.socket) -> Entry:
        host, port = listener.getsockname()[:2]
        bound = host not in ("::", "0.0.0.0")
        hosts = [host] if bound else address_table.own_hosts(self.settings, self.root)
        return Entry(address_table.network_stack(), hosts, port)


class _Root:
    """Rank 0's side."""

    def __init__(self, meeting: _Meeting, mine: Entry) -> None:
        self._meeting = meeting
        self._handshake = Handshake(meeting.keys)
        self._table = AddressTable(meeting.members, meeting.job, secrets.token_hex(16), {0: mine})
        self._deadline = meeting.deadline()
        self._complete = asyncio.Event()
        self._hint = ""

    async def run(self, listener: socket.socket) -> AddressTable:
        members = self._meeting.members
        async with Acceptor(listener, members.name, self._serve) as acceptor:
            while not self._complete.is_set():
                self._deadline.absent = self._table.absent()
                self._deadline.obstacle = acceptor.last_refusal or self._hint
                self._deadline.check()
                await self._pause(_SLICE)
            # Whoever calls from now on wants a link, and must wait for the endpoint.
            await acceptor.finish(handshake_time(self._meeting.settings))
        return self._table

    async def _serve(self, sock: BootstrapSocket) -> None:
        if sock.socket.family == socket.AF_UNIX:
            require_same_user(sock.socket)
        async with asyncio.timeout(handshake_time(self._meeting.settings)):
            hello = await self._handshake.hear(sock)
            # The last member to check in may call for a link before this root has closed.
            if "job" not in hello:
                self._hint = _NO_RESTART
                raise await refuse(sock, "busy", "members are still checking in there")
            rank, entry = await self._table.identify(sock, hello, self._handshake)
        sock.trusted = True
        if rank in self._table.entries:
            name = self._meeting.members.names[rank]
            raise await refuse(sock, "config", holders.taken(name, "this root"))
        self._table.entries[rank] = entry
        if not self._table.absent():
            self._complete.set()
        try:
            await self._keep_informed(sock)
        finally:
            if not self._complete.is_set():
                del self._table.entries[rank]
        await sock.send("address_table", **self._table.fields())

    async def _keep_informed(self, sock: BootstrapSocket) -> None:
        """Until all are here, or this member hangs up."""
        told = None
        while not self._complete.is_set():
            with contextlib.suppress(BlockingIOError):
                sock.socket.recv(1)
                raise ConnectionError("it hung up")
            if told != (absent := list(self._deadline.absent)):
                await sock.send("waiting", absent=absent)
                told = absent
            await self._pause(4 * _SLICE)

    async def _pause(self, seconds: float) -> None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await self._complete.wait()


class _Client:
    """Every other rank's side."""

    def __init__(self, meeting: _Meeting, mine: Entry) -> None:
        self._meeting = meeting
        self._mine = mine
        self._deadline = meeting.deadline()
        self._deadline.absent = [0]

    async def run(self) -> ControlMessage:
        calling = asyncio.ensure_future(self._keep_calling())
        try:
            while not (await asyncio.wait([calling], timeout=_SLICE))[0]:
                self._deadline.check()
            return calling.result()
        finally:
            calling.cancel()
            await asyncio.wait([calling])

    async def _socks(self, failures: list[str]) -> AsyncGenerator[BootstrapSocket, None]:
        if self._meeting.root:
            async with contextlib.aclosing(
                connect_to_each([self._meeting.root], failures)
            ) as socks:
                async for sock in socks:
                    yield sock
            return
        with BootstrapSocket(socket.socket(socket.AF_UNIX)) as sock:
            if sock.socket.connect_ex(self._meeting.path) == 0:
                yield sock

    async def _keep_calling(self) -> ControlMessage:
        while True:
            failures: list[str] = []
            async with contextlib.aclosing(self._socks(failures)) as socks:
                async for sock in socks:
                    try:
                        with sock:
                            return await self._check_in(sock)
                    except (OSError, Refusal) as error:
                        self._give_up_if_final(error)
                        failures.append(str(error) or "no answer")
            self._deadline.obstacle = "; ".join(failures[:4])
            await asyncio.sleep(_SLICE)

    def _give_up_if_final(self, error: Exception) -> None:
        names = self._meeting.members.names
        text = f"{self._meeting.members.name} cannot check in with {names[0]}: {error}"
        if isinstance(error, Refusal) and error.cause == "secret":
            raise PeerLostError(text, peer=names[0]) from None
        if isinstance(error, Refusal) and error.cause == "config":
            raise ConfigError(text, peer=names[0]) from None

    async def _check_in(self, sock: BootstrapSocket) -> ControlMessage:
        members = self._meeting.members
        if sock.socket.family == socket.AF_UNIX:
            require_same_user(sock.socket)
        async with asyncio.timeout(handshake_time(self._meeting.settings)):
            await Handshake(self._meeting.keys).call(
                sock,
                job=self._meeting.job,
                names=digest(members.names),
                rank=members.rank,
                **self._mine.fields(),
            )
        self._deadline.obstacle = ""
        limit = MAX_MESSAGE + _BYTES_PER_ENTRY * len(members.names)
        while (message := await expect(sock, "address_table", "waiting", limit=limit))[
            "type"
        ] == "waiting":
            absent = {rank for rank in message.field("absent", list) if type(rank) is int}
            self._deadline.absent = [rank for rank in members.others() if rank in absent]
        return message


def _listen_as_root(meeting: _Meeting, root: Address) -> socket.socket:
    who = f"{meeting.members.name}, the root (which RDMA_TRANSPORT_ROOT can move),"
    # Links may be meant for another network than the one on which members check in.
    everywhere = meeting.settings.interface is not None
    try:
        return listen(root, this_host_only=meeting.local, who=who, everywhere=everywhere)
    except ConfigError as error:
        if getattr(error.__context__, "errno", None) != errno.EADDRINUSE:
            raise
    raise ConfigError(
        f"{who} cannot listen on {root}: the port is in use, so another job seems to use that "
        "address"
    )


def _join_as_root(meeting: _Meeting, sockets: contextlib.ExitStack) -> Joined:
    if meeting.root:
        listener = sockets.enter_context(_listen_as_root(meeting, meeting.root))
        table = run_to_end(_Root(meeting, meeting.entry(listener)).run(listener))
    else:
        listener = sockets.enter_context(
            listen_on_any_port(this_host_only=True, ports=meeting.settings.ports)
        )
        with track(socket.socket(socket.AF_UNIX)) as unix_listener:
            try:
                unix_listener.bind(meeting.path)
            except OSError:
                raise ConfigError("another process is checking in as rank 0 of this job") from None
            unix_listener.listen(socket.SOMAXCONN)
            table = run_to_end(_Root(meeting, meeting.entry(listener)).run(unix_listener))
    return Joined(table.layout(), listener, table.entries[0], table=table, keys=meeting.keys)


def _join_as_client(meeting: _Meeting, sockets: contextlib.ExitStack) -> Joined:
    listener = sockets.enter_context(
        listen_on_any_port(this_host_only=meeting.local, ports=meeting.settings.ports)
    )
    mine = meeting.entry(listener)
    message = run_to_end(_Client(meeting, mine).run())
    try:
        fallback = None if meeting.settings.interface else meeting.root
        layout = AddressTable.read(meeting.members, message).layout(fallback)
    except Garbled as error:
        raise ConfigError(f"the root's answer is malformed: {error}") from None
    return Joined(
        layout, listener, mine, returning=message.get("returning") is True, keys=meeting.keys
    )


def check_in(members: Members, settings: Settings, job: str, root: Address | None) -> Joined:
    place = (job, root, members.rank)
    meeting = _Meeting(members, settings, f"{job}/{_rounds[place]}", root, keys.choose(settings))
    with contextlib.ExitStack() as sockets:
        joined = (_join_as_client if members.rank else _join_as_root)(meeting, sockets)
        sockets.pop_all()
    _rounds[place] += 1
    return joined
