"""Says what a transfer is waiting for, or why it failed."""

import difflib
import enum
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol, TypeVar

from rdma_transport import _errors
from rdma_transport._errors import TransportError, logger
from rdma_transport._frameworks import Framework
from rdma_transport._members import Members, list_names

_Array = tuple[str, tuple[int, ...]]
Outline = _Array | dict[str, _Array] | None
_Error = TypeVar("_Error", bound=TransportError)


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
    """A send, a receive, or a tensor that has come and is unclaimed."""

    op: str
    scope: str
    key: str
    step: int | None
    peer: int | None
    age: float = 0.0


class _Engine(Protocol):
    @property
    def members(self) -> Members: ...
    @property
    def inert(self) -> bool: ...
    def peer_stats(self, peer: int) -> dict[str, Any]: ...
    def subjects(self) -> list[Subject]: ...


def _quote(key: str) -> str:
    return repr(key if len(key) <= 300 else key[:300] + "...")


def _step(step: int | None) -> str:
    return "no step" if step is None else f"step {step}"


def _show(outline: Outline) -> str:
    if isinstance(outline, dict):
        return f"a mapping of {len(outline)} tensors"
    return "DEAD" if outline is None else f"{outline[0]} of shape {outline[1]}"


def _contrast(found: Outline, out: Outline) -> str:
    if not (isinstance(found, dict) and isinstance(out, dict)):
        return f"the tensor is {_show(found)}, but out is {_show(out)}"
    faults = [f"out lacks {name!r}" for name in found if name not in out]
    faults += [f"only out has {name!r}" for name in out if name not in found]
    faults += [
        f"{name!r} is {_show(part)}, but in out it is {_show(out[name])}"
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

    def name(self, subject: Subject) -> str:
        notes = [] if subject.step is None else [_step(subject.step)]
        notes += [f"scope {subject.scope!r}"] if subject.scope else []
        where = f" ({', '.join(notes)})" if notes else ""
        peer = "any member" if subject.peer is None else self._members.names[subject.peer]
        direction = "to" if subject.op == "send" else "from"
        return f"{subject.op} of {_quote(subject.key)}{where} {direction} {peer}"

    def _error(self, kind: type[_Error], subject: Subject, what: str) -> _Error:
        peer = None if subject.peer is None else self._members.names[subject.peer]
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

    def closure(self) -> str:
        if self._engine.inert:
            return "an endpoint cannot be used in the child of a fork"
        return "the endpoint is closed"

    def _loss(self, subject: Subject, detail: str) -> TransportError:
        ranks = self._members.others() if subject.peer is None else [subject.peer]
        names = [self._members.names[rank] for rank in ranks]
        who = names[0] if len(names) == 1 else f"every other member ({list_names(names)})"
        what = f"failed: {who} is lost{': ' if detail else ''}{detail}"
        error = self._error(_errors.PeerLostError, subject, what)
        error.peer = names[0] if len(names) == 1 else None
        return error

    # ---- Waits ----

    def timeout(self, subjects: Sequence[Subject], seconds: float) -> TransportError:
        if not subjects:
            return _errors.TransferTimeoutError(f"the wait timed out after {seconds:g} s")
        what = f"timed out after {seconds:g} s. {self._explain(subjects)}"
        return self._error(_errors.TransferTimeoutError, subjects[0], what)

    def warn(self, subjects: Sequence[Subject], seconds: float, during: str = "") -> None:
        if subjects:
            logger.warning(
                "%s: %s has waited %.3g s. %s",
                f"{self._members.name}, in {during}" if during else self._members.name,
                self.name(subjects[0]),
                seconds,
                self._explain(subjects),
            )

    def _explain(self, subjects: Sequence[Subject]) -> str:
        first = subjects[0]
        sentences = [self._standing(first.peer)]
        if first.op == "recv":
            sentences.append(self._near_miss(first))
        elif first.peer is not None:
            sentences.append(self._why_unsent(first.peer))
        if len(subjects) > 1:
            rest = [self.name(subject) for subject in subjects[1:4]]
            more = f" and {len(subjects) - 4} more" if len(subjects) > 4 else ""
            sentences.append(f"Also pending: {'; '.join(rest)}{more}.")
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
        name = self._members.names[rank]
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
        others = self._members.others()
        if len(others) <= 1:
            return self._standing(others[0]) if others else "This endpoint is the only member."
        stats = {self._members.names[rank]: self._engine.peer_stats(rank) for rank in others}
        absent = [name for name, peer in stats.items() if not peer["linked"]]
        silent = [name for name, peer in stats.items() if peer.get("silence")]
        tail = f"; not {list_names(absent)}" if absent else ""
        tail += f". No heartbeat comes from {list_names(silent)}" if silent else ""
        return f"{len(others) - len(absent)} of {len(others)} other members are linked{tail}."

    def _near_miss(self, wanted: Subject) -> str:
        unclaimed = [other for other in self._engine.subjects() if other.op == "unclaimed"]
        same_key = [other for other in unclaimed if other.key == wanted.key]
        nearest = min(same_key, key=lambda other: _distance(wanted, other), default=None)
        if nearest and nearest.scope == wanted.scope:
            return self._how_it_differs(wanted, nearest)
        # What lies in another scope is most likely some library's, so it is the last guess.
        neighbours = [other for other in unclaimed if other.scope == wanted.scope]
        senders = {other.key: other.peer for other in neighbours[:1000] if len(other.key) <= 300}
        for key in difflib.get_close_matches(wanted.key[:300], senders, n=1, cutoff=0.8):
            return f"{self._sender(senders[key])} has sent {_quote(key)}. Is one key misspelt?"
        return self._how_it_differs(wanted, nearest) if nearest else ""

    def _sender(self, rank: int | None) -> str:
        return "Someone" if rank is None else self._members.names[rank]

    def _how_it_differs(self, wanted: Subject, other: Subject) -> str:
        sent = f"{self._sender(other.peer)} has sent that key"
        if other.scope != wanted.scope:
            scope = f"in scope {other.scope!r}" if other.scope else "outside any scope"
            return f"{sent} {scope}. Do both sides use the same scope?"
        if other.step != wanted.step:
            step = "with no step" if other.step is None else f"for step {other.step}"
            return f"{sent} {step}. Do both sides count steps alike?"
        return f"{sent}. Is src the right member?" if other.peer != wanted.peer else ""


def _distance(wanted: Subject, other: Subject) -> tuple[bool, int, int]:
    differences = (other.step != wanted.step) + (wanted.peer not in (None, other.peer))
    return other.scope != wanted.scope, differences, abs((other.step or 0) - (wanted.step or 0))
