"""Who is here and what they have asked for, and from that, whose turn it is. It does no I/O."""

import enum
import math
from dataclasses import dataclass
from typing import NamedTuple

from rdma_transport.ps._layout import Model

MODES = ("sync", "async", "bounded")
# The first worker's `join` is `asked` for its values, which then come with a `seed`.
_JOINING = ("join", "asked", "seed")


class Policy(NamedTuple):
    mode: str
    staleness: int | None
    min_workers: int | None
    grace: float


class Presence(enum.Enum):
    UNSEEN = enum.auto()
    HERE = enum.auto()
    LOST = enum.auto()
    LEFT = enum.auto()


@dataclass
class Request:
    """`kind` is `join`, `seed`, `push` or `pull`. `basis` is the step of the worker's values."""

    kind: str
    ticket: int
    arrival: float
    model: Model
    basis: int


@dataclass(eq=False)
class Member:
    name: str
    presence: Presence = Presence.UNSEEN
    # Why it is not here, if that is known.
    trouble: str = ""
    request: Request | None = None
    # Its latest, whose parameters may be on their way even after the request has been answered.
    ticket: int | None = None
    applied: int = 0
    # When enough others were first held up by it, since it last spoke.
    awaited_since: float | None = None

    def asks(self, *kinds: str) -> bool:
        return self.request is not None and self.request.kind in kinds

    def __str__(self) -> str:
        return f"{self.name} ({self.trouble})" if self.trouble else self.name


def _listed(members: list[Member], most: int = 8) -> str:
    rest = f" and {len(members) - most} more" if len(members) > most else ""
    return ", ".join(map(str, members[:most])) + rest


class Membership:
    def __init__(self, workers: list[str], policy: Policy) -> None:
        self.members = {name: Member(name) for name in workers}
        self._policy = policy
        self._deserted_since: float | None = None

    def asking(self, *kinds: str) -> list[Member]:
        """In rank order."""
        return [member for member in self.members.values() if member.asks(*kinds)]

    def remaining(self) -> list[Member]:
        return [member for member in self.members.values() if member.presence != Presence.LEFT]

    def _may_go_without(self, missing: list[Member], now: float) -> bool:
        """Those who have left count as present, so that finishing early blocks nobody."""
        least = self._policy.min_workers
        if not missing or least is None or len(self.members) - len(missing) < least:
            return not missing
        for member in missing:
            if member.awaited_since is None:
                member.awaited_since = now
        return all(it.presence == Presence.LOST or self._grace_left(it, now) <= 0 for it in missing)

    def _grace_left(self, member: Member, now: float) -> float:
        since = member.awaited_since
        return math.inf if since is None else since + self._policy.grace - now

    def next_deadline(self, now: float) -> float:
        """Seconds until an answer here may change by itself."""
        times = (self._grace_left(member, now) for member in self.members.values())
        return min((it for it in times if it > 0), default=math.inf)

    def _ahead_of_seeder(self) -> list[Member]:
        remaining = self.remaining()
        joined = (place for place, it in enumerate(remaining) if it.asks(*_JOINING))
        return remaining[: next(joined, len(remaining))]

    def seeder(self, now: float) -> Member | None:
        """Whose values the servers start from."""
        joined = self.asking(*_JOINING)
        return joined[0] if joined and self._may_go_without(self._ahead_of_seeder(), now) else None

    def _yet_to_push(self) -> list[Member]:
        return [member for member in self.remaining() if not member.asks("push")]

    def next_step(self, now: float) -> list[Member]:
        """Whose gradients make the next step, if it can be taken now."""
        pushing = self.asking("push")
        if self._policy.mode != "sync":
            return sorted(pushing, key=lambda it: it.request.arrival if it.request else now)[:1]
        return pushing if pushing and self._may_go_without(self._yet_to_push(), now) else []

    def _too_far_behind(self, applied: int) -> list[Member]:
        if self._policy.staleness is None:
            return []
        return [it for it in self.remaining() if it.applied < applied - self._policy.staleness]

    def may_pull(self, member: Member, now: float, after_push: bool = False) -> bool:
        behind = self._too_far_behind(member.applied + after_push)
        return self._may_go_without([it for it in behind if it is not member], now)

    def is_over(self, now: float) -> bool:
        remaining = self.remaining()
        if any(member.presence == Presence.HERE for member in remaining):
            self._deserted_since = None
            return False
        least = self._policy.min_workers
        if self._policy.mode == "async" and all(it.presence == Presence.LOST for it in remaining):
            least = least or 1
        if not remaining or least is None or len(self.members) - len(remaining) < least:
            return not remaining
        if self._deserted_since is None:
            self._deserted_since = now
        return now - self._deserted_since >= self._policy.grace

    def describe_wait(self, step: int, seeded: bool) -> str:
        remaining, held = self.remaining(), self.asking("join", "pull")
        if not seeded:
            awaited = self._ahead_of_seeder()[:1] or remaining[:1]
            return f"step {step}: no values yet; waiting for {_listed(awaited)} to call init"
        if self._policy.mode == "sync":
            count = f"{len(self.asking('push'))} of {len(remaining)} workers"
            return f"step {step}: {count}; waiting for {_listed(self._yet_to_push())}"
        if held:
            behind = self._too_far_behind(min(member.applied for member in held))
            names = ", ".join(member.name for member in held[:8])
            return f"step {step}: {names} too far ahead; waiting for {_listed(behind)}"
        return f"step {step}: waiting for {_listed(remaining)}"
