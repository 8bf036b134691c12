"""Check-in through a key-value store: the user's, or torchrun's."""

import asyncio
import collections
import contextlib
import datetime
import importlib
import json
import os
import secrets
import socket
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, wait
from typing import Any, Protocol, TypeVar

from rdma_transport._addresses import Address, is_loopback
from rdma_transport._cluster import address_table, holders, keys
from rdma_transport._cluster.acceptor import run_to_end
from rdma_transport._cluster.address_table import Deadline, Entry, Joined
from rdma_transport._cluster.control import ControlMessage, Garbled, decode
from rdma_transport._cluster.launchers import Launch
from rdma_transport._cluster.layout import digest
from rdma_transport._cluster.listening import listen_on_any_port
from rdma_transport._errors import ConfigError
from rdma_transport._members import Members
from rdma_transport._settings import Settings

_Result = TypeVar("_Result")
_SLICE = 0.02
# Without `check`, a `get` that is this much slower than usual is held to await an absent key.
_SLOWEST_GET = 0.5
# A member that is checking in answers no calls yet, so it writes heartbeats to the store.
_HEARTBEAT_INTERVAL = 0.4
_HEARTBEAT_TIMEOUT = 2.0

# Endpoints made through one store, one after another, must not read each other's keys.
_rounds: collections.Counter[tuple[object, int]] = collections.Counter()
# A store that this process serves must outlive the check-in, and an id must not be reused.
_stores: dict[object, object] = {}


class Store(Protocol):
    def set(self, key: str, value: Any, /) -> object: ...
    def get(self, key: str, /) -> Any: ...


def _in_thread(call: Callable[[], _Result]) -> Future[_Result]:
    """A store's calls may block beyond the reach of Ctrl-C and of our time-outs."""
    future: Future[_Result] = Future()

    def run() -> None:
        try:
            future.set_result(call())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, name="rdma_transport store", daemon=True).start()
    return future


def _await(future: Future[_Result], deadline: Deadline) -> _Result:
    while not wait([future], _SLICE).done:
        deadline.check()
    return future.result()


def _decode(value: object) -> ControlMessage | None:
    if not isinstance(value, str | bytes | bytearray | None):
        raise Garbled(f"its get returned {value!r:.40}, which is neither bytes nor text")
    if not value:
        return None
    return decode(value.encode() if isinstance(value, str) else bytes(value))


