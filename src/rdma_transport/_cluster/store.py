"""Check-in where a key-value store, the user's or torchrun's, says where the root is.

The root listens on loopback alone until a member on another host asks for more. Once all have
checked in it leaves their entries in the store, so that any of them, itself too, can restart.
"""

import asyncio
import collections
import contextlib
import os
import secrets
import socket
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace

from rdma_transport._addresses import Address
from rdma_transport._cluster import address_table, holders, keys, version_1
from rdma_transport._cluster.address_table import AddressTable, Entry, Joined
from rdma_transport._cluster.check_in import Client, Meeting, Root
from rdma_transport._cluster.control import BootstrapSocket, ControlMessage, Garbled
from rdma_transport._cluster.deadline import Deadline, first_of
from rdma_transport._cluster.handshake import Refusal
from rdma_transport._cluster.layout import Layout, digest
from rdma_transport._cluster.listening import listen_on_any_port
from rdma_transport._cluster.store_client import Store, StoreClient, poll_delays
from rdma_transport._errors import ConfigError
from rdma_transport._members import Members
from rdma_transport._settings import Settings

_SHARED = "this store, or this MASTER_ADDR:MASTER_PORT"

# Endpoints made through one store, one after another, must not read each other's keys.
_rounds: collections.Counter[tuple[int, int]] = collections.Counter()
# A store that this process serves must outlive the check-in, and an id must not be reused.
_stores: dict[int, Store] = {}


@dataclass(frozen=True)
class _Record:
    """What the root publishes in the store."""

    token: str
    key: str
    names: str
    size: int
    cluster: str
    name: str
    entry: Entry
    # Whether members listen on loopback alone.
    local: bool
    formed: bool = False

    def fields(self) -> dict[str, object]:
        fields = asdict(self)
        return {**fields.pop("entry"), **fields}

    @classmethod
    def read(cls, value: ControlMessage) -> "_Record":
        return cls(
            token=value.text("token"),
            key=value.text("key"),
            names=value.text("names"),
            size=value.count("size"),
            cluster=value.text("cluster"),
            name=value.text("name"),
            entry=Entry.read(value),
            local=value.field("local", bool),
            formed=value.field("formed", bool),
        )

    @property
    def remote_key(self) -> str:
        return f"{self.token}/remote"

    def member_key(self, rank: int) -> str:
        return f"{self.token}/member/{rank}"

    def meeting(self, members: Members, settings: Settings) -> Meeting:
        """The token is the key of the check-in alone. Links prove the job's key."""
        proved = keys.Keys((self.token.encode(),), "the token in the store")
        job = digest([self.token, "local" if self.local else "remote"])
        return Meeting(members, settings, job, proved, _SHARED)


def rank_taken(members: Members) -> ConfigError:
    return ConfigError(f"{members.name} cannot check in: {holders.taken(members.name, _SHARED)}")


def _other_names(who: str, than: str) -> ConfigError:
    return ConfigError(
        f"{who} was given other jobs or another size than {than}, or another job uses this store"
    )


def _launched_on_one_host(members: Members) -> bool:
    """torchrun's word for it, which no writer to the store can forge."""
    place = [
        os.environ.get(name, "").strip() for name in ("RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE")
    ]
    return place == [str(members.rank), str(len(members.names)), str(len(members.names))]


class _PublishedRoot(Root):
    """A root that keeps its record in the store."""

    def __init__(
        self,
        store: StoreClient,
        key: str,
        record: _Record,
        meeting: Meeting,
        deadline: Deadline,
        watch: version_1.Watch,
    ) -> None:
        super().__init__(meeting, record.entry, record.token, deadline)
        self._store = store
        self._key = key
        self._watch = watch
        self._record = record
        self._mismatch: ConfigError | None = None

    async def _await_everyone(self) -> None:
        store, record, members = self._store, self._record, self._meeting.members
        await store.set(self._key, record.fields())
        await first_of(self._poll_until_complete(), self._watch.run(lambda: self._absent))
        self._deadline.obstacle = "the store has not taken the members' addresses"
        for rank, entry in self._table.entries.items():
            await store.set(record.member_key(rank), _holder(members.names[rank], entry))
        await store.set(self._key, replace(record, formed=True).fields())

    async def _poll_until_complete(self) -> None:
        store, record = self._store, self._record
        for delay in poll_delays():
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(delay):
                    await self._complete.wait()
            # A store has no atomic update, so of two roots, the one overwritten yields.
            if (await store.wait_for(self._key)).text("token") != record.token:
                raise _Overwritten
            if self._complete.is_set():
                return
            if self._mismatch:
                raise self._mismatch
            if record.local and (await store.wait_for(record.remote_key)).field("remote", bool):
                raise _RemoteMember

    def _on_call_for_link(self) -> None:
        """Only a root that has no store cannot restart."""

    async def _identify(self, sock: BootstrapSocket, hello: ControlMessage) -> tuple[int, Entry]:
        try:
            return await super()._identify(sock, hello)
        except Refusal as refusal:
            # That member gives up, so if it is one of the absent, waiting would be in vain.
            if refusal.cause == "config" and (rank := hello.count("rank")) in self._absent:
                self._mismatch = _other_names(f"rank {rank}", self._meeting.members.name)
            raise


