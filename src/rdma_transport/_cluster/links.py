"""Two members that have shaken hands agree on the best link that works."""

import asyncio
import contextlib
import os
import time
from collections.abc import AsyncIterator, Callable
from dataclasses import replace
from typing import Any

from rdma_transport import _core
from rdma_transport._cluster import ofi, rdma
from rdma_transport._cluster.acceptor import handshake_time
from rdma_transport._cluster.cards import Chooser
from rdma_transport._cluster.control import BootstrapSocket
from rdma_transport._cluster.family import Family
from rdma_transport._cluster.handshake import Introduction, Refusal
from rdma_transport._cluster.pairing import MOST_ROUNDS
from rdma_transport._cluster.rails import RailConnector
from rdma_transport._cluster.steps import Attempt, Steps, Unavailable, probe_time
from rdma_transport._errors import warn_once
from rdma_transport._settings import TRANSPORTS, Settings

# The transports that run on cards. The others need only the bootstrap socket.
FAMILIES: dict[str, Callable[[Settings], Family[Any, Any]]] = {"verbs": rdma.Verbs, "ofi": ofi.Ofi}


def linking_time(settings: Settings) -> float:
    return handshake_time(settings) + MOST_ROUNDS * probe_time(settings)


class Linker:
    """Makes an endpoint's lanes, for members and guests alike, and counts those under way."""

    def __init__(
        self, engine: _core.Engine, settings: Settings, chooser: Chooser, me: Introduction
    ) -> None:
        self._engine = engine
        self._settings = settings
        self._chooser = chooser
        self._me = me
        self.closing = False
        self._stopped = False
        self._under_way = 0

    def stop(self) -> bool:
        """Begins no more links. True once those under way are attached or have failed."""
        self._stopped = True
        return not self._under_way

    @contextlib.asynccontextmanager
    async def linking(self) -> AsyncIterator[None]:
        """The body negotiates a lane and attaches it, in limited time."""
        self._under_way += 1
        try:
            if self._stopped:
                raise Refusal("busy", "this endpoint is closing")
            async with asyncio.timeout(linking_time(self._settings)):
                yield
        finally:
            self._under_way -= 1

    async def negotiate(
        self, sock: BootstrapSocket, peer: Introduction, calling: bool
    ) -> tuple[str, _core.Lane]:
        return await Negotiation(
            self._engine, sock, self._settings, self._chooser, self._me, peer, calling
        ).run()


class Negotiation:
    def __init__(
        self,
        engine: _core.Engine,
        sock: BootstrapSocket,
        settings: Settings,
        chooser: Chooser,
        me: Introduction,
        peer: Introduction,
        calling: bool,
    ) -> None:
        self._steps = Steps(engine, sock, settings, me.name, calling)
        self._sock = sock
        self._settings = settings
        self._chooser = chooser
        self._me = me
        self._peer = peer
        self._common = [it for it in TRANSPORTS if it in me.transports and it in peer.transports]
        self._problems: dict[str, str] = {}
        # Trying cards must leave time to fall back to tcp.
        self._deadline = time.monotonic() + linking_time(settings) - handshake_time(settings) / 3

    async def run(self) -> tuple[str, _core.Lane]:
        for kind in self._common:
            try:
                lane = await self._connect(kind)
            except Unavailable as problem:
                self._problems[kind] = str(problem)
            else:
                self._tell_of_fallback(kind)
                self._tell_of_refusal(lane.get_refusal)
                return kind, lane
        raise Refusal("config", self._why_none())

    async def _connect(self, kind: str) -> _core.Lane:
        if kind in FAMILIES:
            # With a peer that insists, `auto` takes ofi even where there is no EFA device.
            insists = self._common == ["ofi"]
            settings = replace(self._settings, transport="ofi") if insists else self._settings
            family = FAMILIES[kind](settings)
            rails = RailConnector(
                family, self._steps, self._chooser, self._settings, self._peer.name
            )
            deadline = self._deadline
            if kind == "verbs" and "ofi" in self._common and ofi.efa_devices():
                # InfiniBand ports that never leave the host must leave time for EFA too.
                deadline = (time.monotonic() + deadline) / 2
            return await rails.connect(deadline)
        attempt = Attempt()
        await self._steps.connect(kind, [attempt])
        if attempt.problem:
            raise Unavailable(attempt.problem)
        assert attempt.lane
        return attempt.lane

    def _why_none(self) -> str:
        if self._problems:
            return "; ".join(f"{kind} cannot be had: {why}" for kind, why in self._problems.items())
        return (
            f"{self._me.name} insists on transport {'/'.join(self._me.transports)} and "
            f"{self._peer.name} on {'/'.join(self._peer.transports)!s:.80}"
        )

    def _tell_of_fallback(self, kind: str) -> None:
        missed = "shm" if self._sock.same_host else "ofi" if ofi.efa_devices() else "verbs"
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
