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
from rdma_transport._cluster import holders, keys, roster
from rdma_transport._cluster.handshake import Greeter, Refusal, expect, refuse
from rdma_transport._cluster.layout import digest
from rdma_transport._cluster.line import MAX_NOTE, Garbled, Line, Note, lines_to, track
from rdma_transport._cluster.listening import listen, listen_on_any_port
from rdma_transport._cluster.reception import Reception, greeting_time, run_to_end
from rdma_transport._cluster.roster import Entry, Joined, Register, Vigil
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

    def vigil(self) -> Vigil:
        return Vigil(self.members, self.settings, f"at {self.root or 'this host'}")

    def entry(self, listener: socket.socket) -> Entry:
        host, port = listener.getsockname()[:2]
        bound = host not in ("::", "0.0.0.0")
        hosts = [host] if bound else roster.own_hosts(self.settings, self.root)
        return Entry(roster.network_stack(), hosts, port)


class _Desk:
    """Rank 0's side."""

    def __init__(self, meeting: _Meeting, mine: Entry) -> None:
        self._meeting = meeting
        self._greeter = Greeter(meeting.keys)
        self._register = Register(meeting.members, meeting.job, secrets.token_hex(16), {0: mine})
        self._vigil = meeting.vigil()
        self._complete = asyncio.Event()
        self._hint = ""

    async def run(self, listener: socket.socket) -> Register:
        members = self._meeting.members
        async with Reception(listener, members.name, self._serve) as reception:
            while not self._complete.is_set():
                self._vigil.absent = self._register.absent()
                self._vigil.obstacle = reception.last_refusal or self._hint
                self._vigil.check()
                await self._pause(_SLICE)
            # Whoever calls from now on wants a link, and must wait for the endpoint.
            await reception.finish(greeting_time(self._meeting.settings))
        return self._register

    async def _serve(self, line: Line) -> None:
        if line.socket.family == socket.AF_UNIX:
            require_same_user(line.socket)
        async with asyncio.timeout(greeting_time(self._meeting.settings)):
            hello = await self._greeter.hear(line)
            # The last member to check in may call for a link before this desk has closed.
            if "job" not in hello:
                self._hint = _NO_RESTART
                raise await refuse(line, "busy", "members are still checking in there")
            rank, entry = await self._register.identify(line, hello, self._greeter)
        line.trusted = True
        if rank in self._register.entries:
            name = self._meeting.members.names[rank]
            raise await refuse(line, "config", holders.taken(name, "this root"))
        self._register.entries[rank] = entry
        if not self._register.absent():
            self._complete.set()
        try:
            await self._keep_informed(line)
        finally:
            if not self._complete.is_set():
                del self._register.entries[rank]
        await line.send("roster", **self._register.fields())

    async def _keep_informed(self, line: Line) -> None:
        """Until all are here, or this member hangs up."""
        told = None
        while not self._complete.is_set():
            with contextlib.suppress(BlockingIOError):
                line.socket.recv(1)
                raise ConnectionError("it hung up")
            if told != (absent := list(self._vigil.absent)):
                await line.send("waiting", absent=absent)
                told = absent
            await self._pause(4 * _SLICE)

    async def _pause(self, seconds: float) -> None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await self._complete.wait()


