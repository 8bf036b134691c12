"""Which pairs of two members' cards to probe, and which to keep. Both sides compute the same."""

import collections
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from rdma_transport._cluster.cards import name_order, speed_classes
from rdma_transport._cluster.family import Match
from rdma_transport._settings import MOST_RAILS

MOST_ROUNDS = 3
_MOST_PROBES = 2 * MOST_RAILS
_MATCHINGS = 3


@dataclass(frozen=True, eq=False)
class Offer:
    """One of the routes that a side lists."""

    # Its place in that list.
    index: int
    route: Any
    card: str = ""
    rate: int = 0
    own: bool = False
    failed: bool = False


@dataclass(frozen=True, eq=False)
class Pair:
    caller: Offer
    answerer: Offer
    match: Match
    # The speed class of its slower end.
    speed: int = 0
    # 0 for the likeliest way to pair the cards, 1 for the next, and so on.
    matching: int = 0
    # It joins the two sides' own cards, though they may be on different rails.
    crosses: bool = False

    @property
    def group(self) -> tuple[int, str, int]:
        """One link takes its pairs from one group."""
        return self.speed, self.match.fabric, self.matching

    @property
    def is_doubtful(self) -> bool:
        return self.crosses or self.caller.failed or self.answerer.failed


def possible_pairs(
    callers: Sequence[Offer], answerers: Sequence[Offer], match: Callable[[Any, Any], Match | None]
) -> list[Pair]:
    return [
        Pair(caller, answerer, found)
        for caller in callers
        for answerer in answerers
        if (found := match(caller.route, answerer.route))
    ]


def _disjoint(pairs: Iterable[Pair]) -> list[Pair]:
    """Each pair, unless an earlier one has taken one of its cards."""
    kept, callers, answerers = [], set(), set()
    for pair in pairs:
        if pair.caller.card not in callers and pair.answerer.card not in answerers:
            kept.append(pair)
            callers.add(pair.caller.card)
            answerers.add(pair.answerer.card)
    return kept


def _likeness(pair: Pair) -> tuple[object, ...]:
    return (
        pair.match.grade,
        pair.match.distance,
        -pair.speed,
        pair.caller.card != pair.answerer.card,
        name_order(pair.caller.card),
        name_order(pair.answerer.card),
        pair.caller.index,
        pair.answerer.index,
    )


def _candidates(pairs: Sequence[Pair]) -> list[Pair]:
    """Like with like, then other ways to pair the cards, and own with own on a shared subnet."""
    rates = [min(pair.caller.rate, pair.answerer.rate) for pair in pairs]
    classes = speed_classes(rates)
    left = [replace(pair, speed=classes[rate]) for pair, rate in zip(pairs, rates, strict=True)]
    left.sort(key=_likeness)
    alike = _disjoint(left)
    # Another kind of address would only join the same cards again.
    kinds = {(pair.group, pair.match.grade) for pair in alike}
    own = _disjoint(
        pair
        for pair in alike + left
        if pair.caller.own
        and pair.answerer.own
        and (pair in alike or (not pair.match.distance and (pair.group, pair.match.grade) in kinds))
    )
    candidates = [replace(pair, crosses=True) for pair in own if pair not in alike]
    left = [pair for pair in left if pair not in own or pair in alike]
    for matching in range(_MATCHINGS):
        taken = _disjoint(left)
        candidates += [replace(pair, matching=matching) for pair in taken]
        left = [pair for pair in left if pair not in taken]
    return candidates


class Plan:
    """`rounds` are probed in turn, until one has a pair that works."""

    def __init__(self, pairs: Sequence[Pair], rails: int) -> None:
        candidates = _candidates(pairs)
        sizes = collections.Counter(pair.group for pair in candidates if not pair.crosses)
        self._best_first = sorted(
            candidates,
            key=lambda pair: (
                -pair.speed,
                pair.matching,
                -sizes[pair.group],
                pair.match.fabric,
                not pair.caller.own or not pair.answerer.own,
                not pair.caller.own,
                not pair.answerer.own,
                pair.caller.index,
            ),
        )
        self._rails = rails
        self._widths = {}
        for group in {pair.group for pair in candidates}:
            callers = {it.caller.card for it in candidates if it.group == group and it.caller.own}
            answerers = {
                it.answerer.card for it in candidates if it.group == group and it.answerer.own
            }
            self._widths[group] = max(min(len(callers), len(answerers), rails), 1)
        # The first round waits the whole probe time for these alone.
        self.expected = self.select([pair for pair in candidates if not pair.is_doubtful])
        self.rounds = self._make_rounds()

    def select(self, working: Collection[Pair]) -> list[Pair]:
        """The pairs to keep, from the best group. Beside a lone active one, another stands by."""
        ranked = [pair for pair in self._best_first if pair in working]
        if not ranked:
            return []
        group = ranked[0].group
        count = max(self.active(ranked), min(self._rails, 2))
        return _disjoint(pair for pair in ranked if pair.group == group)[:count]

    def active(self, kept: Sequence[Pair]) -> int:
        """At most so many carry traffic: as many as the smaller share has cards."""
        return self._widths[kept[0].group]

    def _make_rounds(self) -> list[list[Pair]]:
        better = [
            pair
            for pair in self._best_first
            if pair.is_doubtful and pair in self.select([*self.expected, pair])
        ]
        first = self.expected + sorted(better, key=lambda pair: pair.matching)[:MOST_RAILS]
        # A cross pair takes a card from each of the expected ones, so it needs another standby.
        sure = [pair for pair in self._best_first if not pair.is_doubtful]
        first += [pair for pair in self.select(first + sure) if pair not in first]
        # The groups take turns, so that many ports that lead nowhere cannot fill a round.
        seen: collections.Counter[object] = collections.Counter()
        turns = {}
        for pair in self._best_first:
            if pair not in first:
                turns[pair] = pair.matching, seen[pair.group]
                seen[pair.group] += 1
        rest = sorted(turns, key=turns.__getitem__)
        later = [rest[start : start + _MOST_PROBES] for start in range(0, len(rest), _MOST_PROBES)]
        return [pairs for pairs in [first, *later] if pairs][:MOST_ROUNDS]


class PlainPlan:
    """For a peer that takes one lane: a round is one pair."""

    def __init__(self, pairs: Sequence[Pair]) -> None:
        self.expected = sorted(
            pairs,
            key=lambda pair: (
                pair.match.grade,
                (pair.caller.index, pair.answerer.index) != (0, 0),
                pair.match.unlike_bits,
                pair.caller.index,
                pair.answerer.index,
            ),
        )[:MOST_ROUNDS]
        self.rounds = [[pair] for pair in self.expected]

    def select(self, working: Collection[Pair]) -> list[Pair]:
        return list(working)

    def active(self, kept: Sequence[Pair]) -> int:
        return len(kept)
