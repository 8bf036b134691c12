"""The coordinator's ears and mouth: it keeps the roster up to date, and reports stalls."""

import contextlib
import time
from collections.abc import Callable
from typing import Any

import rdma_transport as rt
from rdma_transport.ps import _notes
from rdma_transport.ps._notes import Note, logger
from rdma_transport.ps._roster import Member, Presence, Request, Roster

# A receive from a lost member fails at once, so there is nothing to sleep on until it is back.
_REDIAL = 0.05


class Switchboard:
    def __init__(self, endpoint: rt.Endpoint, servers: list[str], roster: Roster) -> None:
        self.job = _notes.new_number()
        self._endpoint = endpoint
        self._scope = endpoint.scope(_notes.SCOPE)
        self._servers = servers
        self._roster = roster
        self._quiet_wait = _notes.longest_quiet_wait(endpoint)
        # Each server names the step of its orders, so that none is left over from an earlier job.
        self._lines: dict[str, int] = {}
        self._reports: dict[str, Note] = {}
        self._listening: dict[rt.Transfer, str] = {}
        self._unheard = [*servers[1:], *roster.members]
        self._redial_at = 0.0
        # Whatever goes wrong from here on, this server's own thread can be told.
        self._hear(self._listen_to(servers[0]))

    # ---- Speaking ----

    def order(self, kind: str, **fields: Any) -> None:
        note = _notes.encode({"kind": kind, **fields})
        for server, line in self._lines.items():
            # A loss shows in the receive from that server.
            with contextlib.suppress(rt.TransportError):
                self._scope.send("order", note, server, step=line)

    def tell(self, worker: str, ticket: int | None, kind: str, **fields: Any) -> None:
        note = _notes.encode({"kind": kind, "ticket": ticket, "job": self.job, **fields})
        with contextlib.suppress(rt.TransportError):
            self._scope.send("reply", note, worker)

    def answer(self, member: Member, kind: str, **fields: Any) -> None:
        assert member.request
        self.tell(member.name, member.request.ticket, kind, **fields)
        member.request = None

    def revoke(self, member: Member, reason: str) -> None:
        """Ends the transfers of its latest request, on every member."""
        if member.ticket is not None:
            with contextlib.suppress(rt.TransportError):
                self._scope.abort(member.ticket, reason)
            member.ticket = None

    def refuse(self, member: Member, error: rt.TransportError) -> None:
        logger.warning("%s refuses %s: %s", self._endpoint.name, member.name, error)
        self.answer(member, "error", **_notes.describe_error(error, member.name))
        self._lose(member, f"refused: {error}")

    def hang_up(self, failure: Note | None) -> None:
        if failure:
            self._hear_those_waiting()
            for member in self._roster.members.values():
                if member.presence == Presence.HERE:
                    ticket = member.request.ticket if member.request else None
                    self.tell(member.name, ticket, "ended", **failure)
                    self.revoke(member, failure["text"])
        self.order("stop", failure=failure)
        _notes.withdraw(self._listening)

    def _hear_those_waiting(self) -> None:
        """So that they too learn why the job ends."""
        for receive in [it for it in self._listening if it.done()]:
            with contextlib.suppress(rt.TransportError):
                self._hear(receive)

    # ---- Listening ----

    def reports(self, doing: str) -> dict[str, Note]:
        """Waits for one from each server."""

        def describe() -> str:
            awaited = ", ".join(it for it in self._servers if it not in self._reports)
            return f"waiting for {awaited} to {doing}"

        self._note_progress()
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
        patience = min(self._quiet_wait, self._roster.next_deadline(now))
        seconds = min(patience, _REDIAL) if self._unheard else patience
        if _notes.first_ended(self._listening, seconds):
            for receive in [it for it in self._listening if it.done()]:
                self._hear(receive)
        self._mind_the_time(describe_wait)

    def _listen_to(self, name: str) -> rt.Transfer:
        if name in self._roster.members:
            receive = self._scope.irecv("request", name)
        elif name in self._lines:
            receive = self._scope.irecv("report", name, step=self._lines[name])
        else:
            receive = self._scope.irecv("hello", name)
        self._listening[receive] = name
        return receive

    def _hear(self, receive: rt.Transfer) -> None:
        name = self._listening.pop(receive)
        member = self._roster.members.get(name)
        try:
            note = _notes.decode(receive)
        except rt.TransportError as error:
            if member is None:
                raise _server_error(name, error) from None
            if member.presence == Presence.HERE:
                self._lose(member, "lost")
            elif isinstance(error, rt.ConfigError):
                member.trouble = str(error)
            self._unheard.append(name)
            return
        self._note_progress()
        if member:
            self._hear_worker(member, note)
        else:
            self._hear_server(name, note)
        self._listen_to(name)

    def _hear_server(self, name: str, note: Note) -> None:
        if note["kind"] == "failed":
            raise _notes.error_of(note)
        if note["kind"] == "hello":
            self._lines[name] = note["line"]
        self._reports[name] = note

    def _hear_worker(self, member: Member, note: Note) -> None:
        kind = note["kind"]
        if kind != "join" and note["job"] not in (None, self.job):
            if "ticket" in note:
                error = rt.PeerLostError("the servers have restarted", peer=self._endpoint.name)
                failure = _notes.describe_error(error, member.name)
                self.tell(member.name, note["ticket"], "error", **failure)
        elif kind == "leave":
            member.presence, member.trouble, member.request = Presence.LEFT, "", None
        elif kind == "fail":
            if member.presence in (Presence.HERE, Presence.UNSEEN):
                self._lose(member, f"failed: {note['text']}")
        else:
            if kind == "join" and member.presence == Presence.HERE:
                # Its predecessor may have gone unnoticed.
                self.revoke(member, f"{member.name} has joined again")
            member.presence, member.trouble, member.awaited_since = Presence.HERE, "", None
            member.ticket = note["ticket"]
            member.request = Request(
                kind, note["ticket"], time.monotonic(), note.get("model", {}), note["basis"]
            )

    def _lose(self, member: Member, trouble: str) -> None:
        member.presence, member.trouble, member.request = Presence.LOST, trouble, None
        self.revoke(member, f"{member.name} is lost")

    # ---- Stalls ----

    def _note_progress(self) -> None:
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
            for member in self._roster.members.values():
                if member.request:
                    self.tell(member.name, member.request.ticket, "waiting", text=text)


def _server_error(name: str, error: rt.TransportError) -> rt.TransportError:
    if not isinstance(error, rt.PeerLostError):
        return error
    return rt.PeerLostError(f"the job cannot go on without {name}: {error}", peer=name)
