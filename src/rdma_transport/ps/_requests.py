"""A worker's requests to the coordinator, each with the transfers of its tensors."""

import contextlib
import time
from collections.abc import Callable, Mapping
from typing import Any

import rdma_transport as rt
from rdma_transport.ps import _guests, _messages
from rdma_transport.ps._gradients import Gradients
from rdma_transport.ps._layout import Piece
from rdma_transport.ps._messages import EXTRAS_KEY, ROWS_KEY, Message, logger
from rdma_transport.ps._replica import Replica

# Between attempts, while a link to a server is being mended.
_PAUSE = 0.1
# No transfer ends when a link forms, so a joining worker looks at its links this often.
_POLL_INTERVAL = 0.01


class Requests:
    def __init__(self, endpoint: rt.Endpoint, address: str | bytes | None) -> None:
        _messages.check_endpoint(endpoint)
        self.servers = _messages.roles(endpoint, "worker")[0] if address is None else []
        self.scope = endpoint.scope(_messages.SCOPE)
        self.job: int | None = None
        self.session: int | None = None
        # What the servers have said of themselves.
        self.mode = ""
        self.no_sparse: dict[str, int] = {}
        self._endpoint, self._address = endpoint, address
        self._deadline = 0.0

    def tell(self, kind: str, **fields: Any) -> None:
        """For a message that gets no reply."""
        if self.servers:
            self.scope.send("request", self._encode({"kind": kind, **fields}), self.servers[0])

    def end_session(self) -> None:
        """Drops the answers to its look-ups, also those that are yet to come."""
        if self.session is not None:
            with contextlib.suppress(rt.TransportError):
                self.scope.abort(self.session, f"{self._endpoint.name} has left")

    def link(self) -> None:
        """Until then, a server could send this worker's parameters to its dead predecessor."""
        self.end_session()
        self.job, self.session = None, _messages.new_number()
        if self._address is not None:
            self._link_as_guest(self._address, self.session)
            return
        calls = {server: self.scope.irecv("nothing", server) for server in self.servers}
        started, mind_the_time = time.monotonic(), self._timer()
        queue = self._endpoint.completion_queue()
        try:
            for call in calls.values():
                queue.add(call)
            while absent := sorted(set(calls).difference(self._endpoint.alive)):
                for failed in _messages.ended_within(queue, _POLL_INTERVAL):
                    if isinstance(error := failed.exception(), rt.PeerLostError):
                        raise rt.PeerLostError(
                            f"{self._endpoint.name} cannot join, since {error.peer} has ended or "
                            "is cut off; if it failed, its log has the cause",
                            peer=error.peer,
                        ) from error
                    failed.wait()
                mind_the_time(
                    time.monotonic() - started, f"waiting for a link to {', '.join(absent)}"
                )
        finally:
            _messages.withdraw(calls.values())

    def _link_as_guest(self, address: str | bytes, session: int) -> None:
        self.servers = [self._endpoint.connect(address)]
        try:
            self.servers = _guests.reach_servers(self._endpoint, self.servers[0], session)
        except BaseException as error:
            # The job waits for a guest from its knock on.
            with contextlib.suppress(rt.TransportError):
                self.tell("fail", text=_messages.summary(error))
            self.servers = []
            raise

    def _encode(self, message: Message) -> bytes:
        return _messages.encode({**message, "job": self.job, "session": self.session})

    def settle(
        self,
        replica: Replica,
        kind: str,
        gradients: Gradients,
        basis: int,
        fields: Mapping[str, Any],
    ) -> tuple[int, int, int, int]:
        """Asks until the servers have taken or declined `gradients`, and their values are in.

        Returns the global step, the local step, the mask of the tensors that have changed, and that
        of the assigned values that were declined. The replica keeps those.
        """
        self._deadline = time.monotonic() + self._endpoint.timeout
        # Whether the replica has the values of `basis`, so that only later changes need come.
        intact, unapplied = kind == "push", 0
        while True:
            request = {"kind": kind, "basis": basis, "intact": intact}
            if kind in ("join", "seed"):
                request |= {"schema": replica.schema, **fields}
            reply, trouble = self._attempt(replica, request, gradients)
            if reply["kind"] == "done" and trouble is None:
                break
            # A guest's links are not mended.
            lost = isinstance(trouble, rt.PeerLostError)
            if isinstance(trouble, rt.ConfigError | rt.TransferTimeoutError) or (
                lost and self._address
            ):
                assert trouble
                raise trouble
            self._check_deadline(str(trouble or "the servers keep asking for it again"))
            if lost:
                time.sleep(_PAUSE)
            if kind == "push" and reply["kind"] == "late":
                unapplied = int(reply["unapplied"], 16)
            intact = intact and reply["kind"] == "late" and not gradients.assigned
            kind = {"done": "pull", "late": "pull", "seed": "seed", "again": kind}[reply["kind"]]
        whole, rows = int(reply["whole"], 16), int(reply["rows"], 16)
        gradients.restore(unapplied)
        replica.upload(whole)
        replica.update_moved(whole | rows)
        if "mode" in reply:
            self.mode = reply["mode"]
            self.no_sparse = {why: int(mask, 16) for why, mask in reply["no_sparse"].items()}
        return reply["step"], reply["applied"], whole | rows, unapplied

    def watch_delay(self) -> Callable[[float, str], None]:
        """Returns what to call while a wait that is no request goes on."""
        mind_the_time = self._timer()

        def on_delay(waited: float, status: str) -> None:
            self._poll_ended()
            mind_the_time(waited, status)

        return on_delay

    # ---- One attempt ----

    def _attempt(
        self, replica: Replica, request: Message, gradients: Gradients
    ) -> tuple[Message, Exception | None]:
        """Returns the reply, and why the tensors did not all get through."""
        ticket, kind = _messages.new_number(), request["kind"]
        masks = (gradients.dense, gradients.sparse, gradients.assigned)
        request |= {"ticket": ticket, "masks": [f"{it:x}" for it in masks]}
        # Only the pieces that are sure to come are awaited before the reply names the rest.
        early = gradients.dense if kind == "push" else 0
        transfers: list[rt.Transfer] = []
        try:
            # Sent first, so that the servers can start while the rest is being posted.
            asking = self.scope.isend("request", self._encode(request), self.servers[0])
            transfers.append(asking)
            if kind in ("push", "seed"):
                self._post(replica, ticket, gradients, bool(early), transfers)
            reply = self._await_reply(ticket, asking, transfers)
            if reply["kind"] == "done":
                try:
                    self._pull(replica, ticket, reply, early, transfers)
                    return reply, None
                except rt.TransportError as error:
                    self._abort(ticket)
                    _messages.withdraw(transfers)
                    return reply, error
        except BaseException:
            self._abort(ticket)
            _messages.withdraw(transfers)
            raise
        errors = list(filter(None, map(rt.Transfer.exception, transfers)))
        # The coordinator's abort does not reach a guest.
        if self._address and reply["kind"] != "seed":
            self._abort(ticket)
        _messages.withdraw(transfers)
        return reply, next((it for it in errors if not isinstance(it, rt.StepAbortedError)), None)

    def _receive(self, replica: Replica, ticket: int, piece: Piece) -> rt.Transfer:
        server, target = self.servers[piece.server], replica.begin_receive(piece)
        return self.scope.irecv(piece.parameter_key, server, step=ticket, out=target)

    def _post(
        self,
        replica: Replica,
        ticket: int,
        gradients: Gradients,
        pulls: bool,
        posted: list[rt.Transfer],
    ) -> None:
        for server, extras in zip(self.servers, gradients.extras(), strict=False):
            posted.append(self.scope.isend(EXTRAS_KEY, extras, server, step=ticket))
        for piece, source in gradients.pieces():
            if pulls:
                posted.append(self._receive(replica, ticket, piece))
            server = self.servers[piece.server]
            posted.append(self.scope.isend(piece.gradient_key, source, server, step=ticket))

    def _pull(
        self, replica: Replica, ticket: int, reply: Message, early: int, posted: list[rt.Transfer]
    ) -> None:
        for piece in replica.pieces_of(int(reply["whole"], 16) & ~early):
            if not piece.mask & early:
                posted.append(self._receive(replica, ticket, piece))
        first_of_rows = len(posted)
        for server, held in zip(self.servers, replica.masks, strict=True):
            if held & int(reply["rows"], 16):
                posted.append(self.scope.irecv(ROWS_KEY, server, step=ticket))
        # The coordinator's abort does not reach a guest.
        for transfer in posted if self._address else ():
            quiet_wait = _messages.longest_quiet_wait(self._endpoint)
            while not _messages.succeeds_within(transfer, quiet_wait):
                self._poll_ended()
                self._check_deadline(f"waiting for values from {transfer.peer}")
        # Rows go in last, since a piece that was sent early may have their older values.
        for rows in rt.wait_all(posted)[first_of_rows:]:
            for name, (ids, values) in rows.items():
                replica.take_rows(name, ids, values)

    def _abort(self, ticket: int) -> None:
        """Or a server would wait for tensors that will never come."""
        with contextlib.suppress(rt.TransportError):
            self.scope.abort(ticket, f"{self._endpoint.name} gave up its request")
            if self._address:
                self.tell("abort", aborted=ticket)

    def _await_reply(
        self, ticket: int, asking: rt.Transfer, transfers: list[rt.Transfer]
    ) -> Message:
        coordinator = self.servers[0]
        started, warn_after = time.monotonic(), self._endpoint.stall_warning
        status = f"waiting for {coordinator} to answer"
        aborted = False
        quiet_wait = _messages.longest_quiet_wait(self._endpoint)
        queue = self._endpoint.completion_queue()
        receive = self.scope.irecv("reply", coordinator)
        try:
            for transfer in (receive, *transfers):
                queue.add(transfer)
            while True:
                ended = _messages.ended_within(queue, quiet_wait)
                if receive in ended:
                    message = _messages.decode(receive)
                    self._check_ended(message)
                    if message["ticket"] == ticket:
                        self.job = message["job"]
                        if message["kind"] in ("error", "ended"):
                            raise _messages.error_of(message)
                        if message["kind"] != "waiting":
                            return message
                        status = message["text"]
                    receive = self.scope.irecv("reply", coordinator)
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

    def _poll_ended(self) -> None:
        """Raises if the job has failed, or the coordinator is lost. No reply may be due."""
        receive = self.scope.irecv("reply", self.servers[0])
        if not receive.cancel():
            self._check_ended(_messages.decode(receive))

    def _check_ended(self, message: Message) -> None:
        if message["kind"] == "ended" and message["job"] == self.job:
            raise _messages.error_of(message)

    # ---- Time ----

    def _timer(self) -> Callable[[float, str], None]:
        """Starts the time-out. What it returns takes how long a wait has lasted, and what for."""
        self._deadline = time.monotonic() + self._endpoint.timeout
        warn_after = self._endpoint.stall_warning

        def mind_the_time(waited: float, status: str) -> None:
            nonlocal warn_after
            self._check_deadline(status)
            if waited >= warn_after:
                warn_after = 2 * waited
                logger.warning("%s has waited %.3g s: %s", self._endpoint.name, waited, status)

        return mind_the_time

    def _check_deadline(self, status: str) -> None:
        if time.monotonic() >= self._deadline:
            name, seconds = self._endpoint.name, self._endpoint.timeout
            raise rt.TransferTimeoutError(f"{name} gave up after {seconds:g} s: {status}")
