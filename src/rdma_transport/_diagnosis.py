"""Says what a transfer is waiting for, or why it failed."""

import collections
import difflib
import enum
import time
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol, TypeVar

from rdma_transport import _errors
from rdma_transport._errors import TransportError, logger
from rdma_transport._frameworks import Framework
from rdma_transport._members import Members, list_names

_Array = tuple[str, tuple[int, ...]]
Outline = _Array | dict[str, _Array] | None
_Error = TypeVar("_Error", bound=TransportError)
# Stalls of different kinds that are logged close together.
_MOST_WARNINGS = 8


class TreeOutline(dict[str, _Array]):
    """A tree's tensors, by path."""


class Ending(enum.StrEnum):
    CANCELLED = "cancelled"
    WITHDRAWN = "withdrawn"
    CLOSED = "closed"
    ABORTED = "aborted"
    MISMATCH = "mismatched"
    PEER_LOST = "peer lost"
    UNREACHABLE = "peer unreachable"
    UNAVAILABLE = "no link"
    NO_MEMORY = "out of memory"
    GPU_FAILED = "GPU failed"


class Subject(NamedTuple):
    """A send, receive, fetch or publication, or a tensor that has come and is unexpected."""

    op: str
    scope: str
    key: str
    step: int | None
    peer: int | None
    age: float = 0.0
    # The name by which the call gave a guest, which may have no rank of its own any more.
    guest: str = ""
    # What the source of a fetch has answered.
    answer: str = ""


class _Engine(Protocol):
    @property
    def members(self) -> Members: ...
    @property
    def inert(self) -> bool: ...
    def peer_stats(self, peer: int) -> dict[str, Any]: ...
    def is_linked(self, peer: int) -> bool: ...
    def absent_and_silent(self) -> tuple[list[int], list[int]]: ...
    def nearest_unexpected(self, wanted: Subject) -> Subject | None: ...
    def count_like(self, subject: Subject) -> int: ...


def _quote(key: str) -> str:
    return repr(key if len(key) <= 300 else key[:300] + "...")


def _step(step: int | None) -> str:
    return "no step" if step is None else f"step {step}"


def _show(outline: Outline) -> str:
    if isinstance(outline, dict):
        kind = "Tree" if isinstance(outline, TreeOutline) else "mapping"
        return f"a {kind} of {len(outline)} tensors"
    return "DEAD" if outline is None else f"{outline[0]} of shape {outline[1]}"


def _contrast(found: Outline, out: Outline) -> str:
    if not (isinstance(found, dict) and isinstance(out, dict) and type(found) is type(out)):
        return f"the tensor is {_show(found)}, but out is {_show(out)}"
    quote = "tree{:.300}".format if isinstance(found, TreeOutline) else repr
    faults = [f"out lacks {quote(name)}" for name in found if name not in out]
    faults += [f"only out has {quote(name)}" for name in out if name not in found]
    faults += [
        f"{quote(name)} is {_show(part)}, but in out it is {_show(out[name])}"
        for name, part in found.items()
        if out.get(name, part) != part
    ]
    return list_names(faults, 4)


def _unheld(found: Outline, framework: Framework | None) -> str:
    parts = found.values() if isinstance(found, dict) else [found]
    held = framework.dtypes() if framework else None
    names = {part[0].removeprefix("big-endian ") for part in parts if part} - (held or set())
    holder = framework.name if framework else "NumPy on this machine"
    advice = framework.advice if framework else ""
    return (
        f"the tensor is {_show(found)}, and {holder} cannot hold {'/'.join(sorted(names))}.{advice}"
    )


