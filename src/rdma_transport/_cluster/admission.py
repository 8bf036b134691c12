"""Decides whether a caller may have the member's name that it claims."""

import asyncio
import contextlib
import socket
from collections.abc import Callable, Sequence

from rdma_transport._addresses import Address, as_ip, is_loopback
from rdma_transport._cluster import holders
from rdma_transport._cluster.acceptor import handshake_time
from rdma_transport._cluster.address_table import AddressTable, Entry, Joined
from rdma_transport._cluster.control import BootstrapSocket, ControlMessage
from rdma_transport._cluster.handshake import Handshake, Introduction, refuse
from rdma_transport._cluster.peer import Peer
from rdma_transport._settings import Settings


class Admission:
    """`members` is in rank order. Each method raises the refusal that it has sent."""

    def __init__(
        self,
        joined: Joined,
        settings: Settings,
        members: Sequence[Peer],
        is_linked: Callable[[Peer], bool],
    ) -> None:
        self._joined = joined
        self._settings = settings
        self._members = members
        self._by_name = {peer.name: peer for peer in members}
        self._me = members[joined.layout.members.rank]
        self._cluster = joined.layout.identity
        self._is_linked = is_linked
        self._checking_in: set[Peer] = set()

    # ---- A call for a link ----

    async def identify(self, sock: BootstrapSocket, hello: ControlMessage) -> Peer:
        peer = self._by_name.get(hello.text("name"))
        if hello.text("cluster") != self._cluster:
            raise await refuse(
                sock,
                "stranger",
                f"the {self._me.name} at that address belongs to another cluster; give every "
                "member the same names and addresses, in the same order",
            )
        if hello.text("to") != self._me.name or peer is None or peer is self._me:
            raise await refuse(sock, "stranger", f"that address leads to {self._me.name}")
        return peer

    async def refuse_a_second(
        self, peer: Peer, sock: BootstrapSocket, hello: ControlMessage
    ) -> None:
        """If another live process has that name."""
        caller = Introduction.read(hello).incarnation
        if self._may_be_a_second(peer, sock, hello, caller) and await holders.find(
            peer.addresses, self._cluster, peer.name, holders.BRIEF_TIME, caller
        ):
            raise await refuse(sock, "config", holders.taken(peer.name, "these addresses"))

    def _may_be_a_second(
        self, peer: Peer, sock: BootstrapSocket, hello: ControlMessage, incarnation: str
    ) -> bool:
        """False if the caller is the process that we know, or is at its member's address."""
        if peer.incarnation:
            return incarnation != peer.incarnation
        if addresses := self._addresses_in(hello):
            return set(peer.addresses).isdisjoint(addresses)
        host = peer.addresses[0].host
        if host == "localhost" or is_loopback(host):
            return not is_loopback(sock.there.host)
        return as_ip(host) != as_ip(sock.there.host)

    def _addresses_in(self, hello: ControlMessage) -> list[Address]:
        return Entry.read(hello).addresses() if self._joined.entry and "hosts" in hello else []

    async def refuse_if_linked(self, peer: Peer, sock: BootstrapSocket) -> None:
        if self._is_linked(peer) or peer is self._me:
            raise await refuse(sock, "busy", f"it has a link to a {peer.name} already")

    def learn_address(self, peer: Peer, hello: ControlMessage) -> None:
        """A member that has restarted listens on a new port."""
        addresses = self._addresses_in(hello)
        if addresses and set(peer.addresses).isdisjoint(addresses):
            peer.addresses = addresses
            # A call of ours that waits for a frozen predecessor would win over every call of its.
            if peer.calling:
                with contextlib.suppress(OSError):
                    peer.calling.socket.shutdown(socket.SHUT_RDWR)

    # ---- A check-in at the root of a cluster that has formed ----

    async def check_in_again(
        self, sock: BootstrapSocket, hello: ControlMessage, handshake: Handshake
    ) -> None:
        table = self._joined.table
        if table is None:
            raise await refuse(sock, "stranger", f"that address leads to {self._me.name}")
        async with asyncio.timeout(handshake_time(self._settings)):
            rank, entry = await table.identify(sock, hello, handshake)
        sock.trusted = True
        peer = self._members[rank]
        if peer in self._checking_in:
            raise await refuse(sock, "busy", f"another {peer.name} is checking in")
        self._checking_in.add(peer)
        try:
            if await self._is_held(peer, table, entry):
                raise await refuse(sock, "config", holders.taken(peer.name, "this root"))
            await self.refuse_if_linked(peer, sock)
            table.entries[rank] = entry
        finally:
            self._checking_in.discard(peer)
        await sock.send("address_table", returning=True, **table.fields())

    async def _is_held(self, peer: Peer, table: AddressTable, newcomer: Entry) -> bool:
        if newcomer.has_port_of(table.entries[peer.rank]):
            return False
        # Only a link shows for how long a holder has been silent already.
        patience = self._settings.peer_timeout if peer.incarnation is None else holders.BRIEF_TIME
        addresses = table.layout().addresses[peer.rank]
        return bool(await holders.find(addresses, self._cluster, peer.name, patience))