class _PrefixStore:
    """This round's part of a store."""

    def __init__(self, store: Store, prefix: str, deadline: Deadline) -> None:
        self._store: Any = store
        self.prefix = prefix
        self.deadline = deadline
        self._reads: dict[str, Future[Any]] = {}
        self._delay = _SLICE / 4
        self.on_look: Callable[[], None] = lambda: None

    def post(self, key: str, fields: dict[str, object]) -> None:
        value = json.dumps(fields).encode()
        _await(_in_thread(lambda: self._store.set(self.prefix + key, value)), self.deadline)

    def _get_if_there(self, key: str) -> Any:
        return self._store.get(key) if self._store.check([key]) else None

    def _get_patiently(self, key: str) -> Any:
        try:
            return self._store.get(key)
        except (LookupError, TimeoutError):
            return None

    def look(self, key: str) -> ControlMessage | None:
        """None while it is not there, whether `get` then blocks, raises or returns None."""
        self.on_look()
        whole = self.prefix + key
        if hasattr(self._store, "check"):
            value = _await(_in_thread(lambda: self._get_if_there(whole)), self.deadline)
        else:
            if whole not in self._reads:
                self._reads[whole] = _in_thread(lambda: self._get_patiently(whole))
                wait([self._reads[whole]], _SLICE)
            value = self._reads.pop(whole).result() if self._reads[whole].done() else None
        return _decode(value)

    def read(self, key: str) -> ControlMessage | None:
        """The present value of a key that is known to be set."""
        return _decode(
            _await(_in_thread(lambda: self._get_patiently(self.prefix + key)), self.deadline)
        )

    def recall(self, key: str) -> ControlMessage | None:
        """As `look`, where absence counts, so that a slow `get` must not pass for a blocked one."""
        message = self.look(key)
        if (read := self._reads.get(self.prefix + key)) is None:
            return message
        started, probe = time.monotonic(), f"probe/{key}"
        self.post(probe, {"probe": True})
        _await(_in_thread(lambda: self._get_patiently(self.prefix + probe)), self.deadline)
        # Slices are counted, so that a pause of this whole process uses up only one.
        for _ in range(round((time.monotonic() - started + _SLOWEST_GET) / _SLICE)):
            if wait([read], _SLICE).done:
                break
            self.deadline.check()
        return self.look(key)

    def await_more(self, absent: list[int]) -> None:
        self.deadline.absent = absent
        self.deadline.check()
        time.sleep(self._delay)
        self._delay = min(1.5 * self._delay, 0.25)

    def arrivals(self, topic: str, ranks: Iterable[int]) -> Iterator[tuple[int, ControlMessage]]:
        absent = list(ranks)
        self._delay = _SLICE / 4
        while True:
            found = {rank: message for rank in absent if (message := self.look(f"{topic}/{rank}"))}
            yield from found.items()
            absent = [rank for rank in absent if rank not in found]
            if not absent:
                return
            self.await_more(absent)

    def gather(self, topic: str, ranks: Iterable[int]) -> dict[int, ControlMessage]:
        return dict(self.arrivals(topic, ranks))


def rank_taken(members: Members) -> ConfigError:
    reason = holders.taken(members.name, "this store, or this MASTER_ADDR:MASTER_PORT")
    return ConfigError(f"{members.name} cannot check in: {reason}")


async def _answers(holder: ControlMessage, deadline: Deadline, patience: float) -> bool:
    addresses, cluster, name = (
        Entry.read(holder).addresses(),
        holder.text("cluster"),
        holder.text("name"),
    )
    finding = asyncio.ensure_future(holders.find(addresses, cluster, name, patience))
    try:
        while not (await asyncio.wait([finding], timeout=_SLICE))[0]:
            deadline.check()
        return bool(finding.result())
    finally:
        finding.cancel()
        await asyncio.wait([finding])


def _require_free(
    prefixed: _PrefixStore, key: str, members: Members, patience: float
) -> ControlMessage | None:
    """Raises if the holder that `key` tells of is alive. Returns its last message."""
    holder = first = prefixed.recall(key)
    prefixed.deadline.obstacle = f"asking whether an earlier {members.name} is alive"
    until = time.monotonic() + _HEARTBEAT_TIMEOUT
    while first and holder and "cluster" not in holder and time.monotonic() < until:
        if holder.text("heartbeat") != first.text("heartbeat"):
            raise rank_taken(members)
        time.sleep(5 * _SLICE)
        prefixed.deadline.check()
        holder = prefixed.read(key)
    if holder and "cluster" in holder and run_to_end(_answers(holder, prefixed.deadline, patience)):
        raise rank_taken(members)
    prefixed.deadline.obstacle = ""
    return holder


def require_free(store: Store, members: Members, settings: Settings) -> None:
    """Raises if a live process has this rank from its first check-in through `store`."""
    prefixed = _PrefixStore(store, _prefix("", 0), Deadline(members, settings, "through the store"))
    _require_free(prefixed, f"holder/{members.rank}", members, holders.BRIEF_TIME)