class _RemoteMember(Exception):
    """A member is on another host than the root, which listens on loopback."""


class _Overwritten(Exception):
    """Another process has published itself as the root."""


def _holder(name: str, entry: Entry) -> dict[str, object]:
    return {"name": name, **entry.fields()}


class _CheckIn:
    """One member's check-in. With `all_restart`, a formed cluster is of an earlier run."""

    def __init__(
        self,
        store: StoreClient,
        members: Members,
        settings: Settings,
        towards: Address | None = None,
        all_restart: bool = False,
    ) -> None:
        self._store = store
        self._members = members
        self._settings = settings
        self._towards = towards
        self._all_restart = all_restart
        # An elastic job's size changes from one run to the next.
        self._record_key = f"root/{len(members.names)}" if all_restart else "root"
        self._stack = address_table.network_stack()
        self._listener: socket.socket | None = None
        self._client: Client | None = None
        self._watch = version_1.Watch(store, members, torchrun=all_restart)
        # How long a silent member of a formed cluster keeps its rank.
        self.patience = holders.BRIEF_TIME if all_restart else settings.peer_timeout
        self.deadline = Deadline(members, settings, "through the store")

    async def run(self) -> Joined:
        if self._members.rank == 0:
            return await self._join_as_root()
        return await first_of(self._join_as_client(), self._watch.run(self._awaited_root))

    def _awaited_root(self) -> list[int]:
        return [] if self._client and self._client.admitted else [0]

    def close_listener(self) -> None:
        if self._listener:
            self._listener.close()
            self._listener = None

    def _listen(self, local: bool) -> tuple[socket.socket, Entry]:
        """Keeps its port if it listens already, since `ports` may have none to spare."""
        kept = [self._listener.getsockname()[1]] if self._listener else None
        self.close_listener()
        if kept:
            with contextlib.suppress(ConfigError):
                self._listener = listen_on_any_port(this_host_only=local, ports=kept)
        if not self._listener:
            self._listener = listen_on_any_port(this_host_only=local, ports=self._settings.ports)
        return self._listener, Entry.of(self._listener, self._settings, self._towards)

    def _joined(
        self, record: _Record, layout: Layout, mine: Entry, *, returning: bool = False
    ) -> Joined:
        # Other users of a host can read its store.
        on_one_host = self._is_local(record) or _launched_on_one_host(self._members)
        chosen = keys.choose(self._settings, None if on_one_host else record.key)
        return Joined(layout, self._listener, mine, returning=returning, keys=chosen)

    def _is_local(self, record: _Record) -> bool:
        return record.local and record.entry.stack == self._stack

    async def _read_record(self) -> _Record:
        return _Record.read(await self._store.wait_for(self._record_key))

    async def require_free(self) -> _Record | None:
        """Raises if a live process has this rank. Returns the store's record, if it has one."""
        value = await self._store.get_if_set(self._record_key)
        record = _Record.read(value) if value else None
        while record:
            await self._probe_holder(record)
            # A root does not answer for a moment whenever it changes its record.
            if record == (record := await self._read_record()):
                break
        return record

    async def _probe_holder(self, record: _Record) -> None:
        rank = self._members.rank
        if record.formed and rank < record.size:
            holder = await self._store.wait_for(record.member_key(rank))
            name, entry = holder.text("name"), Entry.read(holder)
        elif rank == 0:
            name, entry = record.name, record.entry
        else:
            return
        patience = self.patience if record.formed else holders.BRIEF_TIME
        self.deadline.obstacle = f"asking whether an earlier {self._members.name} is alive"
        if await holders.find(entry.addresses(), record.cluster, name, patience):
            raise rank_taken(self._members)
        self.deadline.obstacle = ""

    async def _join_as_root(self) -> Joined:
        members = self._members
        earlier = await self.require_free()
        if earlier and earlier.formed and not self._all_restart:
            return await self._rejoin(earlier)
        token = secrets.token_hex(16)
        listener, mine = self._listen(local=True)
        record = _Record(
            token=token,
            key=keys.new_key(),
            names=digest(members.names),
            size=len(members.names),
            cluster=address_table.cluster_identity(members, token),
            name=members.name,
            entry=mine,
            local=True,
        )
        # Set beforehand, since reading an absent key may block.
        await self._store.set(record.remote_key, {"remote": False})
        while True:
            meeting = record.meeting(members, self._settings)
            root = _PublishedRoot(
                self._store, self._record_key, record, meeting, self.deadline, self._watch
            )
            try:
                return self._joined(record, (await root.run(listener)).layout(), mine)
            except _RemoteMember:
                listener, mine = self._listen(local=False)
                record = replace(record, entry=mine, local=False)
            except _Overwritten:
                raise rank_taken(members) from None

    async def _join_as_client(self) -> Joined:
        record = await self._read_record()
        while True:
            if record.formed:
                # The holder's port may have become this process's own.
                self.close_listener()
                await self._probe_holder(record)
                if not self._all_restart:
                    return await self._rejoin(record)
                record = await self._next_record(record)
            elif record.local and not self._is_local(record):
                await self._store.set(record.remote_key, {"remote": True})
                record = await self._next_record(record)
            else:
                _, mine = self._listen(record.local)
                outcome = await self._call_root(record, mine)
                if isinstance(outcome, AddressTable):
                    return self._joined(record, outcome.layout(), mine)
                record = outcome

    async def _call_root(self, record: _Record, mine: Entry) -> AddressTable | _Record:
        """Until the root sends the table, or the store has a newer record."""
        meeting = record.meeting(self._members, self._settings)
        addresses = record.entry.addresses_from_here()
        self._client = client = Client(meeting, mine, addresses, self.deadline)
        outcome: tuple[AddressTable, bool] | _Record = await first_of(
            client.run(), self._next_record(record, client)
        )
        return outcome if isinstance(outcome, _Record) else outcome[0]

    async def _next_record(self, record: _Record, client: Client | None = None) -> _Record:
        delays = poll_delays()
        while True:
            await asyncio.sleep(next(delays))
            if client and client.admitted:
                continue
            latest = await self._read_record()
            # The table may be on its way, on a call that is in progress.
            awaited = client and client.calling and latest == replace(record, formed=True)
            if latest != record and not awaited:
                return latest

    async def _rejoin(self, record: _Record) -> Joined:
        """Takes an ended member's place, without the root, which may be the one that has ended.

        It writes before it reads, so of two that restart at once, one at least finds the other.
        """
        members = self._members
        if record.names != digest(members.names):
            raise _other_names(members.name, "rank 0")
        self.deadline.set_absent([])
        self.deadline.obstacle = "the store has not given the members' addresses"
        _, mine = self._listen(self._is_local(record))
        await self._store.set(record.member_key(members.rank), _holder(members.name, mine))
        entries = {
            rank: Entry.read(await self._store.wait_for(record.member_key(rank)))
            for rank in [*members.others(), members.rank]
        }
        # Of two that take one place at once, the one overwritten yields.
        if entries[members.rank] != mine:
            raise rank_taken(members)
        layout = AddressTable(members, "", record.token, entries).layout()
        return self._joined(record, layout, mine, returning=True)