class Diagnosis:
    def __init__(self, engine: _Engine) -> None:
        self._engine = engine
        self._members = engine.members
        # By rank: why the last attempt at a link failed, or why the link was lost.
        self.obstacles: dict[int, str] = {}
        # When the latest stalls were logged, and the kind of each.
        self._logged: collections.deque[tuple[float, object]] = collections.deque(
            maxlen=_MOST_WARNINGS
        )

    def peer_name(self, subject: Subject) -> str | None:
        if subject.peer is None:
            return None
        return subject.guest or self._members.name_of(subject.peer)

    def name(self, subject: Subject) -> str:
        notes = [] if subject.step is None else [_step(subject.step)]
        notes += [f"scope {subject.scope!r}"] if subject.scope else []
        where = f" ({', '.join(notes)})" if notes else ""
        peer = self.peer_name(subject) or "any member"
        direction = "to" if subject.op in ("send", "publication") else "from"
        return f"{subject.op} of {_quote(subject.key)}{where} {direction} {peer}"

    def _error(self, kind: type[_Error], subject: Subject, what: str) -> _Error:
        peer = self.peer_name(subject)
        return kind(f"{self.name(subject)} {what}", key=subject.key, step=subject.step, peer=peer)

    # ---- Failures ----

    def failure(
        self,
        subject: Subject,
        ending: Ending,
        detail: str,
        *,
        found: Outline,
        out: Outline,
        framework: Framework | None,
    ) -> TransportError:
        if ending is Ending.ABORTED:
            why = f": {detail}" if detail else ""
            error = self._error(
                _errors.StepAbortedError, subject, f"failed: its step was aborted{why}"
            )
            error.reason = detail
            return error
        if ending is Ending.MISMATCH:
            cause = _unheld(found, framework) if out is None else _contrast(found, out) + "."
            return self._error(
                _errors.TensorMismatchError, subject, f"failed: {cause} It can still be received."
            )
        if ending is Ending.PEER_LOST:
            return self._loss(subject, detail)
        kind, what = {
            Ending.CANCELLED: (_errors.TransferCancelledError, "was cancelled"),
            Ending.WITHDRAWN: (_errors.TransferCancelledError, "was cancelled by the sender"),
            Ending.CLOSED: (_errors.TransferCancelledError, f"was cancelled: {self.closure()}"),
            Ending.UNREACHABLE: (_errors.TransferTimeoutError, f"timed out: {detail}"),
            Ending.UNAVAILABLE: (_errors.ConfigError, f"failed: {detail}"),
            Ending.GPU_FAILED: (TransportError, f"failed on the GPU: {detail}"),
            Ending.NO_MEMORY: (
                _errors.OutOfMemoryError,
                f"failed: no memory for {_show(found) if found else 'it'}",
            ),
        }[ending]
        return self._error(kind, subject, what)

    def fetch_failure(
        self, subject: Subject, ending: Ending | None, detail: str, framework: Framework | None
    ) -> TransportError:
        if ending is Ending.MISMATCH:
            advice = framework.advice if framework and detail.endswith("cannot hold") else ""
            return self._error(_errors.TensorMismatchError, subject, f"failed: {detail}.{advice}")
        kinds = {
            None: _errors.ConfigError,
            Ending.WITHDRAWN: _errors.TransferCancelledError,
            Ending.NO_MEMORY: _errors.OutOfMemoryError,
        }
        if ending and (ending not in kinds or not detail):
            return self.failure(subject, ending, detail, found=None, out=None, framework=None)
        return self._error(kinds[ending], subject, f"failed: {detail}")

    def closure(self) -> str:
        if self._engine.inert:
            return "an endpoint cannot be used in the child of a fork"
        return "the endpoint is closed"

    def _loss(self, subject: Subject, detail: str) -> TransportError:
        guests = self._members.guests
        if name := self.peer_name(subject):
            names = [name]
        else:
            names = [self._members.names[rank] for rank in self._members.others()]
            names += [guests.default] if guests.default else guests.by_rank.copy().values()
        everyone = "every peer" if guests.by_rank else "every other member"
        who = names[0] if len(names) == 1 else f"{everyone} ({list_names(names)})"
        what = f"failed: {who} is lost{': ' if detail else ''}{detail}"
        error = self._error(_errors.PeerLostError, subject, what)
        error.peer = names[0] if len(names) == 1 else None
        return error

    # ---- Waits ----

    def timeout(self, subjects: Sequence[Subject], seconds: float, more: int = 0) -> TransportError:
        """`more` counts those that are pending besides `subjects`."""
        if not subjects:
            return _errors.TransferTimeoutError(f"the wait timed out after {seconds:g} s")
        what = f"timed out after {seconds:g} s. {self._explain(subjects, more)}"
        return self._error(_errors.TransferTimeoutError, subjects[0], what)

    def warn(
        self, subjects: Sequence[Subject], seconds: float, during: str = "", more: int = 0
    ) -> None:
        """One line stands for all the waits that are like it."""
        if not subjects or not self._is_news(subjects[0], seconds, during):
            return
        first = subjects[0]
        alike = self._engine.count_like(first) - 1 if len(subjects) == 1 else 0
        logger.warning(
            "%s: %s has waited %.3g s. %s%s",
            f"{self._members.name}, in {during}" if during else self._members.name,
            *(self.name(first), seconds, self._explain(subjects, more)),
            f" Pending transfers like it: {alike} more." if alike > 0 else "",
        )

    def _is_news(self, subject: Subject, seconds: float, during: str) -> bool:
        # A wait is logged at each doubling, so its own last line is too old to count here.
        now = time.monotonic()
        recent = [kind for when, kind in list(self._logged) if now - when < seconds / 3]
        kind = (subject.op, subject.scope, subject.peer, during)
        if kind in recent or len(recent) == _MOST_WARNINGS:
            return False
        self._logged.append((now, kind))
        return True

    def _explain(self, subjects: Sequence[Subject], more: int) -> str:
        first = subjects[0]
        sentences = [self._standing(first.peer)]
        if first.op == "recv":
            sentences.append(self._near_miss(first))
        elif first.answer:
            sentences.append(f"{first.answer}.")
        elif first.op == "send" and first.peer is not None:
            sentences.append(self._why_unsent(first.peer))
        if len(subjects) > 1:
            rest = "; ".join(self.name(subject) for subject in subjects[1:4])
            more += max(len(subjects) - 4, 0)
            sentences.append(f"Also pending: {rest}{f' and {more} more' if more else ''}.")
        return " ".join(filter(None, sentences))

    def _why_unsent(self, rank: int) -> str:
        stats = self._engine.peer_stats(rank)
        if not stats["linked"] or stats.get("silence"):
            return ""
        return (
            "It has not taken the tensor; does it receive that key and step? A send waits for that "
            f"once max_buffered_bytes are held for the peer ({stats['buffered_bytes']} now), and "
            "an isend always."
        )

    def _standing(self, rank: int | None) -> str:
        if rank is None:
            return self._standing_of_all()
        name = self._members.name_of(rank)
        stats = self._engine.peer_stats(rank)
        if rank == self._members.rank:
            return f"{name} is this endpoint itself."
        if silence := stats.get("silence"):
            return (
                f"{name} is linked over {stats['transport']} but has been silent for "
                f"{silence:.3g} s, so it may be frozen or cut off."
            )
        if stats["linked"]:
            return f"{name} is alive over {stats['transport']}."
        state = "is not linked any more" if stats["transport"] else "has never been reached"
        obstacle = self.obstacles.get(rank)
        return f"{name} {state}{': ' + obstacle if obstacle else ''}."

    def _standing_of_all(self) -> str:
        names = self._members.names
        if len(names) == 1:
            guests = self._members.guests
            count = sum(self._engine.is_linked(rank) for rank in guests.by_rank.copy())
            also = (
                f", and has {count} guest{'s' * (count != 1)}" if count or guests.listening else ""
            )
            return f"This endpoint is the only member{also}."
        if len(names) == 2:
            return self._standing(1 - self._members.rank)
        absent, silent = ([names[it] for it in ranks] for ranks in self._engine.absent_and_silent())
        tail = f"; not {list_names(absent)}" if absent else ""
        tail += f". No heartbeat comes from {list_names(silent)}" if silent else ""
        return f"{len(names) - 1 - len(absent)} of {len(names) - 1} other members are linked{tail}."

    def _near_miss(self, wanted: Subject) -> str:
        other = self._engine.nearest_unexpected(wanted)
        if other is None:
            return ""
        if other.peer is not None and self._engine.peer_stats(other.peer)["backlogged"]:
            return (
                f"{self._sender(other.peer)} is so far ahead that it holds tensors back, and "
                "asking it for one takes a round trip."
            )
        if other.key == wanted.key:
            return self._how_it_differs(wanted, other)
        if difflib.get_close_matches(wanted.key[:300], [other.key[:300]], cutoff=0.8):
            return f"{self._sender(other.peer)} has sent {_quote(other.key)}. Is one key misspelt?"
        return ""

    def _sender(self, rank: int | None) -> str:
        return "Someone" if rank is None else self._members.name_of(rank)

    def _how_it_differs(self, wanted: Subject, other: Subject) -> str:
        sent = f"{self._sender(other.peer)} has sent that key"
        if other.scope != wanted.scope:
            scope = f"in scope {other.scope!r}" if other.scope else "outside any scope"
            return f"{sent} {scope}. Do both sides use the same scope?"
        if other.step != wanted.step:
            step = "with no step" if other.step is None else f"for step {other.step}"
            return f"{sent} {step}. Do both sides count steps alike?"
        return f"{sent}. Is src the right member?" if other.peer != wanted.peer else ""
