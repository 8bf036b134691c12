"""Receives the control messages for the coordinator, sends its own, and reports stalls."""

import contextlib
import time
from collections.abc import Callable
from typing import Any

import rdma_transport as rt
from rdma_transport.ps import _messages
from rdma_transport.ps._membership import Member, Membership, Presence, Request
from rdma_transport.ps._messages import Message, logger

# A receive from a lost member fails at once, so there is nothing to sleep on until it is back.
_REDIAL = 0.05


class ControlChannel:
    def __init__(self, endpoint: rt.Endpoint, servers: list[str], membership: Membership) -> None:
        self.job = _messages.new_number()
        self._endpoint = endpoint
        self._scope = endpoint.scope(_messages.SCOPE)
        self._servers = servers
        self._membership = membership
        self._quiet_wait = _messages.longest_quiet_wait(endpoint)
        # Each server names the step of its orders, so that none is left over from an earlier job.
        self._order_steps: dict[str, int] = {}
        self._reports: dict[str, Message] = {}
        self._queue = endpoint.completion_queue()
        self._listening: dict[rt.Transfer, str] = {}
        self._unheard = [*servers[1:], *membership.members]
        self._redial_at = 0.0
        # The other servers' addresses, and the receive of the next guest's knock.
        self._addresses: list[str] = []
        self._knock: rt.Transfer | None = None
        # Whatever goes wrong from here on, this server's own thread can be told.
        self._hear(self._receive_from(servers[0]))

    # ---- Sending ----

    def order(self, kind: str, **fields: Any) -> None:
        message = _messages.encode({"kind": kind, **fields})
        for server, order_step in self._order_steps.items():
            # A loss shows in the receive from that server.
            with contextlib.suppress(rt.TransportError):
                self._scope.send("order", message, server, step=order_step)

    def tell(self, worker: str, ticket: int | None, kind: str, **fields: Any) -> None:
        message = _messages.encode({"kind": kind, "ticket": ticket, "job": self.job, **fields})
        with contextlib.suppress(rt.TransportError):
            self._scope.send("reply", message, worker)

    def answer(self, member: Member, kind: str, **fields: Any) -> None:
        assert member.request
        self.tell(member.name, member.request.ticket, kind, **fields)
        self._membership.set_request(member, None)

    def revoke(self, member: Member, reason: str) -> None:
        """Ends the transfers of its latest request, on every member."""
        if member.ticket is not None:
            with contextlib.suppress(rt.TransportError):
                self._scope.abort(member.ticket, reason)
            member.ticket = None

    def refuse(self, member: Member, error: rt.TransportError) -> None:
        logger.warning("%s refuses %s: %s", self._endpoint.name, member.name, error)
        self.answer(member, "error", **_messages.describe_error(error, member.name))
        self._lose(member, f"refused: {error}")

    def hang_up(self, failure: Message | None) -> None:
        if failure:
            self._hear_those_waiting()
            for member in self._membership.members.values():
                if member.presence == Presence.HERE:
                    ticket = member.request.ticket if member.request else None
                    self.tell(member.name, ticket, "ended", **failure)
                    self.revoke(member, failure["text"])
        self.order("stop", failure=failure)
        _messages.withdraw([*self._listening, *filter(None, [self._knock])])

    def _hear_those_waiting(self) -> None:
        """So that they too learn why the job ends."""
        for receive in [it for it in self._listening if it.done()]:
            with contextlib.suppress(rt.TransportError):
                self._hear(receive)

    # ---- Receiving ----

    def reports(self, doing: str) -> dict[str, Message]:
        """Waits for one from each server."""

        def describe() -> str:
            awaited = ", ".join(it for it in self._servers if it not in self._reports)
            return f"waiting for {awaited} to {doing}"

        self._record_progress()
        while len(self._reports) < len(self._servers):
            self.listen(describe)
        return {server: self._reports.pop(server) for server in self._servers}

    def listen(self, describe_wait: Callable[[], str]) -> None:
        """Returns after something has happened, or after a moment."""
        now = time.monotonic()
        if self._unheard and now >= self._redial_at:
            self._redial_at = now + _REDIAL
            while self._unheard:
                self._listen_to(self._unheard.pop())
        patience = min(self._quiet_wait, self._membership.next_deadline(now))
        seconds = min(patience, _REDIAL) if self._unheard else patience
        for receive in _messages.ended_within(self._queue, seconds):
            if receive is self._knock:
                self._hear_knock(receive)
            elif receive in self._listening:
                self._hear(receive)
        self._mind_the_time(describe_wait)

    def _listen_to(self, name: str) -> None:
        self._queue.add(self._receive_from(name))

    def _receive_from(self, name: str) -> rt.Transfer:
        if name in self._membership.members:
            receive = self._scope.irecv("request", name)
        elif name in self._order_steps:
            receive = self._scope.irecv("report", name, step=self._order_steps[name])
        else:
            receive = self._scope.irecv("hello", name)
        self._listening[receive] = name
        return receive

    def _hear(self, receive: rt.Transfer) -> None:
        name = self._listening.pop(receive)
        member = self._membership.members.get(name)
        try:
            message = _messages.decode(receive)
        except rt.TransportError as error:
            if member is None:
                raise _server_error(name, error) from None
            if member.head_start is not None:
                self._lose(member, "lost")
                return
            if member.presence == Presence.HERE:
                self._lose(member, "lost")
            elif isinstance(error, rt.ConfigError):
                member.trouble = str(error)
            self._unheard.append(name)
            return
        self._record_progress()
        if member:
            self._hear_worker(member, message)
        else:
            self._hear_server(name, message)
        if member is None or name in self._membership.members:
            self._listen_to(name)

    def _hear_server(self, name: str, message: Message) -> None:
        if message["kind"] == "failed":
            raise _messages.error_of(message)
        if message["kind"] == "hello":
            self._order_steps[name] = message["order_step"]
        self._reports[name] = message

    def _hear_worker(self, member: Member, message: Message) -> None:
        kind = message["kind"]
        # A guest's knock may overtake the last messages of its earlier session.
        if member.head_start is not None and message["session"] != member.session:
            return
        if kind != "join" and message["job"] not in (None, self.job):
            if "ticket" in message:
                error = rt.PeerLostError("the servers have restarted", peer=self._endpoint.name)
                failure = _messages.describe_error(error, member.name)
                self.tell(member.name, message["ticket"], "error", **failure)
        elif kind == "abort":
            if member.ticket == message["aborted"]:
                self.revoke(member, f"{member.name} gave up its request")
        elif kind == "leave" and member.head_start is not None:
            self._remove_guest(member, finished=True)
        elif kind == "leave":
            self._membership.part(member, Presence.LEFT)
        elif kind == "fail":
            if member.presence in (Presence.HERE, Presence.UNSEEN):
                self._lose(member, f"failed: {message['text']}")
        else:
            if kind == "join" and member.session != message["session"]:
                self._start_session(member, message["session"])
            member.ticket = message["ticket"]
            request = Request(kind, message["ticket"], message["basis"], message["intact"])
            request.dense, request.sparse, request.assigned = (
                int(it, 16) for it in message["masks"]
            )
            request.schema, request.untrained = message.get("schema"), message.get("untrained", ())
            self._membership.hear(member, request)

    def _start_session(self, member: Member, session: int) -> None:
        """Ends what is left of the one before, whose process may have died unnoticed."""
        reason = f"{member.name} has joined again"
        self.revoke(member, reason)
        self._membership.set_request(member, None)
        if member.session is not None:
            with contextlib.suppress(rt.TransportError):
                self._scope.abort(member.session, reason)
        member.session = session

    def _lose(self, member: Member, trouble: str) -> None:
        self._membership.part(member, Presence.LOST, trouble)
        self.revoke(member, f"{member.name} is lost")
        if member.head_start is not None:
            logger.warning("%s goes on without %s", self._endpoint.name, member)
            self._remove_guest(member, finished=False)

    # ---- Guests ----

    def admit_guests(self, addresses: list[str]) -> None:
        self._addresses = addresses
        self._knock = self._scope.irecv("knock")
        self._queue.add(self._knock)

    def _hear_knock(self, receive: rt.Transfer) -> None:
        name = receive.peer
        if isinstance(error := receive.exception(), rt.TransferCancelledError) and name is None:
            raise error
        self.admit_guests(self._addresses)
        try:
            session = _messages.decode(receive)["session"]
        except rt.TransportError as error:
            logger.warning("%s refuses %s: %s", self._endpoint.name, name, error)
            return
        assert name
        if name not in self._membership.members:
            self._membership.add_guest(name)
            self._listen_to(name)
        self._record_progress()
        self._start_session(self._membership.members[name], session)
        self.order("expect", worker=name, session=session)
        with contextlib.suppress(rt.TransportError):
            answer = _messages.encode({"addresses": self._addresses})
            self._scope.send("addresses", answer, name, step=session)

    def _remove_guest(self, member: Member, finished: bool) -> None:
        self._membership.remove_guest(member, finished)
        receives = [it for it, name in self._listening.items() if name == member.name]
        for receive in receives:
            del self._listening[receive]
        _messages.withdraw(receives)
        self.order("forget", worker=member.name)

    # ---- Stalls ----

    def _record_progress(self) -> None:
        self._progress_at = time.monotonic()
        self._warn_after = self._endpoint.stall_warning

    def _mind_the_time(self, describe_wait: Callable[[], str]) -> None:
        waited = time.monotonic() - self._progress_at
        if waited >= self._endpoint.timeout:
            raise rt.TransferTimeoutError(
                f"the servers gave up after {self._endpoint.timeout:g} s: {describe_wait()}"
            )
        if waited >= self._warn_after:
            self._warn_after = 2 * waited
            text = describe_wait()
            logger.warning("%s has waited %.3g s: %s", self._endpoint.name, waited, text)
            self.order("waiting", text=text, seconds=waited)
            for member in self._membership.members.values():
                if member.request:
                    self.tell(member.name, member.request.ticket, "waiting", text=text)


def _server_error(name: str, error: rt.TransportError) -> rt.TransportError:
    if not isinstance(error, rt.PeerLostError):
        return error
    return rt.PeerLostError(f"the job cannot go on without {name}: {error}", peer=name)
