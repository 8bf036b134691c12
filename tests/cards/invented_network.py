"""Runs the real negotiation at both ends, with pretended lanes and a pretended clock."""

import asyncio
import itertools
import socket
import types
from dataclasses import dataclass, field

import rdma_transport as rt
from rdma_transport import _core
from rdma_transport._cluster import cards, links, rdma, steps
from rdma_transport._cluster.control import BootstrapSocket
from rdma_transport._cluster.handshake import Introduction
from rdma_transport._cluster.local_ranks import LocalRank
from rdma_transport._settings import read_settings

PROBE_TIME = steps.probe_time(read_settings({}, {}))


def same_rail(one, other):
    return one.device == other.device


class Member:
    def __init__(self, name, ports, rank=0, size=1, **settings):
        self.name = name
        self.ports = ports
        self.settings = read_settings(settings, {})
        self.chooser = cards.Chooser(self.settings, LocalRank(rank, size))
        # How many more lanes its locked memory has room for.
        self.room = 1000
        self.can_bond = True


@dataclass(eq=False)
class Lane:
    """Takes the three steps of a verbs lane."""

    network: "Network"
    member: Member
    port: rdma.Port | None
    peer: "Lane | None" = None
    step: int = 0
    closed: bool = False
    rails: list = field(default_factory=list)
    active: int = 1
    get_refusal = 0

    def connect(self, theirs):
        if not self.port:
            return b"", True
        self.step += 1
        if self.step == 1:
            return bytes([self.network.lanes.index(self)]), False
        if self.step == 2:
            self.peer = self.network.lanes[theirs[0]]
            self.network.work(self)
            return b"", False
        return (b"", True) if self.network.reaches(self.port, self.peer.port) else None

    def close(self):
        self.closed = True
        for rail in self.rails:
            for lane in rail:
                lane.close()


class Network:
    """`reaches(port, port)` says whether a probe passes."""

    def __init__(self, monkeypatch):
        self.reaches = same_rail
        self.work = lambda lane: None
        self.lockable = itertools.repeat(1 << 40)
        self.now = 0
        self.lanes = []
        self.members = []
        clock = types.SimpleNamespace(monotonic=lambda: self.now)
        monkeypatch.setattr(steps, "time", clock)
        monkeypatch.setattr(links, "time", clock)
        monkeypatch.setattr(steps, "asyncio", types.SimpleNamespace(sleep=self._sleep))
        monkeypatch.setattr(links, "FAMILIES", {"verbs": self._family})

        def open_lane(member, transport, descriptor, calling, port):
            if port and not member.room:
                raise rt.TransportError("it refused to register message buffers")
            member.room -= bool(port)
            self.lanes.append(Lane(self, member, port))
            return self.lanes[-1]

        def bond(rails, active):
            if not rails[0][0].member.can_bond:
                raise rt.TransportError("no memory for a bond")
            return Lane(self, rails[0][0].member, None, rails=rails, active=active)

        open_lane.bond = bond
        monkeypatch.setattr(_core, "Lane", open_lane)
        monkeypatch.setattr(_core, "lockable_bytes", lambda: next(self.lockable))

    async def _sleep(self, _):
        self.now += 0.02
        await asyncio.sleep(0)

    def _family(self, settings):
        [member] = [it for it in self.members if it.settings is settings]
        family = rdma.Verbs(settings)
        family.ports = lambda local_host: rdma.by_preference(member.ports, local_host)
        family.options = lambda port: port
        return family

    async def negotiate(self, member, connection, calling, peer_name="peer"):
        self.members += [member] * (member not in self.members)
        me, peer = (
            Introduction(name, "", ("verbs", "tcp"), 30) for name in (member.name, peer_name)
        )
        with BootstrapSocket(connection) as sock:
            sock.same_host = False
            negotiation = links.Negotiation(
                member, sock, member.settings, member.chooser, me, peer, calling
            )
            return await asyncio.wait_for(negotiation.run(), 60)

    def link(self, caller, answerer):
        """Checks that the two ends agree, and that every other lane is closed."""
        self.now, self.lanes = 0, []

        async def both():
            one, other = socket.socketpair()
            return await asyncio.gather(
                self.negotiate(caller, one, True, answerer.name),
                self.negotiate(answerer, other, False, caller.name),
            )

        (kind, mine), (their_kind, theirs) = asyncio.run(both())
        active = mine.active
        assert active == theirs.active
        mine, theirs = (it.rails or [[it]] for it in (mine, theirs))
        kept = [lane for rail in mine + theirs for lane in rail]
        assert kind == their_kind
        assert {it for it in self.lanes if not it.closed} == set(kept)
        if kind == "tcp":
            mine = []
        else:
            assert [[lane.peer for lane in rail] for rail in mine] == theirs
            for end in (mine, theirs):
                assert len({rail[0].port.device for rail in end}) == len(end)
        pairs = [(rail[0].port.device, rail[0].peer.port.device) for rail in mine]
        return types.SimpleNamespace(
            kind=kind,
            pairs=pairs[:active],
            standby=pairs[active:],
            ports=[rail[0].port for rail in mine[:active]],
            lanes=[len(rail) for rail in mine[:active]],
            opened={it.port.device for it in self.lanes if it.port},
            probe_times=int(self.now / PROBE_TIME),
            seconds=self.now,
        )