class _Claim:
    """This process's hold on its rank while it checks in.

    A store has no atomic update, so of two that claim a rank at once, the one overwritten yields.
    """

    def __init__(self, prefixed: _PrefixStore, members: Members, here: ControlMessage) -> None:
        self._prefixed = prefixed
        self._members = members
        self._id = secrets.token_hex(16)
        self._beat()
        prefixed.post(f"here/{members.rank}", {**here, "claim": self._id})
        prefixed.on_look = self._renew

    def _beat(self) -> None:
        self._prefixed.post(f"holder/{self._members.rank}", {"heartbeat": secrets.token_hex(8)})
        self._due = time.monotonic() + _HEARTBEAT_INTERVAL

    def _renew(self) -> None:
        if time.monotonic() >= self._due:
            self.verify()
            self._beat()

    def verify(self) -> None:
        here = self._prefixed.read(f"here/{self._members.rank}")
        if here and here.get("claim") != self._id:
            raise rank_taken(self._members)

    def finish(self, entry: Entry, cluster: str) -> None:
        """From now on, the endpoint answers for itself."""
        fields = {"name": self._members.name, "cluster": cluster, **entry.fields()}
        self._prefixed.post(f"holder/{self._members.rank}", fields)


def _agree_on_attempt(prefixed: _PrefixStore, members: Members) -> str:
    """A name that no earlier run has used, for a store that outlives restarts of the whole job."""
    latest = f"attempt/{len(members.names)}"
    if last := prefixed.recall(latest):
        holder = f"{last.text('token')}/holder/{members.rank}"
        _require_free(prefixed, holder, members, holders.BRIEF_TIME)
    if members.rank == 0:
        attempt = secrets.token_hex(16)
        prefixed.post(latest, {"token": attempt})
        prefixed.gather(f"{attempt}/seen", members.others())
        prefixed.post(f"{attempt}/go", {"go": True})
        return attempt
    answered = ""
    absent: list[int] = []
    while True:
        attempt = message.text("token") if (message := prefixed.look(latest)) else ""
        # If this rank has answered it before, that was an earlier process in an earlier run.
        if attempt not in ("", answered) and not prefixed.look(f"{attempt}/seen/{members.rank}"):
            prefixed.post(f"{attempt}/seen/{members.rank}", {"seen": True})
            answered, absent = attempt, members.others()[1:]
        if answered and prefixed.look(f"{answered}/go"):
            return answered
        absent = [rank for rank in absent if not prefixed.look(f"{answered}/seen/{rank}")]
        prefixed.await_more(absent or [0])


def _launched_on_one_host(members: Members) -> bool:
    """torchrun's word for it, which no writer to the store can forge."""
    place = [
        os.environ.get(name, "").strip() for name in ("RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE")
    ]
    return place == [str(members.rank), str(len(members.names)), str(len(members.names))]


def _exchange(
    prefixed: _PrefixStore, members: Members, settings: Settings, towards: Address | None
) -> Joined:
    # Whether to listen beyond loopback is known only once everyone has said where they are.
    stack, names = address_table.network_stack(), digest(members.names)
    before, holder = prefixed.recall(f"here/{members.rank}"), None
    if before:
        holder = _require_free(prefixed, f"holder/{members.rank}", members, settings.peer_timeout)
    token = before.text("token") if before else secrets.token_hex(16)
    here = ControlMessage(stack=stack, names=names, token=token)
    if members.rank == 0:
        here["key"] = before.text("key") if before and "key" in before else keys.new_key()
    claim = _Claim(prefixed, members, here)
    places = {members.rank: here}
    for rank, place in prefixed.arrivals("here", members.others()):
        places[rank] = place
        if place.text("names") != names:
            raise ConfigError(
                f"rank {rank} was given other jobs or another size than {members.name}, or another "
                "job uses this store"
            )
    local = all(place.text("stack") == stack for place in places.values())
    # A restart must not change which key a running cluster uses.
    if holder and "hosts" in holder:
        earlier = Entry.read(holder)
        local = local and earlier.stack == stack and is_loopback(earlier.hosts[0])
    # Other users of a host can read its store.
    on_one_host = local or _launched_on_one_host(members)
    chosen = keys.choose(settings, None if on_one_host else places[0].text("key"))

    with contextlib.ExitStack() as on_failure:
        listener = on_failure.enter_context(
            listen_on_any_port(this_host_only=local, ports=settings.ports)
        )
        host, port = listener.getsockname()[:2]
        mine = Entry(stack, [host] if local else address_table.own_hosts(settings, towards), port)
        claim.verify()
        prefixed.post(f"entry/{members.rank}", mine.fields())
        messages = prefixed.gather("entry", members.others())
        entries = [
            Entry.read(messages[rank]) if rank in messages else mine for rank in sorted(places)
        ]
        layout = address_table.lay_out(members, entries, places[0].text("token"))
        # Rank 0 often serves the store, which must last until all have read it.
        if members.rank == 0:
            prefixed.gather("done", members.others())
        with contextlib.suppress(Exception):
            claim.finish(mine, layout.identity)
            prefixed.post(f"done/{members.rank}", {"done": True})
        on_failure.pop_all()
    return Joined(layout, listener, mine, returning=before is not None, keys=chosen)


