"""Check-in through a key-value store: the user's, or torchrun's."""

import collections
import contextlib
import datetime
import importlib
import json
import secrets
import socket
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, wait
from typing import Any, Protocol, TypeVar

from rdma_transport._addresses import Address
from rdma_transport._cluster import roster
from rdma_transport._cluster.launchers import Launch
from rdma_transport._cluster.layout import digest
from rdma_transport._cluster.line import Garbled, Note, decode
from rdma_transport._cluster.listening import listen_on_any_port
from rdma_transport._cluster.roster import Entry, Joined, Vigil
from rdma_transport._errors import ConfigError
from rdma_transport._members import Members
from rdma_transport._settings import Settings

_Result = TypeVar("_Result")
_SLICE = 0.02
# Without `check`, a `get` that is this much slower than usual is held to await an absent key.
_SLOWEST_GET = 0.5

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


def _await(future: Future[_Result], vigil: Vigil) -> _Result:
    while not wait([future], _SLICE).done:
        vigil.check()
    return future.result()


class _Board:
    """This round's part of a store."""

    def __init__(self, store: Store, prefix: str, vigil: Vigil) -> None:
        self._store: Any = store
        self.prefix = prefix
        self._vigil = vigil
        self._reads: dict[str, Future[Any]] = {}
        self._delay = _SLICE / 4

    def post(self, key: str, fields: dict[str, object]) -> None:
        value = json.dumps(fields).encode()
        _await(_in_thread(lambda: self._store.set(self.prefix + key, value)), self._vigil)

    def _get_if_there(self, key: str) -> Any:
        return self._store.get(key) if self._store.check([key]) else None

    def _get_patiently(self, key: str) -> Any:
        try:
            return self._store.get(key)
        except (LookupError, TimeoutError):
            return None

    def look(self, key: str) -> Note | None:
        """None while it is not there, whether `get` then blocks, raises or returns None."""
        whole = self.prefix + key
        if hasattr(self._store, "check"):
            value = _await(_in_thread(lambda: self._get_if_there(whole)), self._vigil)
        else:
            if whole not in self._reads:
                self._reads[whole] = _in_thread(lambda: self._get_patiently(whole))
                wait([self._reads[whole]], _SLICE)
            value = self._reads.pop(whole).result() if self._reads[whole].done() else None
        if not isinstance(value, str | bytes | bytearray | None):
            raise Garbled(f"its get returned {value!r:.40}, which is neither bytes nor text")
        if not value:
            return None
        return decode(value.encode() if isinstance(value, str) else bytes(value))

    def recall(self, key: str) -> Note | None:
        """As `look`, where absence counts, so that a slow `get` must not pass for a blocked one."""
        note = self.look(key)
        if (read := self._reads.get(self.prefix + key)) is None:
            return note
        started, probe = time.monotonic(), f"probe/{key}"
        self.post(probe, {"probe": True})
        _await(_in_thread(lambda: self._get_patiently(self.prefix + probe)), self._vigil)
        # Slices are counted, so that a pause of this whole process uses up only one.
        for _ in range(round((time.monotonic() - started + _SLOWEST_GET) / _SLICE)):
            if wait([read], _SLICE).done:
                break
            self._vigil.check()
        return self.look(key)

    def await_more(self, absent: list[int]) -> None:
        self._vigil.absent = absent
        self._vigil.check()
        time.sleep(self._delay)
        self._delay = min(1.5 * self._delay, 0.25)

    def arrivals(self, topic: str, ranks: Iterable[int]) -> Iterator[tuple[int, Note]]:
        absent = list(ranks)
        self._delay = _SLICE / 4
        while True:
            found = {rank: note for rank in absent if (note := self.look(f"{topic}/{rank}"))}
            yield from found.items()
            absent = [rank for rank in absent if rank not in found]
            if not absent:
                return
            self.await_more(absent)

    def gather(self, topic: str, ranks: Iterable[int]) -> dict[int, Note]:
        return dict(self.arrivals(topic, ranks))


