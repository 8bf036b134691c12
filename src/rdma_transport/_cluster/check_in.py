"""Check-in: every member gives its entry to rank 0, the root, and gets the address table.

root.py and store.py differ only in how members learn where the root is.
"""

import asyncio
import bisect
import contextlib
import functools
import resource
import select
import socket
from collections.abc import Sequence
from dataclasses import dataclass

from rdma_transport._addresses import Address, require_same_user
from rdma_transport._cluster import holders, keys
from rdma_transport._cluster.acceptor import Acceptor, handshake_time
from rdma_transport._cluster.address_table import AddressTable, Entry
from rdma_transport._cluster.control import (
    MAX_MESSAGE,
    BootstrapSocket,
    ControlMessage,
    Garbled,
    encode,
)
from rdma_transport._cluster.deadline import MOST_NAMED, Deadline
from rdma_transport._cluster.dialling import call_each_address
from rdma_transport._cluster.handshake import Handshake, Refusal, expect, refuse
from rdma_transport._cluster.layout import digest
from rdma_transport._errors import ConfigError, PeerLostError
from rdma_transport._members import Members
from rdma_transport._settings import Settings

_RETRY_DELAY = 0.05
# How long either side waits for a reply that it can do without.
_ANSWER_TIME = 1.0
_SPARE_DESCRIPTORS = 512
_BYTES_PER_ENTRY = 2048
_NO_RESTART = "members of a running cluster are calling, but the root cannot restart alone"


@dataclass(frozen=True)
class Meeting:
    """What the root and its clients must agree on."""

    members: Members
    settings: Settings
    job: str
    keys: keys.Keys
    # What a second job would be sharing, for the error that refuses it.
    shared: str = "this root"


def _allow_descriptors(count: int) -> None:
    """The root holds a socket for each member, and the soft limit is often only 1,024."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft < count + _SPARE_DESCRIPTORS:
        resource.setrlimit(resource.RLIMIT_NOFILE, (min(soft + count, hard), hard))


class _Waiters:
    """The sockets of the members that wait for the rest.

    They have an epoll object of their own, since the event loop would scan them all at each step.
    """

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._epoll = select.epoll()
        self._waits: dict[int, asyncio.Event] = {}
        self._loop.add_reader(self._epoll, self._wake_readable)

    async def wait(self, sock: BootstrapSocket) -> None:
        """Until it is readable, or `wake_all` is called."""
        descriptor = sock.socket.fileno()
        self._epoll.register(descriptor, select.EPOLLIN | select.EPOLLONESHOT)
        self._waits[descriptor] = asyncio.Event()
        try:
            await self._waits[descriptor].wait()
        finally:
            del self._waits[descriptor]
            if not self._epoll.closed:
                self._epoll.unregister(descriptor)

    def _wake_readable(self) -> None:
        for descriptor, _ in self._epoll.poll(0):
            self._waits[descriptor].set()

    def wake_all(self) -> None:
        for event in self._waits.values():
            event.set()

    def close(self) -> None:
        self._loop.remove_reader(self._epoll)
        self._epoll.close()


class Root:
    """Rank 0's side."""

    def __init__(self, meeting: Meeting, mine: Entry, token: str, deadline: Deadline) -> None:
        self._meeting = meeting
        self._handshake = Handshake(meeting.keys)
        self._table = AddressTable(meeting.members, meeting.job, token, {0: mine})
        self._deadline = deadline
        # The ranks that have not checked in, in order.
        self._absent = meeting.members.others()
        self._complete = asyncio.Event()
        # The last control message to every member, once it is known.
        self._outcome = b""
        self._hint = ""

    async def run(self, listener: socket.socket) -> AddressTable:
        _allow_descriptors(len(self._absent))
        self._waiters = _Waiters()
        self._acceptor = Acceptor(listener, self._meeting.members.name, self._serve)
        self._deadline.refresh = self._refresh
        with contextlib.closing(self._waiters):
            async with self._acceptor:
                try:
                    await self._await_everyone()
                except ConfigError as error:
                    await self._finish(encode("refuse", cause="config", reason=str(error)))
                    raise
                except asyncio.CancelledError:
                    await self._finish(self._encode_waiting(last=True))
                    raise
                finally:
                    self._deadline.refresh = None
                self._deadline.lift()
                table = encode("address_table", **self._table.fields())
                await self._finish(table, handshake_time(self._meeting.settings))
        return self._table

    async def _await_everyone(self) -> None:
        await self._complete.wait()

    async def _finish(self, outcome: bytes, seconds: float = _ANSWER_TIME) -> None:
        self._outcome = outcome
        self._waiters.wake_all()
        # Whoever calls from now on wants a link, and must wait for the endpoint.
        await self._acceptor.finish(seconds)

    async def _refresh(self) -> None:
        self._deadline.set_absent(self._absent)
        if self._absent:
            self._deadline.obstacle = self._acceptor.last_refusal or self._hint

    def _encode_waiting(self, *, last: bool = False) -> bytes:
        return encode(
            "waiting", absent=self._absent[:MOST_NAMED], count=len(self._absent), last=last
        )

    async def _serve(self, sock: BootstrapSocket) -> None:
        if sock.socket.family == socket.AF_UNIX:
            require_same_user(sock.socket)
        members, entries = self._meeting.members, self._table.entries
        async with asyncio.timeout(handshake_time(self._meeting.settings)):
            hello = await self._handshake.hear(sock)
            if "probe" in hello:
                return await holders.answer(sock, hello, self._table.identity, members.name, "root")
            # The last member to check in may call for a link before the root has finished.
            if "job" not in hello:
                self._on_call_for_link()
                raise await refuse(sock, "busy", "members are still checking in there")
            rank, entry = await self._identify(sock, hello)
        sock.trusted = True
        if self._complete.is_set():
            raise await refuse(sock, "busy", "the check-in there is ending")
        if rank in entries:
            reason = holders.taken(members.names[rank], self._meeting.shared)
            raise await refuse(sock, "config", reason)
        entries[rank] = entry
        del self._absent[bisect.bisect_left(self._absent, rank)]
        if not self._absent:
            self._complete.set()
        try:
            await self._answer_queries(sock)
        finally:
            if not (self._complete.is_set() or self._outcome):
                del entries[rank]
                bisect.insort(self._absent, rank)
        await sock.send_encoded(self._outcome)
        # Closing with a query unread would reset the connection, and lose what is still to go.
        sock.socket.shutdown(socket.SHUT_WR)
        if self._complete.is_set():
            await self._await_hang_up(sock)

    def _on_call_for_link(self) -> None:
        self._hint = _NO_RESTART

    async def _identify(self, sock: BootstrapSocket, hello: ControlMessage) -> tuple[int, Entry]:
        return await self._table.identify(sock, hello, self._handshake)

    async def _answer_queries(self, sock: BootstrapSocket) -> None:
        """Says who is absent, now and whenever the member asks, until there is an outcome."""
        await sock.send_encoded(self._encode_waiting())
        while not self._outcome:
            await self._waiters.wait(sock)
            if not self._outcome:
                async with asyncio.timeout(handshake_time(self._meeting.settings)):
                    await expect(sock, "query")
                await sock.send_encoded(self._encode_waiting())

    async def _await_hang_up(self, sock: BootstrapSocket) -> None:
        async with asyncio.timeout(_ANSWER_TIME):
            while True:
                await self._waiters.wait(sock)
                if not sock.socket.recv(MAX_MESSAGE):
                    return


