"""Who is here and what they have asked for, and from that, whose turn it is. It does no I/O.

The coordinator asks after every message, so the answers come from indices, and not from a scan of
the workers. A member's presence, request and count of gradients change only through `Membership`.
"""

import collections
import enum
import itertools
import math
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from rdma_transport.ps._schema import Schema

MODES = ("sync", "async", "bounded")
# The first worker's `join` is `asked` for its values, which then come with a `seed`.
_JOINING = ("join", "asked", "seed")


class Policy(NamedTuple):
    mode: str
    staleness: int | None
    min_workers: int | None
    grace: float
    clip_norm: float | None = None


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
    basis: int
    # Whether its values are just those, so that it needs only the later changes.
    intact: bool = False
    # Of a push: the masks of the tensors with a dense gradient, a sparse one, and new values.
    dense: int = 0
    sparse: int = 0
    assigned: int = 0
    # Of a join or a seed.
    schema: Schema | None = None
    untrained: Collection[str] = ()


@dataclass(eq=False)
class Member:
    name: str
    rank: int
    presence: Presence = Presence.UNSEEN
    # Why it is not here, if that is known.
    trouble: str = ""
    request: Request | None = None
    # Its latest, whose parameters may be on their way even after the request has been answered.
    ticket: int | None = None
    session: int | None = None
    applied: int = 0
    # For a guest, and None for a member of the cluster: the count that it started from.
    head_start: int | None = None

    def asks(self, *kinds: str) -> bool:
        return self.request is not None and self.request.kind in kinds

    def __str__(self) -> str:
        return f"{self.name} ({self.trouble})" if self.trouble else self.name


def _listed(members: list[Member], most: int = 8) -> str:
    rest = f" and {len(members) - most} more" if len(members) > most else ""
    return ", ".join(map(str, members[:most])) + rest


def _in_rank_order(members: Iterable[Member]) -> list[Member]:
    return sorted(members, key=lambda member: member.rank)


@dataclass
class _Group:
    """Members for whom others may have to wait."""

    members: set[Member] = field(default_factory=set)
    # Those whose grace has not started.
    unawaited: set[Member] = field(default_factory=set)

    def discard(self, member: Member) -> None:
        self.members.discard(member)
        self.unawaited.discard(member)


