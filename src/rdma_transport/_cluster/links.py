"""Two members that have shaken hands agree on the best link that works."""

import asyncio
import os
import time
from collections.abc import Awaitable, Callable

from rdma_transport import _core
from rdma_transport._cluster import rdma
from rdma_transport._cluster.control import BootstrapSocket, ControlMessage
from rdma_transport._cluster.handshake import Introduction, Refusal, expect
from rdma_transport._errors import TransportError, warn_once
from rdma_transport._settings import TRANSPORTS, Settings

MOST_ROUTES = 32
MOST_ATTEMPTS = 3

_Fields = dict[str, object]


class _Unavailable(Exception):
    """Both sides know that this kind of link cannot be had."""


def probe_time(settings: Settings) -> float:
    return min(max(settings.peer_timeout / 6, 2), 60)


class Negotiation:
    def __init__(
        self,
        engine: _core.Engine,
        sock: BootstrapSocket,
        settings: Settings,
        me: Introduction,
        peer: Introduction,
        calling: bool,
    ) -> None:
        self._engine = engine
        self._sock = sock
        self._settings = settings
        self._me = me
        self._peer = peer
        self._calling = calling
        self._problems: dict[str, str] = {}

    async def run(self) -> tuple[str, _core.Lane]:
        for kind in TRANSPORTS:
            if (
                kind == "ofi"
                or kind not in self._me.transports
                or kind not in self._peer.transports
            ):
                continue
            try:
                lane = await (self._try_routes() if kind == "verbs" else self._connect(kind))
            except _Unavailable as problem:
                self._problems[kind] = str(problem)
            else:
                self._tell_of_fallback(kind)
                self._tell_of_refusal(lane.get_refusal)
                return kind, lane
        raise Refusal("config", self._why_none())

    def _why_none(self) -> str:
        if self._problems:
            return "; ".join(f"{kind} cannot be had: {why}" for kind, why in self._problems.items())
        return (
            f"{self._me.name} insists on transport {'/'.join(self._me.transports)} and "
            f"{self._peer.name} on {'/'.join(self._peer.transports)!s:.80}"
        )

    def _tell_of_fallback(self, kind: str) -> None:
        missed = "shm" if self._sock.same_host else "verbs"
        why = self._problems.get(missed)
        if kind == "tcp" and missed in self._me.transports and missed not in self._peer.transports:
            why = f"on {self._peer.name}, the transport setting insists on tcp"
        if why:
            # One line for each cause, not for each of a thousand peers.
            topic = (missed, why.removeprefix(f"on {self._peer.name}, "))
            warn_once(
                topic,
                "%s uses %s to %s, which is slower than %s: %s",
                *(self._me.name, kind, self._peer.name, missed, why),
            )

    def _tell_of_refusal(self, code: int) -> None:
        if code:
            warn_once(
                "process_vm_readv",
                "%s may not read the memory of %s (%s), so large tensors are copied twice, unless "
                "they come from rdma_transport.empty",
                *(self._me.name, self._peer.name, os.strerror(code)),
            )

    async def _agree(self, step: Callable[[], Awaitable[_Fields]]) -> ControlMessage:
        """Each side takes its step, and tells the other how that went."""
        problem = ""
        fields: _Fields = {}
        try:
            fields = await step()
        except (TransportError, OSError) as error:
            problem = f"on {self._me.name}, {error}"
        await self._sock.send("step", problem=problem, **fields)
        theirs = await expect(self._sock, "step")
        if problem or theirs.text("problem"):
            raise _Unavailable(problem or theirs.text("problem"))
        return theirs

    async def _connect(
        self,
        transport: str,
        route: _core.VerbsRoute | None = None,
        overdue: str = "connecting took too long",
    ) -> _core.Lane:
        """Opens a lane, and swaps its addresses with the peer's until the last."""
        lane: _core.Lane | None = None
        theirs = b""
        last = False

        async def step() -> _Fields:
            nonlocal lane, last
            descriptor = self._sock.socket.fileno()
            lane = lane or _core.Lane(self._engine, transport, descriptor, self._calling, route)
            deadline = time.monotonic() + probe_time(self._settings)
            while not (outcome := lane.connect(theirs)):
                if time.monotonic() > deadline:
                    raise OSError(overdue)
                await asyncio.sleep(0.001)
            mine, last = outcome
            return {"address": mine.hex()}

        try:
            while not (lane and last):
                theirs = (await self._agree(step)).opaque("address")
        except BaseException:
            if lane:
                lane.close()
            raise
        return lane

    async def _try_routes(self) -> _core.Lane:
        """Connects by verbs, over the best pair of the two sides' ports that works."""
        mine: list[rdma.Port] = []

        async def list_routes() -> _Fields:
            ports = rdma.by_preference(rdma.usable_ports(self._settings), self._sock.here.host)
            mine.extend(rdma.nearest_gpu_first(ports, self._settings)[:MOST_ROUTES])
            return {"routes": [{"gid": it.gid.hex(), "roce": it.roce_version} for it in mine]}

        theirs = [
            rdma.Route(route.hex("gid", 16), route.count("roce", 3))
            for route in (await self._agree(list_routes)).messages("routes")[:MOST_ROUTES]
        ]
        pairs = rdma.pair_up(mine, theirs) if self._calling else rdma.pair_up(theirs, mine)
        problems = []
        for pair in pairs[:MOST_ATTEMPTS]:
            port = mine[pair[not self._calling]]
            route = _core.VerbsRoute(port.device, port.port, port.gid_index, self._settings)
            overdue = (
                f"a full-sized packet from {port} was not acknowledged; check the switches' "
                "MTU (RDMA_MTU lowers ours), and that UDP port 4791 passes"
            )
            try:
                return await self._connect("verbs", route, overdue)
            except _Unavailable as problem:
                problems.append(str(problem))
        raise _Unavailable(problems[0] if problems else "the two have no kind of port in common")
