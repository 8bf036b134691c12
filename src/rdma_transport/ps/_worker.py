"""A worker pushes gradients and pulls parameters."""

import contextlib
import sys
import time
from collections.abc import Mapping, Sequence
from types import TracebackType
from typing import Any, Self

import rdma_transport as rt
from rdma_transport import interop
from rdma_transport.ps import _messages
from rdma_transport.ps._layout import Array
from rdma_transport.ps._messages import Message, logger
from rdma_transport.ps._replica import Replica

# Between attempts, while a link to a server is being mended.
_PAUSE = 0.1
# No transfer ends when a link forms, so a joining worker looks at its links this often.
_POLL_INTERVAL = 0.01


class Worker:
    """Every member of the job "worker" makes one. It is for one thread at a time."""

    def __init__(self, endpoint: rt.Endpoint) -> None:
        self._servers, _ = _messages.roles(endpoint, "worker")
        self._endpoint = endpoint
        self._scope = endpoint.scope(_messages.SCOPE)
        self._replica: Replica | None = None
        self._job: int | None = None
        self._global_step = self._local_step = 0
        self._deadline = 0.0
        self._closed = False
        # A worker that is made inside an `except` block has not failed by that exception.
        self._earlier_error = sys.exception()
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

        The result is the worker's own buffers, which every step overwrites.
        """
        self._check_open()
        replica = Replica(params, len(self._servers), self._endpoint.timeout)
        self._replica = self._job = None
        self._deadline = time.monotonic() + self._endpoint.timeout
        self._link()
        self._settle(replica, "join", replica.sources(params))
        return dict(replica.params)

    def step(self, grads: Mapping[str, Any]) -> dict[str, Any]:
        """Pushes a gradient for each parameter, and returns the new values."""
        self._check_open()
        replica = self._replica
        if replica is None:
            raise rt.ConfigError("call init before step, and again after a step that failed")
        sources = replica.sources(grads)
        self._replica = None
        self._deadline = time.monotonic() + self._endpoint.timeout
        self._settle(replica, "push", sources)
        return dict(replica.params)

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
        if not interop.is_failure(error):
            self.close()
        else:
            self._part("fail", text=f"{type(error).__name__}: {error}"[:200].removesuffix(": "))

    def _on_endpoint_close(self) -> None:
        """`finally: rt.shutdown()` closes the endpoint on the way out of an exception too."""
        error = sys.exception()
        if error is self._earlier_error or not interop.is_failure(error):
            self.close()

    def _part(self, kind: str, **fields: Any) -> None:
        if self._closed:
            return
        self._closed, self._replica = True, None
        self._endpoint.remove_close_callback(self._on_endpoint_close)
        with contextlib.suppress(rt.TransportError):
            message = _messages.encode({"kind": kind, "job": self._job, **fields})
            self._scope.send("request", message, self._servers[0])

    def _check_open(self) -> None:
        if self._closed:
            raise rt.ConfigError("the worker is closed; make another to join again")

    # ---- Requests ----

    def _link(self) -> None:
        """Until then, a server could send this worker's parameters to its dead predecessor."""
        calls = {server: self._scope.irecv("nothing", server) for server in self._servers}
        started, warn_after = time.monotonic(), self._endpoint.stall_warning
        queue = self._endpoint.completion_queue()
        try:
            for call in calls.values():
                queue.add(call)
            while absent := sorted(set(calls).difference(self._endpoint.alive)):
                for failed in _messages.ended_within(queue, _POLL_INTERVAL):
                    failed.wait()
                status = f"waiting for a link to {', '.join(absent)}"
                self._check_deadline(status)
                if (waited := time.monotonic() - started) >= warn_after:
                    warn_after = 2 * waited
                    logger.warning("%s has waited %.3g s: %s", self._endpoint.name, waited, status)
        finally:
            _messages.withdraw(calls.values())

    def _settle(self, replica: Replica, kind: str, sources: Sequence[Array]) -> None:
        """Asks until the servers have taken or declined `sources`, and all their values are in."""
        while True:
            reply, trouble = self._attempt(replica, kind, sources)
            if reply["kind"] == "done" and trouble is None:
                break
            if isinstance(trouble, rt.ConfigError | rt.TransferTimeoutError):
                raise trouble
            self._check_deadline(str(trouble or "the servers keep asking for it again"))
            if isinstance(trouble, rt.PeerLostError):
                time.sleep(_PAUSE)
            kind = {"done": "pull", "late": "pull", "seed": "seed", "again": kind}[reply["kind"]]
        replica.upload()
        self._global_step, self._local_step = reply["step"], reply["applied"]
        self._replica = replica

    def _attempt(
        self, replica: Replica, kind: str, sources: Sequence[Array]
    ) -> tuple[Message, Exception | None]:
        """Returns the reply, and why the tensors did not all get through."""
        ticket = _messages.new_number()
        request = {"kind": kind, "ticket": ticket, "job": self._job, "basis": self._global_step}
        if kind in ("join", "seed"):
            request["model"] = replica.model
        transfers: list[rt.Transfer] = []
        try:
            # Sent first, so that the servers can start while the rest is being posted.
            asking = self._scope.isend("request", _messages.encode(request), self._servers[0])
            transfers.append(asking)
            self._post(replica, ticket, sources if kind in ("push", "seed") else [], transfers)
            reply = self._await_reply(ticket, asking, transfers)
            if reply["kind"] == "done":
                try:
                    rt.wait_all(transfers)
                    return reply, None
                except rt.TransportError as error:
                    self._abort(ticket)
                    return reply, error
        except BaseException:
            self._abort(ticket)
            _messages.withdraw(transfers)
            raise
        errors = list(filter(None, map(rt.Transfer.exception, transfers)))
        _messages.withdraw(transfers)
        return reply, next((it for it in errors if not isinstance(it, rt.StepAbortedError)), None)

    def _post(
        self, replica: Replica, ticket: int, sources: Sequence[Array], posted: list[rt.Transfer]
    ) -> None:
        scope, servers = self._scope, self._servers
        for place, piece in enumerate(replica.pieces):
            server, target = servers[piece.server], replica.targets[place]
            posted.append(scope.irecv(piece.parameter_key, server, step=ticket, out=target))
            if sources:
                posted.append(scope.isend(piece.gradient_key, sources[place], server, step=ticket))

    def _abort(self, ticket: int) -> None:
        """Or a server would wait for tensors that will never come."""
        with contextlib.suppress(rt.TransportError):
            self._scope.abort(ticket, f"{self._endpoint.name} gave up its request")

    def _await_reply(
        self, ticket: int, asking: rt.Transfer, transfers: list[rt.Transfer]
    ) -> Message:
        coordinator = self._servers[0]
        started, warn_after = time.monotonic(), self._endpoint.stall_warning
        status = f"waiting for {coordinator} to answer"
        aborted = False
        quiet_wait = _messages.longest_quiet_wait(self._endpoint)
        queue = self._endpoint.completion_queue()
        receive = self._scope.irecv("reply", coordinator)
        try:
            for transfer in (receive, *transfers):
                queue.add(transfer)
            while True:
                ended = _messages.ended_within(queue, quiet_wait)
                if receive in ended:
                    message = _messages.decode(receive)
                    if message["kind"] == "ended" and message["job"] == self._job:
                        raise _messages.error_of(message)
                    if message["ticket"] == ticket:
                        self._job = message["job"]
                        if message["kind"] in ("error", "ended"):
                            raise _messages.error_of(message)
                        if message["kind"] != "waiting":
                            return message
                        status = message["text"]
                    receive = self._scope.irecv("reply", coordinator)
                    queue.add(receive)
                # A reply that has come says more than the failure of the request.
                if (error := asking.exception()) and not receive.done():
                    raise error
                if not aborted and any(transfer.exception() for transfer in ended):
                    aborted = True
                    self._abort(ticket)
                self._check_deadline(status)
                # Later than the servers, whose report says more.
                if (waited := time.monotonic() - started) >= 2 * warn_after:
                    warn_after = waited
                    logger.warning("%s has waited %.3g s: %s", self._endpoint.name, waited, status)
        except BaseException:
            _messages.withdraw([receive])
            raise

    def _check_deadline(self, status: str) -> None:
        if time.monotonic() >= self._deadline:
            name, seconds = self._endpoint.name, self._endpoint.timeout
            raise rt.TransferTimeoutError(f"{name} gave up after {seconds:g} s: {status}")