def _prefix(job: str, count: int) -> str:
    return f"rdma_transport/{job}/{count}/"


@contextlib.contextmanager
def _open(store: Store, prefix: str, members: Members) -> Iterator[StoreClient]:
    with contextlib.closing(StoreClient(store, prefix)) as client:
        try:
            yield client
        except (Garbled, RuntimeError) as error:
            raise ConfigError(
                f"{members.name} cannot check in through the store: {error}"
            ) from error
        # The caller may close the store next, and a last read may be in progress.
        client.close(holders.BRIEF_TIME)


def require_free(store: Store, members: Members, settings: Settings) -> bool:
    """Raises if a live process has this rank from its first check-in through `store`.

    False if that cluster has not formed, so that only its root could be asked.
    """
    with _open(store, _prefix("", 0), members) as client:
        earlier = _CheckIn(client, members, settings)
        earlier.patience = holders.BRIEF_TIME
        record = earlier.deadline.run(earlier.require_free)
    return bool(record and record.formed)


def check_in(
    store: Store,
    members: Members,
    settings: Settings,
    *,
    job: str = "",
    towards: Address | None = None,
    all_restart: bool = False,
) -> Joined:
    """With `all_restart`, members only ever start together, as they do under torchrun."""
    if not (callable(getattr(store, "set", None)) and callable(getattr(store, "get", None))):
        raise ConfigError(f"a store needs the methods set and get, which {store!r:.80} lacks")
    identity = id(store)
    _stores[identity] = store
    prefix = _prefix(job, _rounds[identity, members.rank])
    with contextlib.ExitStack() as on_failure:
        with _open(store, prefix, members) as client:
            attempt = _CheckIn(client, members, settings, towards, all_restart)
            on_failure.callback(attempt.close_listener)
            joined = attempt.deadline.run(attempt.run)
        on_failure.pop_all()
    _rounds[identity, members.rank] += 1
    return joined
