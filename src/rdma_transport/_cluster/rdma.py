"""Chooses the RDMA device, port and GID through which to reach a peer."""

import ipaddress
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from rdma_transport import _core
from rdma_transport._addresses import IP, as_ip, find_interfaces
from rdma_transport._cluster import topology
from rdma_transport._errors import ConfigError
from rdma_transport._settings import Settings, suggest

SYSFS = Path("/sys/class/infiniband")
_MOST_LISTED = 16


@dataclass(frozen=True)
class Route:
    """One end of a possible path, as both sides know it."""

    gid: bytes
    roce_version: int

    @property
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
    return [Port(**fields) for fields in _core.list_verbs_ports()]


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


def _describe(ports: Sequence[Port]) -> str:
    rest = f" and {len(ports) - _MOST_LISTED} more" if len(ports) > _MOST_LISTED else ""
    return "; ".join(map(str, ports[:_MOST_LISTED])) + rest


def usable_ports(settings: Settings) -> list[Port]:
    """Those that the settings allow. ConfigError says why there is none."""
    ports = _require_ports()
    devices = settings.verbs_device
    named = devices.names if devices else set()
    present = list(dict.fromkeys(port.device for port in ports))
    listing = _describe(sorted(ports, key=lambda port: port.device not in named))
    # A misspelt name would otherwise leave a card out, or in, without a word.
    if absent := sorted(named.difference(present)):
        raise ConfigError(
            f"there is no RDMA port with device {absent[0]}; this host has {listing}"
            f"{suggest(absent[0], present)}"
        )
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
        raise ConfigError(f"there is no active RDMA port{asked}; this host has {listing}")
    # The interface may be one for control traffic only, with no RDMA of its own.
    chosen = find_interfaces(settings.interface) if settings.interface else []
    on_interface = [port for port in usable if any(port.address == it.address for it in chosen)]
    return on_interface or usable


def by_preference(ports: Sequence[Port], local_host: str) -> list[Port]:
    """Among equals, the address that carried the handshake is known to reach the peer."""
    local = as_ip(local_host)
    return sorted(ports, key=lambda port: (port.grade, port.address != local))


def nearest_gpu_first(ports: Sequence[Port], settings: Settings) -> list[Port]:
    """Without `gpudirect`, the order stays."""
    return sorted(ports, key=lambda port: (port.grade, topology.distance(port.device, settings)))


def pair_up(callers: Sequence[Route], answerers: Sequence[Route]) -> list[tuple[int, int]]:
    """The pairs worth trying, best first. Both sides compute the same list."""
    ranked = sorted(
        (caller.grade, (first, second) != (0, 0), -caller.shared_bits(answerer), first, second)
        for first, caller in enumerate(callers)
        for second, answerer in enumerate(answerers)
        if caller.reaches(answerer)
    )
    return [(first, second) for *_, first, second in ranked]