class Membership:
    def __init__(self, workers: list[str], policy: Policy) -> None:
        self.members = {name: Member(name, rank) for rank, name in enumerate(workers)}
        self._policy = policy
        self._ranks = itertools.count(len(workers))
        self._guests_that_left = 0
        self._deserted_since: float | None = None
        self._counts = collections.Counter(member.presence for member in self.members.values())
        # By kind, oldest first.
        self._asking: dict[str, collections.OrderedDict[Member, None]] = collections.defaultdict(
            collections.OrderedDict
        )
        self._new_pushes: set[Member] = set()
        # These three hold no member that has left. The last two are by `applied`.
        self._not_pushing = _Group()
        self._levels: dict[int, _Group] = {}
        self._pulling: dict[int, set[Member]] = {}
        # When each one's grace ends, soonest first. It starts when enough others are first held
        # up by that member, and is forgotten when the member speaks.
        self._grace_ends: collections.OrderedDict[Member, float] = collections.OrderedDict()
        for member in self.members.values():
            self._index(member)

    # ---- Changes ----

    def add_guest(self, name: str) -> None:
        """It starts level with the slowest, so that it holds up nobody by its staleness."""
        level = min(self._levels, default=0)
        self.members[name] = Member(name, next(self._ranks), applied=level, head_start=level)
        self._counts[Presence.UNSEEN] += 1
        self._index(self.members[name])

    def remove_guest(self, member: Member, finished: bool) -> None:
        """It cannot come back under its name, so nobody waits for it."""
        self.part(member, Presence.LEFT)
        self._counts[Presence.LEFT] -= 1
        self._guests_that_left += finished
        self._grace_ends.pop(member, None)
        del self.members[member.name]

    def hear(self, member: Member, request: Request) -> None:
        self._grace_ends.pop(member, None)
        self._set_presence(member, Presence.HERE, "")
        self.set_request(member, request)

    def part(self, member: Member, presence: Presence, trouble: str = "") -> None:
        """It is lost, or has left."""
        self._set_presence(member, presence, trouble)
        self.set_request(member, None)

    def set_request(self, member: Member, request: Request | None) -> None:
        self._unindex(member)
        if member.request:
            del self._asking[member.request.kind][member]
        self._new_pushes.discard(member)
        member.request = request
        if request:
            self._asking[request.kind][member] = None
        if member.asks("push"):
            self._new_pushes.add(member)
        self._index(member)

    def set_kind(self, member: Member, kind: str) -> None:
        """Its request moves on to another stage."""
        request = member.request
        assert request
        self.set_request(member, None)
        request.kind = kind
        self.set_request(member, request)

    def set_applied(self, member: Member, applied: int) -> None:
        self._unindex(member)
        member.applied = applied
        self._index(member)

    def _set_presence(self, member: Member, presence: Presence, trouble: str) -> None:
        self._counts[member.presence] -= 1
        self._counts[presence] += 1
        member.presence, member.trouble = presence, trouble

    def _unindex(self, member: Member) -> None:
        self._not_pushing.discard(member)
        if level := self._levels.get(member.applied):
            level.discard(member)
            if not level.members:
                del self._levels[member.applied]
        if pulling := self._pulling.get(member.applied):
            pulling.discard(member)
            if not pulling:
                del self._pulling[member.applied]

    def _index(self, member: Member) -> None:
        if member.presence == Presence.LEFT:
            return
        if member.asks("pull"):
            self._pulling.setdefault(member.applied, set()).add(member)
        if member.applied not in self._levels:
            self._levels[member.applied] = _Group()
        level = self._levels[member.applied]
        for group in [level] if member.asks("push") else [level, self._not_pushing]:
            group.members.add(member)
            if member not in self._grace_ends:
                group.unawaited.add(member)

    # ---- Questions ----

    def asking(self, *kinds: str) -> list[Member]:
        """In rank order."""
        return _in_rank_order(itertools.chain(*(self._asking[kind] for kind in kinds)))

    def take_new_pushes(self) -> list[Member]:
        """Those whose request to push has come since the last call."""
        new, self._new_pushes = self._new_pushes, set()
        return _in_rank_order(new)

    def remaining(self) -> list[Member]:
        return [member for member in self.members.values() if member.presence != Presence.LEFT]

    def _may_go_without(
        self, groups: Collection[_Group], now: float, besides: Member | None = None
    ) -> bool:
        """Those who have left count as present, so that finishing early blocks nobody."""
        missing = sum(len(it.members) - (besides in it.members) for it in groups)
        least = self._policy.min_workers
        if not missing or least is None or len(self.members) - missing < least:
            return not missing
        for member in [it for group in groups for it in group.unawaited if it is not besides]:
            self._grace_ends[member] = now + self._policy.grace
            self._not_pushing.unawaited.discard(member)
            self._levels[member.applied].unawaited.discard(member)
        return all(
            member is besides or member.presence == Presence.LOST or self._grace_ends[member] <= now
            for group in groups
            for member in group.members
        )

    def next_deadline(self, now: float) -> float:
        """Seconds until an answer here may change by itself."""
        return next((end - now for end in self._grace_ends.values() if end > now), math.inf)

    def _ahead_of_seeder(self) -> list[Member]:
        remaining = (it for it in self.members.values() if it.presence != Presence.LEFT)
        return list(itertools.takewhile(lambda it: not it.asks(*_JOINING), remaining))

    def seeder(self, now: float) -> Member | None:
        """Whose values the servers start from."""
        if not any(self._asking[kind] for kind in _JOINING):
            return None
        ahead = set(self._ahead_of_seeder())
        if not self._may_go_without(
            [_Group(ahead, {it for it in ahead if it not in self._grace_ends})], now
        ):
            return None
        return self.asking(*_JOINING)[0]

    def next_step(self, now: float) -> list[Member]:
        """Whose gradients make the next step, if it can be taken now."""
        pushing = self._asking["push"]
        if self._policy.mode != "sync":
            return list(itertools.islice(pushing, 1))
        ready = pushing and self._may_go_without([self._not_pushing], now)
        return _in_rank_order(pushing) if ready else []

    def _too_far_behind(self, applied: int) -> list[_Group]:
        if self._policy.staleness is None:
            return []
        return [it for at, it in self._levels.items() if at < applied - self._policy.staleness]

    def next_pulls(self, now: float) -> list[Member]:
        """Those who ask for parameters, and are not too far ahead to have them now."""
        return _in_rank_order(
            member
            for applied, pulling in self._pulling.items()
            if self._may_go_without(self._too_far_behind(applied), now)
            for member in pulling
        )

    def may_pull_after_push(self, member: Member, now: float) -> bool:
        return self._may_go_without(self._too_far_behind(member.applied + 1), now, member)

    def is_over(self, now: float) -> bool:
        if self._counts[Presence.HERE]:
            self._deserted_since = None
            return False
        left, least = self._counts[Presence.LEFT] + self._guests_that_left, self._policy.min_workers
        all_left = left > 0 and self._counts[Presence.LEFT] == len(self.members)
        if self._policy.mode == "async" and not self._counts[Presence.UNSEEN]:
            least = least or 1
        if all_left or least is None or left < least:
            return all_left
        if self._deserted_since is None:
            self._deserted_since = now
        return now - self._deserted_since >= self._policy.grace

    def describe_wait(self, step: int, seeded: bool) -> str:
        remaining, held = self.remaining(), self.asking("join", "pull")
        if not remaining:
            return f"step {step}: waiting for a worker to join"
        if not seeded:
            awaited = self._ahead_of_seeder()[:1] or remaining[:1]
            return f"step {step}: no values yet; waiting for {_listed(awaited)} to call init"
        if self._policy.mode == "sync":
            count = f"{len(self.asking('push'))} of {len(remaining)} workers"
            awaited = _in_rank_order(self._not_pushing.members)
            return f"step {step}: {count}; waiting for {_listed(awaited)}"
        if held:
            groups = self._too_far_behind(min(member.applied for member in held))
            behind = _in_rank_order(member for group in groups for member in group.members)
            names = ", ".join(member.name for member in held[:8])
            return f"step {step}: {names} too far ahead; waiting for {_listed(behind)}"
        return f"step {step}: waiting for {_listed(remaining)}"
