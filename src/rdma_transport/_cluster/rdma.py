"""The ports and GIDs that verbs can use, and which of them suit a peer's."""

import functools
import ipaddress
import os
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from rdma_transport import _core
from rdma_transport._addresses import IP, as_ip, find_interfaces, interfaces
from rdma_transport._cluster import topology
from rdma_transport._cluster.control import ControlMessage
from rdma_transport._cluster.family import Match
from rdma_transport._device_list import DeviceList
from rdma_transport._errors import ConfigError, warn_once
from rdma_transport._settings import Settings, suggest

SYSFS = Path("/sys/class/infiniband")
_MOST_LISTED = 16


@dataclass(frozen=True)
class Route:
    """One end of a possible path, as both sides know it."""

    gid: bytes
    roce_version: int
    # On RoCE, how many of the GID's bits are its IP subnet.
    prefix: int = field(default=128, kw_only=True)

    @property
    def fabric(self) -> str:
        return "RoCE" if self.roce_version else "InfiniBand"

    @functools.cached_property
    def address(self) -> IP:
        address = ipaddress.IPv6Address(self.gid)
        return address.ipv4_mapped or address

    def reaches(self, other: "Route") -> bool:
        if self.roce_version != other.roce_version:
            return False
        return not self.roce_version or (
            self.address.version == other.address.version
            and self.address.is_link_local == other.address.is_link_local
        )

    def shared_bits(self, other: "Route") -> int:
        return 128 - (int.from_bytes(self.gid) ^ int.from_bytes(other.gid)).bit_length()

    def distance(self, other: "Route") -> int:
        """0 on one subnet, 1 through a router, and 2 if a router would lack a LID to go by."""
        if self.roce_version:
            return int(self.shared_bits(other) < max(self.prefix, other.prefix))
        # Bytes 4 and 5 of an InfiniBand GID are its FLID, which differs within a subnet.
        if (self.gid[:4], self.gid[6:8]) == (other.gid[:4], other.gid[6:8]):
            return 0
        return 1 if any(self.gid[4:6]) and any(other.gid[4:6]) else 2

    @property
    def grade(self) -> int:
        """InfiniBand first, then RoCE v2 that can be routed, and last what stays on one cable."""
        if not self.roce_version:
            return 0
        if self.roce_version == 1:
            return 4
        return 3 if self.address.is_link_local else 1 if self.address.version == 4 else 2


@dataclass(frozen=True)
class Port(Route):
    device: str
    port: int
    gid_index: int
    mtu: int
    interface: int
    problem: str

    def __str__(self) -> str:
        if self.problem:
            return f"{self.device} port {self.port}: {self.problem}"
        kind = f"RoCE v{self.roce_version}" if self.roce_version else "InfiniBand"
        return f"{self.device} port {self.port} GID {self.gid_index} ({self.address}, {kind})"


def has_device() -> bool:
    return SYSFS.is_dir() and bool(os.listdir(SYSFS))


def list_ports() -> list[Port]:
    ports = [Port(**fields) for fields in _core.list_verbs_ports()]
    prefixes = {
        it.address: 128 - it.address.max_prefixlen + it.prefix_length
        for it in (interfaces() if ports else [])
    }
    return [replace(port, prefix=prefixes.get(port.address, 128)) for port in ports]


def _require_ports() -> list[Port]:
    ports = list_ports()
    if ports:
        return ports
    if has_device():
        raise ConfigError(
            f"the kernel has {', '.join(sorted(os.listdir(SYSFS)))}, but libibverbs finds no "
            "device; run 'apt-get install ibverbs-providers' or 'dnf install libibverbs', and in "
            "a container pass /dev/infiniband in"
        )
    raise ConfigError(
        "this host has no RDMA device; to try verbs without one, run under "
        "'python -m rdma_transport.softroce --'"
    )


def _describe(ports: Sequence[object], separator: str = "; ") -> str:
    rest = f" and {len(ports) - _MOST_LISTED} more" if len(ports) > _MOST_LISTED else ""
    return separator.join(map(str, ports[:_MOST_LISTED])) + rest


def _label(device: str, port: int | None) -> str:
    return f"{device}:{port}" if port else device


def _named(devices: DeviceList | None, ports: Sequence[Port]) -> dict[str, list[Port]]:
    """The ports of each entry in a list of devices to use. An exclusion has no such entries."""
    entries = devices.entries if devices and not devices.excludes else ()
    # A device that cannot be opened is listed once, as port 0.
    return {
        _label(name, number): [
            it for it in ports if it.device == name and (not number or it.port in (0, number))
        ]
        for name, number in entries
    }