class _Visitor:
    """Every other rank's side."""

    def __init__(self, meeting: _Meeting, mine: Entry) -> None:
        self._meeting = meeting
        self._mine = mine
        self._vigil = meeting.vigil()
        self._vigil.absent = [0]

    async def run(self) -> Note:
        calling = asyncio.ensure_future(self._keep_calling())
        try:
            while not (await asyncio.wait([calling], timeout=_SLICE))[0]:
                self._vigil.check()
            return calling.result()
        finally:
            calling.cancel()
            await asyncio.wait([calling])

    async def _lines(self, failures: list[str]) -> AsyncGenerator[Line, None]:
        if self._meeting.root:
            async with contextlib.aclosing(lines_to([self._meeting.root], failures)) as lines:
                async for line in lines:
                    yield line
            return
        with Line(socket.socket(socket.AF_UNIX)) as line:
            if line.socket.connect_ex(self._meeting.path) == 0:
                yield line

    async def _keep_calling(self) -> Note:
        while True:
            failures: list[str] = []
            async with contextlib.aclosing(self._lines(failures)) as lines:
                async for line in lines:
                    try:
                        with line:
                            return await self._visit(line)
                    except (OSError, Refusal) as error:
                        self._give_up_if_final(error)
                        failures.append(str(error) or "no answer")
            self._vigil.obstacle = "; ".join(failures[:4])
            await asyncio.sleep(_SLICE)

    def _give_up_if_final(self, error: Exception) -> None:
        names = self._meeting.members.names
        message = f"{self._meeting.members.name} cannot check in with {names[0]}: {error}"
        if isinstance(error, Refusal) and error.cause == "secret":
            raise PeerLostError(message, peer=names[0]) from None
        if isinstance(error, Refusal) and error.cause == "config":
            raise ConfigError(message, peer=names[0]) from None

    async def _visit(self, line: Line) -> Note:
        members = self._meeting.members
        if line.socket.family == socket.AF_UNIX:
            require_same_user(line.socket)
        async with asyncio.timeout(greeting_time(self._meeting.settings)):
            await Greeter(self._meeting.keys).call(
                line,
                job=self._meeting.job,
                names=digest(members.names),
                rank=members.rank,
                **self._mine.fields(),
            )
        self._vigil.obstacle = ""
        limit = MAX_NOTE + _BYTES_PER_ENTRY * len(members.names)
        while (note := await expect(line, "roster", "waiting", limit=limit))["type"] == "waiting":
            absent = {rank for rank in note.field("absent", list) if type(rank) is int}
            self._vigil.absent = [rank for rank in members.others() if rank in absent]
        return note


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


def _host(meeting: _Meeting, sockets: contextlib.ExitStack) -> Joined:
    if meeting.root:
        listener = sockets.enter_context(_listen_as_root(meeting, meeting.root))
        register = run_to_end(_Desk(meeting, meeting.entry(listener)).run(listener))
    else:
        listener = sockets.enter_context(
            listen_on_any_port(this_host_only=True, ports=meeting.settings.ports)
        )
        with track(socket.socket(socket.AF_UNIX)) as door:
            try:
                door.bind(meeting.path)
            except OSError:
                raise ConfigError("another process is checking in as rank 0 of this job") from None
            door.listen(socket.SOMAXCONN)
            register = run_to_end(_Desk(meeting, meeting.entry(listener)).run(door))
    return Joined(
        register.layout(), listener, register.entries[0], register=register, keys=meeting.keys
    )


def _visit(meeting: _Meeting, sockets: contextlib.ExitStack) -> Joined:
    listener = sockets.enter_context(
        listen_on_any_port(this_host_only=meeting.local, ports=meeting.settings.ports)
    )
    mine = meeting.entry(listener)
    note = run_to_end(_Visitor(meeting, mine).run())
    try:
        fallback = None if meeting.settings.interface else meeting.root
        layout = Register.read(meeting.members, note).layout(fallback)
    except Garbled as error:
        raise ConfigError(f"the root's answer is malformed: {error}") from None
    return Joined(
        layout, listener, mine, returning=note.get("returning") is True, keys=meeting.keys
    )


def check_in(members: Members, settings: Settings, job: str, root: Address | None) -> Joined:
    place = (job, root, members.rank)
    meeting = _Meeting(members, settings, f"{job}/{_rounds[place]}", root, keys.choose(settings))
    with contextlib.ExitStack() as sockets:
        joined = (_visit if members.rank else _host)(meeting, sockets)
        sockets.pop_all()
    _rounds[place] += 1
    return joined
