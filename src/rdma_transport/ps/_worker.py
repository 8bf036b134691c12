"""A worker pushes gradients, pulls parameters, and looks up the rows of tables."""

import contextlib
import sys
import weakref
from collections.abc import Callable, Collection, Mapping
from types import TracebackType
from typing import Any, Self

import numpy as np

import rdma_transport as rt
from rdma_transport import interop
from rdma_transport.ps import _messages, _tensors
from rdma_transport.ps._gradients import Gradients
from rdma_transport.ps._layout import Array
from rdma_transport.ps._lookups import Lookup
from rdma_transport.ps._replica import Replica, describe
from rdma_transport.ps._requests import Requests
from rdma_transport.ps._sparse import check_ids

# The worker that has last joined, by its endpoint's id and its first server.
_newest: "weakref.WeakValueDictionary[tuple[int, str], Worker]" = weakref.WeakValueDictionary()


def _nothing() -> None:
    pass


class Worker:
    """Every member of the job "worker" makes one. Any other endpoint gives a server's `address`.

    It is for one thread at a time.
    """

    def __init__(self, endpoint: rt.Endpoint, address: str | bytes | None = None) -> None:
        self._requests = Requests(endpoint, address)
        self._endpoint = endpoint
        self._replica: Replica | None = None
        self._global_step = self._local_step = 0
        # The masks of the tensors that the last step changed, and of its declined assignments.
        self._changed = self._unapplied = 0
        self._prefetched: list[tuple[str, Lookup]] = []
        # Why it can no longer be used.
        self._closed = ""
        # A worker that is made inside an `except` block has not failed by that exception.
        self._earlier_error = sys.exception()
        # A TorchWorker's last check, for when its endpoint closes or another worker replaces it.
        self._before_end: Callable[[], None] = _nothing
        endpoint.add_close_callback(self._on_endpoint_close)

    @property
    def global_step(self) -> int:
        """How many updates the servers had made to the parameters that this worker holds."""
        return self._global_step

    @property
    def local_step(self) -> int:
        """How many gradients from workers of this name have been applied."""
        return self._local_step

    def init(self, params: Mapping[str, Any]) -> dict[str, Any]:
        """Joins, and returns the servers' values. If they have none, they take the first worker's.

        The result is the worker's own buffers, which steps overwrite. It has no tables.
        """
        return self._join(params)

    def step(self, grads: Mapping[str, Any]) -> dict[str, Any]:
        """Pushes a tensor, a `Sparse` or None for each parameter, and returns the new values."""
        return self._push(grads, {})

    def lookup(self, name: str, ids: Any) -> Any:
        """A table's vector for each id, in the framework of `ids` and on its device."""
        checked = self._check_ids(name, ids)
        for entry in self._prefetched:
            lookup = entry[1]
            if (
                entry[0] == name
                and lookup.step <= self._global_step
                and np.array_equal(lookup.ids, checked)
            ):
                self._prefetched.remove(entry)
                # A link that was cut meanwhile may have been mended.
                with contextlib.suppress(rt.PeerLostError):
                    rows, step = self._await(name, lookup)
                    # Outside sync mode, it may have been answered before this worker's own step.
                    if step >= self._global_step:
                        return _tensors.like(rows, ids)
                break
        rows, _ = self._await(name, self._start_lookup(name, checked, self._global_step))
        return _tensors.like(rows, ids)

    def prefetch(self, name: str, ids: Any) -> None:
        """Starts the `lookup` of these ids that will follow the next `step`.

        The servers answer it as soon as they have taken that step, so its values are not stale.
        """
        checked = self._check_ids(name, ids)
        self._prefetched.append((name, self._start_lookup(name, checked, self._global_step + 1)))

    def close(self) -> None:
        """Tells the servers that this worker has finished. It may be called again."""
        self._part("leave")

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        """After an exception the worker has not finished, and the servers expect it back."""
        if error is None or not interop.is_failure(error):
            self.close()
        else:
            self._part("fail", text=_messages.summary(error))

    # ---- Steps ----

    def _join(
        self,
        params: Mapping[str, Any],
        keys: dict[str, str] | None = None,
        untrained: Collection[str] = (),
    ) -> dict[str, Any]:
        self._check_open()
        schema, values = describe(params, self._endpoint.timeout, untrained)
        schema["keys"] = keys
        self._replica = None
        self._prefetched.clear()
        self._requests.link()
        self._replace_earlier_worker()
        replica = Replica(schema, params, len(self._requests.servers), self._endpoint.timeout)
        seed = Gradients(replica, dict.fromkeys(schema["tables"]) | values)
        return self._settle(replica, "join", seed, untrained=list(untrained))

    def _push(self, grads: Mapping[str, Any], assigned: Mapping[str, Any]) -> dict[str, Any]:
        replica = self._joined("step")
        gradients = Gradients(replica, grads, assigned, self._requests.no_sparse)
        self._replica = None
        self._discard_prefetched(keep_from=self._global_step + 1)
        return self._settle(replica, "push", gradients)

    def _settle(
        self, replica: Replica, kind: str, gradients: Gradients, **fields: Any
    ) -> dict[str, Any]:
        outcome = self._requests.settle(replica, kind, gradients, self._global_step, fields)
        self._global_step, self._local_step, self._changed, self._unapplied = outcome
        self._replica = replica
        return dict(replica.params)

    # ---- Tables ----

    def _check_ids(self, name: str, ids: Any) -> Array:
        tables = self._joined("a look-up").schema["tables"]
        if not isinstance(name, str) or name not in tables:
            known = ", ".join(map(repr, tables)) or "none"
            raise rt.ConfigError(f"{name!r:.80} is not a table; init was given {known}")
        return check_ids(name, ids, tables[name][0], self._endpoint.timeout)

    def _start_lookup(self, name: str, ids: Array, step: int) -> Lookup:
        tables = self._joined("a look-up").schema["tables"]
        return Lookup(self._requests, sorted(tables).index(name), ids, step)

    def _await(self, name: str, lookup: Lookup) -> tuple[Array, int]:
        width = self._joined("a look-up").schema["tables"][name][1]
        return lookup.wait(self._endpoint, width, self._requests.watch_delay())

    def _discard_prefetched(self, keep_from: int) -> None:
        for _, lookup in self._prefetched:
            if lookup.step < keep_from:
                lookup.discard()
        self._prefetched = [it for it in self._prefetched if it[1].step >= keep_from]

    # ---- State ----

    def _joined(self, call: str) -> Replica:
        self._check_open()
        if self._replica is None:
            raise rt.ConfigError(f"call init before {call}, and again after a step that failed")
        return self._replica

    def _check_open(self) -> None:
        if self._closed:
            raise rt.ConfigError(self._closed)

    def _replace_earlier_worker(self) -> None:
        """The servers know a worker by its endpoint, so they would take two for one."""
        key = id(self._endpoint), self._requests.servers[0]
        if (earlier := _newest.get(key, self)) is not self and not earlier._closed:
            earlier._before_end()
            earlier._end(
                f"another worker has joined as {self._endpoint.name}, and replaced this one; "
                "give one worker all the parameters"
            )
        _newest[key] = self

    def _on_endpoint_close(self) -> None:
        """`finally: rt.shutdown()` closes the endpoint on the way out of an exception too."""
        error = sys.exception()
        if error is self._earlier_error or not interop.is_failure(error):
            try:
                self._before_end()
            finally:
                self.close()

    def _part(self, kind: str, **fields: Any) -> None:
        if self._closed:
            return
        self._end("the worker is closed; make another to join again, if others are still working")
        with contextlib.suppress(rt.TransportError):
            self._requests.tell(kind, **fields)

    def _end(self, reason: str) -> None:
        self._closed, self._replica, self._before_end = reason, None, _nothing
        self._endpoint.remove_close_callback(self._on_endpoint_close)
        self._prefetched.clear()
        self._requests.end_session()