def _require_named(devices: DeviceList | None, ports: Sequence[Port]) -> None:
    """A misspelt name would otherwise leave a card out without a word."""
    absent = min(
        (entry for entry, found in _named(devices, ports).items() if not found), default=""
    )
    if not absent:
        return
    name = absent.partition(":")[0]
    present = list(dict.fromkeys(port.device for port in ports))
    if name in present:
        hint = ""
    elif any(device.startswith(name) for device in present):
        hint = f"; a prefix such as {name} does not match, so give each name in full"
    else:
        hint = suggest(name, present)
    ports = sorted(ports, key=lambda port: port.device != name)
    listing = _describe(list(dict.fromkeys(_label(it.device, it.port) for it in ports)), ", ")
    raise ConfigError(f"there is no RDMA port with device {absent}; this host has {listing}{hint}")


def warn_of_named_ports(settings: Settings) -> None:
    """Of those in `verbs_device` that are down. A device's unused second port is no fault."""
    if not settings.verbs_device:
        return
    ports = [port for port in list_ports() if settings.verbs_port in (None, port.port)]
    named = _named(settings.verbs_device, ports).values()
    down = {str(it) for found in named if all(it.problem for it in found) for it in found}
    if listing := _describe(sorted(down)):
        warn_once(listing, "verbs_device names a port that is left out: %s", listing)


def usable_ports(settings: Settings) -> list[Port]:
    """Those that the settings allow. ConfigError says why there is none."""
    ports = _require_ports()
    devices = settings.verbs_device
    _require_named(devices, ports)
    usable = [
        port
        for port in ports
        if not port.problem
        and (not devices or devices.allows(port.device, port.port))
        and settings.verbs_port in (None, port.port)
        and settings.verbs_gid_index in (None, port.gid_index)
    ]
    if not usable:
        wanted = {
            "device": devices,
            "port": settings.verbs_port,
            "gid_index": settings.verbs_gid_index,
        }
        given = ", ".join(f"{name} {value}" for name, value in wanted.items() if value is not None)
        asked = f" with {given}" if given else ""
        named = devices.names if devices else set()
        listing = _describe(sorted(ports, key=lambda port: port.device not in named))
        raise ConfigError(f"there is no active RDMA port{asked}; this host has {listing}")
    # The interface may be one for control traffic only, with no RDMA of its own.
    return (_on_interface(usable, settings.interface) if settings.interface else []) or usable


def _on_interface(ports: Sequence[Port], interface: str) -> list[Port]:
    """A RoCE GID is an IP address. An InfiniBand one ends with its port's GUID."""
    chosen = find_interfaces(interface)
    addresses = {it.address for it in chosen}
    guids = {topology.infiniband_guid(it.name) for it in chosen}
    return [
        port
        for port in ports
        if (port.address in addresses if port.roce_version else port.gid[8:] in guids)
    ]


def by_preference(ports: Sequence[Port], local_host: str) -> list[Port]:
    """Among equals, the address that carried the handshake is known to reach the peer."""
    local = as_ip(local_host)
    return sorted(ports, key=lambda port: (port.grade, port.address != local))


class Verbs:
    """The family of InfiniBand and RoCE cards."""

    transport = "verbs"

    def __init__(self, settings: Settings) -> None:
        self._settings = settings

    def ports(self, local_host: str) -> list[Port]:
        return by_preference(usable_ports(self._settings), local_host)

    def describe(self, port: Port) -> dict[str, object]:
        return {"gid": port.gid.hex(), "roce": port.roce_version, "prefix": port.prefix}

    def read(self, fields: ControlMessage) -> Route:
        prefix = fields.count("prefix", 129) if "prefix" in fields else 128
        return Route(fields.hex("gid", 16), fields.count("roce", 3), prefix=prefix)

    def match(self, caller: Route, answerer: Route) -> Match | None:
        if not caller.reaches(answerer):
            return None
        unlike_bits = 128 - caller.shared_bits(answerer)
        return Match(caller.fabric, caller.grade, caller.distance(answerer), unlike_bits)

    def lanes(self, route: Route) -> int:
        """On RoCE, switches keep each queue pair to one of their equal-cost paths."""
        return 2 if route.roce_version else 1

    def options(self, port: Port) -> _core.VerbsRoute:
        return _core.VerbsRoute(port.device, port.port, port.gid_index, self._settings)

    def overdue(self, port: Port) -> str:
        advice = (
            "check the switches' MTU (RDMA_MTU lowers ours), and that UDP port 4791 passes"
            if port.roce_version
            else "check that both ports are on one fabric and in one partition"
        )
        return f"a full-sized packet from {port} was not acknowledged; {advice}"
