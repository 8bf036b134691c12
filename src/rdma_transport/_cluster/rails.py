"""Connects two members over the pairs of their cards that work."""

import contextlib
from collections.abc import Sequence
from typing import Generic

from rdma_transport import _core
from rdma_transport._cluster import cards, pairing
from rdma_transport._cluster.control import ControlMessage, Garbled
from rdma_transport._cluster.family import Family, Port, Route
from rdma_transport._cluster.pairing import Offer, Pair
from rdma_transport._cluster.steps import Attempt, Steps, Unavailable
from rdma_transport._errors import logger, warn_once
from rdma_transport._settings import MOST_RAILS, Settings

MOST_ROUTES = 32
_LONGEST_NAME = 80
# With less locked memory left than this, further lanes would take what later peers need.
AMPLE_MEMLOCK = 64 << 20


def _problem(attempts: Sequence[Attempt]) -> str:
    """Empty if any lane of the pair works."""
    return attempts[0].problem if all(it.problem for it in attempts) else ""


class RailConnector(Generic[Port, Route]):
    """Makes one link."""

    def __init__(
        self,
        family: Family[Port, Route],
        steps: Steps,
        chooser: cards.Chooser,
        settings: Settings,
        peer: str,
    ) -> None:
        self._family = family
        self._steps = steps
        self._chooser = chooser
        self._scarce = _core.lockable_bytes() < AMPLE_MEMLOCK
        self._held_back = self._scarce and not settings.rails
        self._rails = 1 if self._held_back else settings.rails or MOST_RAILS
        self._peer = peer
        self._ports: list[Port] = []
        self._routes: list[dict[str, object]] = []
        self._several = False
        self._probed: dict[Pair, list[Attempt]] = {}

    async def connect(self, deadline: float) -> _core.Lane:
        plan = self._plan(await self._steps.agree(self._list_routes))
        with contextlib.ExitStack() as undo:
            undo.callback(self._close_all_but, [])
            for pairs in plan.rounds:
                await self._probe(pairs, plan.expected, deadline)
                if kept := plan.select([it for it in pairs if not _problem(self._probed[it])]):
                    self._close_all_but(kept)
                    lane = await self._join(kept, plan.active(kept))
                    self._report(plan.rounds[0], kept)
                    undo.pop_all()
                    return lane
        problems = map(_problem, self._probed.values())
        raise Unavailable(next(problems, "the two have no kind of port in common"))

    # ---- Planning ----

    def _list_routes(self) -> dict[str, object]:
        ports = self._family.ports(self._steps.local_host)
        for port, choice in self._chooser.rank_ports(ports)[:MOST_ROUTES]:
            self._ports.append(port)
            self._routes.append(
                {
                    **self._family.describe(port),
                    "card": choice.card.name,
                    "rate": choice.card.rate,
                    "own": choice.own,
                    "failed": port in self._chooser.failed,
                }
            )
        return {"routes": self._routes, "rails": self._rails, "scarce": self._scarce}

    def _read_offer(self, index: int, fields: ControlMessage) -> Offer:
        route = self._family.read(fields)
        if not self._several:
            return Offer(index, route)
        return Offer(
            index,
            route,
            fields.text("card")[:_LONGEST_NAME],
            fields.count("rate"),
            fields.field("own", bool),
            fields.field("failed", bool),
        )

    def _plan(self, theirs: ControlMessage) -> pairing.Plan | pairing.PlainPlan:
        self._several = "rails" in theirs
        # Our own are read as the peer reads them, so that both plans come from the same values.
        lists = [list(map(ControlMessage, self._routes)), theirs.messages("routes")[:MOST_ROUTES]]
        callers, answerers = (
            [self._read_offer(index, fields) for index, fields in enumerate(routes)]
            for routes in (lists if self._steps.calling else reversed(lists))
        )
        pairs = pairing.possible_pairs(callers, answerers, self._family.match)
        if not self._several:
            return pairing.PlainPlan(pairs)
        self._scarce |= "scarce" in theirs and theirs.field("scarce", bool)
        if not theirs.count("rails"):
            raise Garbled("its 'rails' is out of range")
        return pairing.Plan(pairs, min(self._rails, theirs.count("rails")))

    def _my_end(self, pair: Pair) -> Offer:
        return pair.caller if self._steps.calling else pair.answerer

    def _port(self, pair: Pair) -> Port:
        return self._ports[self._my_end(pair).index]

    # ---- Connecting ----

    async def _probe(self, pairs: list[Pair], expected: list[Pair], deadline: float) -> None:
        further = []
        for pair in pairs:
            port = self._port(pair)
            terms = self._family.options(port), self._family.overdue(port), pair in expected
            first = Attempt(*terms)
            count = (
                self._family.lanes(pair.caller.route) if self._several and not self._scarce else 1
            )
            self._probed[pair] = [first, *(Attempt(*terms, first) for _ in range(count - 1))]
            further += self._probed[pair][1:]
        # Where locked memory is short, every pair gets a lane before any gets a second.
        attempts = [self._probed[pair][0] for pair in pairs] + further
        await self._steps.connect(
            self._family.transport, attempts, several=self._several, deadline=deadline
        )
        failed = [pair for pair in pairs if _problem(self._probed[pair])]
        self._chooser.failed.update(self._port(it) for it in failed if not it.crosses)
        self._chooser.failed.difference_update(self._port(it) for it in pairs if it not in failed)

    def _close_all_but(self, kept: list[Pair]) -> None:
        for pair, attempts in self._probed.items():
            if pair not in kept:
                for attempt in attempts:
                    attempt.close()

    async def _join(self, kept: list[Pair], active: int) -> _core.Lane:
        rails = [
            [it.lane for it in self._probed[pair] if it.lane and not it.problem] for pair in kept
        ]
        if sum(map(len, rails)) == 1:
            return rails[0][0]
        bond = Attempt()

        def make_bond() -> dict[str, object]:
            bond.lane = _core.Lane.bond(rails, active)
            return {}

        try:
            await self._steps.agree(make_bond)
        except BaseException:
            bond.close()
            raise
        assert bond.lane
        return bond.lane

    def _report(self, wanted: list[Pair], kept: list[Pair]) -> None:
        me, used = self._steps.name, [self._my_end(pair).card for pair in kept]
        if self._held_back and len({it["card"] for it in self._routes}) > 1:
            warn_once(
                "scarce locked memory",
                "%s uses one card for each peer, with no failover, since 'ulimit -l' leaves under "
                "%d MiB; raise it, or set rails",
                *(me, AMPLE_MEMLOCK >> 20),
            )
        for pair in wanted:
            end, problem = self._my_end(pair), _problem(self._probed[pair])
            if self._several and problem and end.own and end.card not in used and not pair.crosses:
                warn_once(
                    ("card left out", end.card),
                    "%s reaches %s through %s, and leaves out %s: %s",
                    *(me, self._peer, ", ".join(used), end.card, problem),
                )
        for pair in kept:
            for problem in filter(None, (it.problem for it in self._probed[pair])):
                card = self._my_end(pair).card
                logger.info("%s has one lane to %s on %s: %s", me, self._peer, card, problem)
