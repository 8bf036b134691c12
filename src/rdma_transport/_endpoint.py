"""An endpoint: one member's engine, network thread and callback thread."""

import atexit
import contextlib
import functools
import os
import sys
import threading
import time
from collections.abc import Mapping
from types import TracebackType
from typing import Any, Self

from rdma_transport import _arguments, _core
from rdma_transport._cluster import joining, line
from rdma_transport._cluster.layout import ClusterSpec
from rdma_transport._cluster.network import Network
from rdma_transport._cluster.store import Store
from rdma_transport._errors import ConfigError, logger
from rdma_transport._members import list_names
from rdma_transport._settings import read_settings
from rdma_transport._tracing import Tracer

_SLICE = 0.1
# For calls that carry an abort to members that were not linked, and for the last callbacks.
_GRACE = 2.0
_PEER_STATS = ("transport", "bytes_sent", "bytes_received", "bytes_staged", "sent", "received")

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
        self._settings = read_settings(settings)
        request = joining.Request(cluster, name, jobs, store, rank, size)
        joined = joining.join(request, self._settings)
        self._members = joined.layout.members
        with contextlib.ExitStack() as undo:
            if joined.listener:
                undo.enter_context(joined.listener)
            self._engine = _core.Engine(self._members, self._settings)
            undo.callback(self._engine.close)
            self._tracer = Tracer(self._engine, self._members, self._settings.trace)
            undo.callback(self._tracer.stop)
            self._network = Network(self._engine, joined, self._settings)
            undo.pop_all()
        super().__init__(self._engine, "")
        self._engine.on_abort = self._network.reach_everyone
        self._callbacks = threading.Thread(
            target=self._engine.serve_endings, name="rdma_transport callbacks", daemon=True
        )
        self._callbacks.start()
        self._closing = threading.RLock()
        self._closed = False
        _open[id(self)] = self
        _watch_for_child_exit(os.getpid())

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
        names, stats = self._members.names, self._engine.peer_stats
        return [names[rank] for rank in self._members.others() if stats(rank)["linked"]]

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

    def stats(self) -> dict[str, Any]:
        """Pending transfers, buffered bytes, and the traffic with each peer, as plain data."""
        names = self._members.names
        peers = [self._engine.peer_stats(rank) for rank in range(self.size)]
        return {
            "pending": [
                {
                    "op": subject.op,
                    "key": subject.key,
                    "step": subject.step,
                    "peer": None if subject.peer is None else names[subject.peer],
                    "age": subject.age,
                    **({"scope": subject.scope} if subject.scope else {}),
                }
                for subject in self._engine.subjects()
                if subject.op != "unclaimed"
            ],
            "buffered_bytes": sum(peer["buffered_bytes"] for peer in peers),
            "peers": {
                name: {field: peer[field] for field in _PEER_STATS}
                | ({"gpu": peer["gpu"]} if peer["gpu"] else {})
                for name, peer in zip(names, peers, strict=True)
                if peer["transport"]
            },
        }

    # ---- Closing ----

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        orderly = error is None or (isinstance(error, SystemExit) and not error.code)
        self.close(None if orderly else 0)

    def close(self, timeout: float | None = None) -> None:
        """Declines what it has not claimed, and delivers what it sent.

        It waits while the receivers live, for at most `timeout`, and logs what it could not
        deliver. It may be called again.
        """
        seconds = self._settings.timeout if timeout is None else _arguments.check_timeout(timeout)
        if self._engine.inert:
            return
        deadline = time.monotonic() + seconds
        self._network.leave()
        self._engine.leave()
        try:
            self._await_first_calls(min(deadline, time.monotonic() + _GRACE))
            self._drain(deadline)
        finally:
            self._shut()

    def _await_first_calls(self, deadline: float) -> None:
        while not self._network.has_tried_everyone and time.monotonic() < deadline:
            time.sleep(0.002)

    def _drain(self, deadline: float) -> None:
        started = time.monotonic()
        warn_after = self._settings.stall_warning
        while not self._engine.drain(max(0, min(deadline - time.monotonic(), _SLICE))):
            waited = time.monotonic() - started
            if started + waited >= deadline:
                return
            if waited >= warn_after:
                self._warn_of_stall(waited)
                warn_after = 2 * waited

    def _warn_of_stall(self, waited: float) -> None:
        subjects = self._engine.subjects()
        if subjects:
            self._engine.diagnosis.warn(subjects, waited, during="close")
        else:
            logger.warning(
                "%s: close has waited %.3g s for %s to confirm what it was sent",
                *(self.name, waited, list_names(self.alive) or "a member that is leaving too"),
            )

    def _shut(self) -> None:
        with self._closing:
            if self._closed:
                return
            self._closed = True
            self._network.stop()
            self._engine.on_abort = None
            self._engine.close()
            self._network.read_notices()
            self._tracer.stop()
            _open.pop(id(self), None)
        if self._callbacks is not threading.current_thread():
            self._callbacks.join(_GRACE)


def _close_all(failing: bool = False) -> None:
    # The interpreter keeps an uncaught exception here. At a prompt, so is any earlier one.
    failing |= hasattr(sys, "last_value") and not hasattr(sys, "ps1")
    endpoints = list(_open.values())
    # One of them may hold a tensor that another is waiting to deliver.
    for endpoint in endpoints:
        endpoint._network.leave()
        endpoint._engine.leave()
    for endpoint in endpoints:
        endpoint.close(0 if failing else None)


def _close_all_in_child() -> None:
    failing = not isinstance(sys.exception(), SystemExit | None)
    if not failing:
        # As at a program's exit, other threads finish first. Calling this twice is harmless.
        threading._shutdown()  # type: ignore[attr-defined]
    _close_all(failing)


@functools.cache
def _watch_for_child_exit(process: int) -> None:
    """A process that multiprocessing forked runs no atexit handlers, only its own finalizers."""
    multiprocessing = sys.modules.get("multiprocessing")
    if multiprocessing and multiprocessing.parent_process():
        multiprocessing.util.Finalize(None, _close_all_in_child, exitpriority=-1000)


def _disown_all() -> None:
    line.close_tracked()
    _inherited.extend(_open.values())
    _open.clear()


# Kept, so that a forked child does not run their destructors.
_inherited: list[Endpoint] = []

atexit.register(_close_all)
os.register_at_fork(after_in_child=_disown_all)