def _agree_on_attempt(board: _Board, members: Members) -> str:
    """A name that no earlier run has used, for a store that outlives restarts of the whole job."""
    latest = f"attempt/{len(members.names)}"
    if members.rank == 0:
        attempt = secrets.token_hex(16)
        board.post(latest, {"token": attempt})
        board.gather(f"{attempt}/seen", members.others())
        board.post(f"{attempt}/go", {"go": True})
        return attempt
    answered = ""
    absent: list[int] = []
    while True:
        attempt = note.text("token") if (note := board.look(latest)) else ""
        # If this rank has answered it before, that was an earlier process in an earlier run.
        if attempt not in ("", answered) and not board.look(f"{attempt}/seen/{members.rank}"):
            board.post(f"{attempt}/seen/{members.rank}", {"seen": True})
            answered, absent = attempt, members.others()[1:]
        if answered and board.look(f"{answered}/go"):
            return answered
        absent = [rank for rank in absent if not board.look(f"{answered}/seen/{rank}")]
        board.await_more(absent or [0])


def _exchange(
    board: _Board, members: Members, settings: Settings, towards: Address | None
) -> Joined:
    # Whether to listen beyond loopback is known only once everyone has said where they are.
    stack, names = roster.network_stack(), digest(members.names)
    before = board.recall(f"here/{members.rank}")
    token = before.text("token") if before else secrets.token_hex(16)
    here = Note(stack=stack, names=names, token=token)
    board.post(f"here/{members.rank}", here)
    places = {members.rank: here}
    for rank, place in board.arrivals("here", members.others()):
        places[rank] = place
        if place.text("names") != names:
            raise ConfigError(
                f"rank {rank} was given other jobs or another size than {members.name}"
            )
    local = all(place.text("stack") == stack for place in places.values())

    with contextlib.ExitStack() as on_failure:
        listener = on_failure.enter_context(
            listen_on_any_port(this_host_only=local, ports=settings.ports)
        )
        host, port = listener.getsockname()[:2]
        mine = Entry(stack, [host] if local else roster.own_hosts(settings, towards), port)
        board.post(f"entry/{members.rank}", mine.fields())
        notes = board.gather("entry", members.others())
        entries = [Entry.read(notes[rank]) if rank in notes else mine for rank in sorted(places)]
        # Rank 0 often serves the store, which must last until all have read it.
        if members.rank:
            with contextlib.suppress(Exception):
                board.post(f"done/{members.rank}", {"done": True})
        else:
            board.gather("done", members.others())
        on_failure.pop_all()
    layout = roster.lay_out(members, entries, places[0].text("token"))
    return Joined(layout, listener, mine, returning=before is not None)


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
    prefix = f"rdma_transport/{job}/{_rounds[identity, members.rank]}/"
    board = _Board(store, prefix, Vigil(members, settings, "through the store"))
    try:
        if all_restart:
            board.prefix += f"{_agree_on_attempt(board, members)}/"
        joined = _exchange(board, members, settings, towards)
    except (Garbled, RuntimeError) as error:
        raise ConfigError(f"{members.name} cannot check in through the store: {error}") from error
    _rounds[identity, members.rank] += 1
    return joined


# ---- torch's store ----


def _await_master(master: Address, vigil: Vigil) -> None:
    """torch would retry too, but with pages of C++ warnings and no word of who is missing."""

    def knock() -> str:
        try:
            socket.create_connection(master, timeout=5).close()
        except OSError as error:
            return str(error)
        return ""

    while obstacle := _await(_in_thread(knock), vigil):
        vigil.obstacle = obstacle
        vigil.check()
        time.sleep(5 * _SLICE)


def check_in_with_torch(
    launch: Launch, master: Address, members: Members, settings: Settings
) -> Joined:
    distributed = importlib.import_module("torch.distributed")
    serving = launch.rank == 0 and not launch.master_is_served
    vigil = Vigil(members, settings, f"at MASTER_ADDR:MASTER_PORT, {master}")
    vigil.absent = [0]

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
            _await_master(master, vigil)
        try:
            _stores[master] = _await(_in_thread(connect), vigil)
        except RuntimeError as error:
            raise ConfigError(f"torch's store at {master} cannot be joined: {error}") from error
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
