"""The address table: where each member listens, and the layout that comes of it."""

import collections
import contextlib
import functools
import os
import socket
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from rdma_transport._addresses import (
    Address,
    as_ip,
    find_interfaces,
    interfaces,
    is_loopback,
    resolve_now,
)
from rdma_transport._cluster.control import BootstrapSocket, ControlMessage, Garbled
from rdma_transport._cluster.handshake import Handshake, refuse
from rdma_transport._cluster.keys import Keys
from rdma_transport._cluster.layout import Layout, digest
from rdma_transport._errors import ConfigError
from rdma_transport._members import Members, list_names
from rdma_transport._settings import Settings

MOST_HOSTS = 16


def network_stack() -> str:
    """Equal for processes that share one loopback."""
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text()
        return digest([boot, socket.gethostname(), os.readlink("/proc/self/ns/net")])[:32]
    except OSError:
        return os.urandom(16).hex()


def _source_towards(address: Address) -> str | None:
    """Connecting a datagram socket only asks the routing table; nothing is sent."""
    with contextlib.suppress(OSError):
        family, target = resolve_now(address)[0]
        with socket.socket(family, socket.SOCK_DGRAM) as probe:
            probe.connect(target)
            return str(probe.getsockname()[0])
    return None


def own_hosts(settings: Settings, towards: Address | None) -> list[str]:
    """This host's addresses that another may reach, the one on the route to `towards` first."""
    known = find_interfaces(settings.interface) if settings.interface else interfaces()
    usable = [
        it.address for it in known if not (it.address.version == 6 and it.address.is_link_local)
    ]
    if not usable:
        where = f"interface {settings.interface!r}" if settings.interface else "this host"
        raise ConfigError(f"{where} has no address, other than link-local IPv6, to give to peers")
    outward = [address for address in usable if not address.is_loopback] or usable
    routed = as_ip(_source_towards(towards) or "") if towards else None
    outward.sort(key=lambda address: (address != routed, address.is_link_local, address.version))
    return [str(address) for address in outward[:MOST_HOSTS]]


@dataclass(frozen=True)
class Entry:
    """Where one member listens."""

    stack: str
    hosts: Sequence[str]
    port: int

    def fields(self) -> dict[str, object]:
        return {"stack": self.stack, "hosts": list(self.hosts), "port": self.port}

    def addresses(self) -> list[Address]:
        return [Address(host, self.port) for host in self.hosts]

    def addresses_from_here(self) -> list[Address]:
        """Without those that lead to this host instead, as docker0's may."""
        if self.stack == network_stack():
            return self.addresses()
        own = {str(it.address) for it in interfaces()}
        return [it for it in self.addresses() if it.host not in own] or self.addresses()

    def has_port_of(self, other: "Entry") -> bool:
        """Whether both name one port of one host, which two live processes cannot have."""
        return self.port == other.port and (self.stack == other.stack or self.hosts == other.hosts)

    @classmethod
    def of(cls, listener: socket.socket, settings: Settings, towards: Address | None) -> "Entry":
        host, port = listener.getsockname()[:2]
        bound = host not in ("::", "0.0.0.0")
        return cls(network_stack(), [host] if bound else own_hosts(settings, towards), port)

    @classmethod
    def read(cls, message: ControlMessage) -> "Entry":
        hosts = message.field("hosts", list)
        if not 0 < len(hosts) <= MOST_HOSTS or not all(
            type(it) is str and as_ip(it) for it in hosts
        ):
            raise Garbled("its 'hosts' are malformed")
        # Written anew, since whatever follows a % would be passed on to the resolver.
        hosts = [str(as_ip(it)) for it in hosts]
        return cls(message.text("stack")[:64], hosts, message.count("port", 65536))


def cluster_identity(members: Members, token: str) -> str:
    return digest([token, *members.names])


def lay_out(members: Members, entries: Sequence[Entry], token: str) -> Layout:
    # An address that two hosts both have, as docker0's, leads to neither from the other.
    stacks = collections.defaultdict(set)
    for entry in entries:
        for host in entry.hosts:
            stacks[host].add(entry.stack)
    here = entries[members.rank].stack

    def reachable(entry: Entry) -> list[Address]:
        hosts = entry.hosts
        if entry.stack != here:
            hosts = [it for it in hosts if len(stacks[it]) == 1 and not is_loopback(it)] or hosts
        return [Address(host, entry.port) for host in hosts]

    identity = cluster_identity(members, token)
    return Layout(members, list(map(reachable, entries)), identity, [it.stack for it in entries])


@dataclass
class AddressTable:
    """Every member's entry. The root keeps it, for members that restart."""

    members: Members
    job: str
    token: str
    entries: dict[int, Entry]

    @functools.cached_property
    def names_digest(self) -> str:
        return digest(self.members.names)

    @functools.cached_property
    def identity(self) -> str:
        return cluster_identity(self.members, self.token)

    def fields(self) -> dict[str, object]:
        entries = [self.entries[rank].fields() for rank in sorted(self.entries)]
        return {"token": self.token, "entries": entries}

    @classmethod
    def read(cls, members: Members, message: ControlMessage) -> "AddressTable":
        entries = dict(enumerate(map(Entry.read, message.messages("entries"))))
        if len(entries) != len(members.names):
            raise Garbled("it has too few or too many entries")
        return cls(members, "", message.text("token"), entries)

    def layout(self, root: Address | None = None) -> Layout:
        entries = [self.entries[rank] for rank in sorted(self.entries)]
        layout = lay_out(self.members, entries, self.token)
        if root and root not in layout.addresses[0]:
            layout.addresses[0].append(root)
        return layout

    async def identify(
        self, sock: BootstrapSocket, hello: ControlMessage, handshake: Handshake
    ) -> tuple[int, Entry]:
        """Answers the hello of a member that is checking in."""
        if hello.get("job") != self.job:
            raise await refuse(sock, "stranger", "the root at that address is of another job")
        await handshake.answer(sock, hello)
        size = len(self.members.names)
        if hello.text("names") != self.names_digest:
            reason = (
                f"rank 0 was given other jobs or another size: {list_names(self.members.names)}"
            )
            raise await refuse(sock, "config", reason)
        return hello.count("rank", size), Entry.read(hello)


@dataclass(frozen=True)
class Joined:
    layout: Layout
    listener: socket.socket | None = None
    # Where this member listens, if the others cannot know that from the cluster's description.
    entry: Entry | None = None
    # An earlier process had this name, at an address that the others still call.
    returning: bool = False
    table: AddressTable | None = None
    # None if no check-in has chosen them.
    keys: Keys | None = None