def _prefix(job: str, count: int) -> str:
    return f"rdma_transport/{job}/{count}/"


def check_in(
    store: Store,
    members: Members,
    settings: Settings,
    *,
    identity: object = None,
    job: str = "",
    towards: Address | None = None,
    all_restart: bool = False,
) -> Joined:
    """With `all_restart`, members only ever start together, as they do under torchrun."""
    if not (callable(getattr(store, "set", None)) and callable(getattr(store, "get", None))):
        raise ConfigError(f"a store needs the methods set and get, which {store!r:.80} lacks")
    identity = identity or id(store)
    _stores[identity] = store
    prefix = _prefix(job, _rounds[identity, members.rank])
    prefixed = _PrefixStore(store, prefix, Deadline(members, settings, "through the store"))
    try:
        if all_restart:
            prefixed.prefix += f"{_agree_on_attempt(prefixed, members)}/"
        joined = _exchange(prefixed, members, settings, towards)
    except (Garbled, RuntimeError) as error:
        raise ConfigError(f"{members.name} cannot check in through the store: {error}") from error
    _rounds[identity, members.rank] += 1
    return joined


# ---- torch's store ----


def _await_master(master: Address, deadline: Deadline) -> None:
    """torch would retry too, but with pages of C++ warnings and no word of who is missing."""

    def knock() -> str:
        try:
            socket.create_connection(master, timeout=5).close()
        except OSError as error:
            return str(error)
        return ""

    while obstacle := _await(_in_thread(knock), deadline):
        deadline.obstacle = obstacle
        deadline.check()
        time.sleep(5 * _SLICE)


def check_in_with_torch(
    launch: Launch, master: Address, members: Members, settings: Settings
) -> Joined:
    distributed = importlib.import_module("torch.distributed")
    serving = launch.rank == 0 and not launch.master_is_served
    deadline = Deadline(members, settings, f"at MASTER_ADDR:MASTER_PORT, {master}")
    deadline.absent = [0]

    def connect() -> Any:
        # With multi_tenant, init_process_group can share the server, before us or after.
        return distributed.TCPStore(
            *master,
            is_master=serving,
            timeout=datetime.timedelta(seconds=min(settings.connect_timeout, 1e6)),
            wait_for_workers=False,
            multi_tenant=True,
        )

    if master not in _stores:
        if not serving:
            _await_master(master, deadline)
        try:
            _stores[master] = _await(_in_thread(connect), deadline)
        except RuntimeError as error:
            busy = "another job seems to use that address: " if "EADDRINUSE" in str(error) else ""
            raise ConfigError(
                f"torch's store at {master} cannot be joined: {busy}{error}"
            ) from error
    store: Any = _stores[master]
    return check_in(
        store,
        members,
        settings,
        identity=master,
        job=launch.job,
        towards=master,
        all_restart=launch.master_is_served,
    )