class Client:
    """Every other rank's side. `root` is the root's addresses, or the path of its Unix socket."""

    def __init__(
        self, meeting: Meeting, mine: Entry, root: Sequence[Address] | bytes, deadline: Deadline
    ) -> None:
        self._meeting = meeting
        self._mine = mine
        self._root = root
        self._deadline = deadline
        self._names_digest = digest(meeting.members.names)
        self._answered = asyncio.Event()
        # Whether a call is in progress, and whether the root has shaken hands on it.
        self.calling = self.admitted = False

    async def run(self) -> tuple[AddressTable, bool]:
        """The table, and whether the cluster had formed already."""
        while True:
            failures: list[str] = []
            try:
                message = await self._call(failures)
            except (OSError, Refusal) as error:
                self._give_up_if_final(error)
                failures.append(str(error) or "no answer")
                message = None
            if message:
                break
            self._deadline.obstacle = "; ".join(failures[:4])
            await asyncio.sleep(_RETRY_DELAY)
        try:
            table = AddressTable.read(self._meeting.members, message)
        except Garbled as error:
            raise ConfigError(f"the root's answer is malformed: {error}") from None
        return table, message.get("returning") is True

    async def _call(self, failures: list[str]) -> ControlMessage | None:
        if not isinstance(self._root, bytes):
            return await call_each_address(
                self._root, self._check_in, failures, past_strangers=True
            )
        with BootstrapSocket(socket.socket(socket.AF_UNIX)) as sock:
            if sock.socket.connect_ex(self._root):
                return None
            require_same_user(sock.socket)
            return await self._check_in(sock)

    def _give_up_if_final(self, error: Exception) -> None:
        names = self._meeting.members.names
        text = f"{self._meeting.members.name} cannot check in with {names[0]}: {error}"
        if isinstance(error, Refusal) and error.cause == "secret":
            raise PeerLostError(text, peer=names[0]) from None
        if isinstance(error, Refusal) and error.cause == "config":
            raise ConfigError(text, peer=names[0]) from None

    async def _check_in(self, sock: BootstrapSocket) -> ControlMessage:
        self.calling = True
        try:
            async with asyncio.timeout(handshake_time(self._meeting.settings)):
                await Handshake(self._meeting.keys).call(
                    sock,
                    job=self._meeting.job,
                    names=self._names_digest,
                    rank=self._meeting.members.rank,
                    **self._mine.fields(),
                )
            self.admitted = True
            self._deadline.obstacle = ""
            return await self._await_table(sock)
        finally:
            self.calling = self.admitted = False

    async def _await_table(self, sock: BootstrapSocket) -> ControlMessage:
        size = len(self._meeting.members.names)
        limit = MAX_MESSAGE + _BYTES_PER_ENTRY * size
        last = False
        try:
            while True:
                message = await expect(sock, "address_table", "waiting", limit=limit)
                if message["type"] == "address_table":
                    return message
                listed = message.field("absent", list)
                absent = [rank for rank in listed if type(rank) is int and 0 <= rank < size]
                self._deadline.set_absent(absent or [0], message.count("count", size))
                last = message.get("last") is True
                self._answered.set()
                self._deadline.refresh = functools.partial(self._query, sock)
        finally:
            self._deadline.refresh = None
            self._answered.set()
            # Unless the root said who was absent as it gave up, the list is out of date.
            if not last:
                self._deadline.set_absent([0])

    async def _query(self, sock: BootstrapSocket) -> None:
        self._answered.clear()
        with contextlib.suppress(OSError):
            async with asyncio.timeout(_ANSWER_TIME):
                await sock.send("query")
                await self._answered.wait()
