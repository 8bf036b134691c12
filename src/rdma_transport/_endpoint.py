"""An endpoint: one member's engine, connection manager and callback threads."""

import contextlib
import os
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from types import TracebackType
from typing import Any, Self

from rdma_transport import _arguments, _core, _exit
from rdma_transport._callbacks import Callbacks
from rdma_transport._cluster import control, generations, guest_address, joining
from rdma_transport._cluster.address_table import Joined
from rdma_transport._cluster.connection_manager import ConnectionManager
from rdma_transport._cluster.layout import ClusterSpec
from rdma_transport._cluster.store_client import Store
from rdma_transport._errors import ConfigError, logger, show
from rdma_transport._guest_names import Guest
from rdma_transport._members import list_names
from rdma_transport._settings import read_settings
from rdma_transport._threads import refuse_green_threads, run_shielded
from rdma_transport._tracing import Tracer

_SLICE = 0.1
# For calls that carry an abort to members that were not linked, and for the last callbacks.
_GRACE = 2.0
_PEER_STATS = (
    "transport",
    "bytes_sent",
    "bytes_received",
    "bytes_staged",
    "sent",
    "received",
    "lanes",
)

_open: dict[int, "Endpoint"] = {}


class Endpoint(_core.Scope):
    """One member of a cluster. It listens at once, and links to the others on first use."""

    def __init__(
        self,
        cluster: ClusterSpec | None = None,
        name: str | None = None,
        *,
        jobs: Mapping[str, int] | None = None,
        store: Store | None = None,
        rank: int | None = None,
        size: int | None = None,
        **settings: object,
    ) -> None:
        refuse_green_threads()
        self._settings = read_settings(settings)
        self._close_callbacks: list[Callable[[], object]] = []
        self._leaving = self._closed = False
        # The lock guards the opening and releasing of the resources.
        self._lock = threading.RLock()
        self._resources = contextlib.ExitStack()
        request = joining.Request(cluster, name, jobs, store, rank, size)
        joined = None
        try:
            joined = joining.join(request, self._settings)
            run_shielded(lambda: self._start(joined))
        except BaseException:
            self._release()
            if joined and joined.listener:
                joined.listener.close()
            raise

    def _start(self, joined: Joined) -> None:
        with self._lock:
            if self._closed:
                return
            self._members = joined.layout.members
            self._engine = engine = _core.Engine(self._members, self._settings)
            engine.hosts = joined.layout.hosts
            super().__init__(engine, "")
            with contextlib.ExitStack() as undo:
                undo.callback(engine.close)
                self._tracer = Tracer(engine, self._members, self._settings.trace)
                undo.pop_all()
            # Released in reverse, so that the trace records the engine's closing.
            self._resources.callback(_open.pop, id(self), None)
            self._resources.callback(self._tracer.stop)
            self._resources.callback(generations.retire, joined, engine)
            self._resources.callback(engine.close)
            generations.inherit(joined, engine)
            self._callbacks = Callbacks(engine)
            self._callbacks.start()
            self._connections = ConnectionManager(
                engine, joined, self._settings, self._tracer.flush
            )
            self._resources.callback(self._connections.stop)
            engine.on_abort = self._connections.reach_everyone
            self._resources.callback(setattr, engine, "on_abort", None)
            _open[id(self)] = self
            _exit.register(_close_all, last=True)

    def __repr__(self) -> str:
        return f"<Endpoint {self.name} of {self.size}{', closed' if self._closed else ''}>"

    @property
    def name(self) -> str:
        return self._members.name

    @property
    def rank(self) -> int:
        return self._members.rank

    @property
    def size(self) -> int:
        return len(self._members.names)

    @property
    def members(self) -> list[str]:
        """Every member's name, in rank order."""
        return list(self._members.names)

    @property
    def alive(self) -> list[str]:
        """The other members that are linked now, in rank order."""
        absent = set(self._engine.absent_and_silent()[0])
        return [self._members.names[rank] for rank in self._members.others() if rank not in absent]

    @property
    def guests(self) -> list[str]:
        """The peers that are linked by `connect`, whichever end called it, oldest first."""
        return self._connections.guest_table.linked()

    @property
    def transport(self) -> str:
        """The setting, for a library that has a fallback of its own."""
        return self._settings.transport

    @property
    def ports(self) -> Sequence[int] | None:
        """The setting, for a library that chooses a port for `listen`."""
        return self._settings.ports

    @property
    def timeout(self) -> float:
        """The setting, for a library that does its own waiting."""
        return self._settings.timeout

    @property
    def stall_warning(self) -> float:
        """The setting, for a library that reports its own stalls."""
        return self._settings.stall_warning

    def scope(self, name: str) -> _core.Scope:
        """A view of the same links with its own keys, steps and aborts."""
        if not isinstance(name, str) or not name:
            raise ConfigError(f"a scope's name must be non-empty text, not {name!r:.80}")
        return _core.Scope(self._engine, name)

    def completion_queue(self) -> _core.CompletionQueue:
        """A new queue that gives back this endpoint's transfers, of any scope, as they end."""
        return _core.open_completion_queue(self._engine)

    def stats(self) -> dict[str, Any]:
        """Pending transfers, buffered bytes, and the traffic with each peer, as plain data."""
        guests = [link.guest for link in self._connections.guest_table.links.copy().values()]
        names = [*self._members.names, *(guest.name for guest in guests)]
        ranks = [*range(self.size), *(guest.rank for guest in guests)]
        peers = [self._engine.peer_stats(rank) for rank in ranks]
        return {
            "pending": [
                {
                    "op": subject.op,
                    "key": subject.key,
                    "step": subject.step,
                    "peer": self._engine.diagnosis.peer_name(subject),
                    "age": subject.age,
                    **({"scope": subject.scope} if subject.scope else {}),
                }
                for subject in self._engine.subjects()
                if subject.op != "unexpected"
            ],
            "buffered_bytes": sum(peer["buffered_bytes"] for peer in peers),
            "peers": {
                name: {field: peer[field] for field in _PEER_STATS}
                | ({"gpu": peer["gpu"]} if peer["gpu"] else {})
                for name, peer in zip(names, peers, strict=True)
                if peer["transport"]
            },
        }

    # ---- Guests ----

    def listen(self, at: str | None = None) -> str:
        """Returns an address that admits whoever gives it to `connect`. It is a credential.

        `at` is "host:port", and fixes the host, and the port unless it is 0.
        """
        place = None if at is None else guest_address.parse_at(at)
        return self._connections.listen(place).with_token()

    def connect(self, address: str | bytes, timeout: float | None = None) -> str:
        """Links to an endpoint that listens, unless it is a guest already, and returns its name.

        `timeout` is by default the setting `connect_timeout`.
        """
        default = self._settings.connect_timeout
        seconds = default if timeout is None else _arguments.check_timeout(timeout)
        return self._connections.connect(guest_address.parse(address), seconds)

    def disconnect(self, name: str, timeout: float | None = None) -> None:
        """Ends the link to a guest, once it has what it was sent, or after `timeout`.

        What has arrived from it can still be received. For a guest that has left, it does nothing.
        """
        seconds = self._settings.timeout if timeout is None else _arguments.check_timeout(timeout)
        names = self._members.guests
        guest = names.find(name) if isinstance(name, str) else None
        if guest is None:
            raise ConfigError(f"{show(name)} is not the name of a guest, such as connect() returns")
        link = self._connections.guest_table.links.get(guest.rank)
        if link and not self._engine.inert:
            self._engine.dismiss(guest.rank)
            self._await(
                lambda seconds: link.ended.wait(seconds) or self._closed,
                time.monotonic() + seconds,
                guest,
            )
            self._engine.drop(guest.rank, "this endpoint disconnected it")
        if names.default == "" and len(rest := self.guests) == 1:
            names.default = rest[0]

    # ---- Closing ----

    def add_close_callback(self, fn: Callable[[], object]) -> None:
        """Calls `fn()` when the endpoint starts to close in good order, and can still send."""
        if not callable(fn):
            raise TypeError(f"a callback must be callable, and {fn!r:.80} is not")
        self._close_callbacks.append(fn)

    def remove_close_callback(self, fn: Callable[[], object]) -> None:
        """Takes back one `add_close_callback(fn)`, if there is one."""
        with contextlib.suppress(ValueError):
            self._close_callbacks.remove(fn)

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self.close(0 if _exit.is_failure(error) else None)

    def close(self, timeout: float | None = None) -> None:
        """Lets collectives finish, declines what it has not claimed, and delivers what it sent.

        It waits while the receivers live, for at most `timeout`, and logs what it could not
        deliver and what arrived in vain. It may be called again.
        """
        seconds = self._settings.timeout if timeout is None else _arguments.check_timeout(timeout)
        if self._engine.inert:
            return
        deadline = time.monotonic() + seconds
        try:
            self._leave(deadline, orderly=seconds > 0)
            self._await_first_calls(min(deadline, time.monotonic() + _GRACE))
            self._await(self._engine.drain, deadline)
            self._await_last_links(min(deadline, time.monotonic() + _GRACE))
            self._await(self._engine.drain, deadline)
        finally:
            self._shut()

    def _leave(self, deadline: float, orderly: bool) -> None:
        callbacks, self._close_callbacks = self._close_callbacks, []
        if orderly and not _exit.failing():
            for callback in callbacks:
                try:
                    callback()
                except Exception:
                    logger.exception("a close callback of %s failed", self.name)
            self._await(self._engine.await_calls, deadline)
        self._leaving = True
        self._connections.leave()
        self._engine.leave()

    def _await_first_calls(self, deadline: float) -> None:
        while not self._connections.has_tried_everyone and time.monotonic() < deadline:
            time.sleep(0.002)

    def _await_last_links(self, deadline: float) -> None:
        """The peer may have attached such a link and sent on it, so it needs a goodbye too."""
        while not self._connections.stop_linking() and time.monotonic() < deadline:
            time.sleep(0.002)

    def _await(
        self, is_over: Callable[[float], bool], deadline: float, guest: Guest | None = None
    ) -> None:
        """For `close`, or for the `disconnect` of a guest."""
        started = time.monotonic()
        warn_after = self._settings.stall_warning
        while not is_over(max(0, min(deadline - time.monotonic(), _SLICE))):
            waited = time.monotonic() - started
            if started + waited >= deadline:
                return
            if waited >= warn_after:
                self._warn_of_stall(waited, guest)
                warn_after = 2 * waited

    def _warn_of_stall(self, waited: float, guest: Guest | None) -> None:
        during = "disconnect" if guest else "close"
        subjects = [
            it
            for it in self._engine.subjects()
            if it.op != "unexpected" and (not guest or (it.op, it.peer) == ("send", guest.rank))
        ]
        if subjects:
            self._engine.diagnosis.warn(subjects, waited, during=during)
        else:
            peers = [guest.name] if guest else [*self.alive, *self.guests]
            logger.warning(
                "%s: %s has waited %.3g s for %s to confirm what it was sent",
                *(self.name, during, waited, list_names(peers) or "a member that is leaving too"),
            )

    def _shut(self) -> None:
        try:
            run_shielded(self._release)
        finally:
            # After an interrupt, this waits for the release above.
            self._release()
            self._connections.read_notices()
        self._callbacks.join(_GRACE)

    def _release(self) -> None:
        if not self._closed:
            with self._lock:
                self._resources.close()
                self._closed = True


def endpoints() -> list[Endpoint]:
    """The process's open endpoints, oldest first. Those that libraries made are among them."""
    return list(_open.values())


def _close_all() -> None:
    remaining = endpoints()
    with contextlib.ExitStack() as interrupted:
        for endpoint in remaining:
            interrupted.callback(endpoint.close, 0)
        if not _exit.failing():
            # One of them may hold a tensor that another is waiting to deliver.
            for endpoint in remaining:
                endpoint._leave(time.monotonic() + endpoint._settings.timeout, orderly=True)
            for endpoint in remaining:
                endpoint.close()
            interrupted.pop_all()


def _disown_all() -> None:
    control.close_tracked()
    _inherited.extend(_open.values())
    _open.clear()


# Kept, so that a forked child does not run their destructors.
_inherited: list[Endpoint] = []

os.register_at_fork(after_in_child=_disown_all)
