"""Addresses as people write them, and this host's own."""

import asyncio
import contextlib
import ipaddress
import os
import re
import socket
import struct
import threading
from collections.abc import Iterable
from typing import Any, NamedTuple

import psutil

from rdma_transport._errors import ConfigError, show

IP = ipaddress.IPv4Address | ipaddress.IPv6Address
Target = tuple[socket.AddressFamily, Any]

_ADDRESS = re.compile(
    r"(?:(?:grpc|tcp)://)?(?:\[(?P<ip>[^\]\s]+)\]|(?P<name>[\w.-]+)):(?P<port>\d{1,5})", re.ASCII
)


class Address(NamedTuple):
    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


def parse_address(text: object, role: str) -> Address:
    parts = _ADDRESS.fullmatch(text.strip()) if isinstance(text, str) else None
    if not parts or (parts["ip"] and as_ip(parts["ip"]) is None):
        raise ConfigError(
            f"{role} must be host:port, with an IPv6 address in brackets, not {show(text, 200)}"
        )
    if not 0 < int(parts["port"]) < 65536:
        raise ConfigError(f"{role} must have a port from 1 to 65535, not {text!r}")
    # The resolver would take 10.1 for 10.0.0.1, and 010.0.0.1 for 8.0.0.1.
    if parts["name"] and re.fullmatch(r"[\d.]+", parts["name"]) and not as_ip(parts["name"]):
        raise ConfigError(
            f"{role} must have an IPv4 address of four numbers up to 255, without leading zeros, "
            f"not {text!r:.200}"
        )
    host, mark, zone = (parts["ip"] or parts["name"]).partition("%")
    return Address(host.lower() + mark + zone, int(parts["port"]))


def as_ip(host: str) -> IP | None:
    """An IPv4 address that is dressed as IPv6 comes back as IPv4."""
    try:
        address = ipaddress.ip_address(host.partition("%")[0])
    except ValueError:
        return None
    return getattr(address, "ipv4_mapped", None) or address


def is_loopback(host: str) -> bool:
    address = as_ip(host)
    return address is not None and address.is_loopback


def resolve_now(address: Address) -> list[Target]:
    try:
        found = socket.getaddrinfo(address.host, address.port, type=socket.SOCK_STREAM)
    except (socket.gaierror, UnicodeError) as error:
        raise OSError(f"the name {address.host} does not resolve ({error})") from None
    return list(dict.fromkeys((family, target) for family, _, _, _, target in found))


async def resolve(address: Address) -> list[Target]:
    """Not through asyncio's executor, which refuses work at exit, when sends may still be owed."""
    if as_ip(address.host):
        return resolve_now(address)
    loop = asyncio.get_running_loop()
    answers: asyncio.Queue[list[Target] | OSError] = asyncio.Queue()

    def look_up() -> None:
        answer: list[Target] | OSError
        try:
            answer = resolve_now(address)
        except OSError as error:
            answer = error
        with contextlib.suppress(RuntimeError):
            loop.call_soon_threadsafe(answers.put_nowait, answer)

    try:
        threading.Thread(target=look_up, name="rdma_transport resolver", daemon=True).start()
    except RuntimeError:
        look_up()
    answer = await answers.get()
    if isinstance(answer, OSError):
        raise answer
    return answer


def all_loopback(addresses: Iterable[Address]) -> bool:
    """Whether every one of them means this host, so that nothing else need be able to call."""
    try:
        return all(
            is_loopback(target[0])
            for host in dict.fromkeys(address.host for address in addresses)
            for _, target in resolve_now(Address(host, 0))
        )
    except OSError:
        return False


class Credentials(NamedTuple):
    process: int
    user: int
    group: int


def credentials(connection: socket.socket) -> Credentials:
    """Of whoever is at the other end of a Unix socket."""
    form = struct.Struct("iII")
    return Credentials(
        *form.unpack(connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, form.size))
    )


def require_same_user(connection: socket.socket) -> None:
    user = credentials(connection).user
    if user != os.geteuid():
        raise OSError(f"the peer runs as another user ({user})")


class Interface(NamedTuple):
    name: str
    number: int
    address: IP
    prefix_length: int = 0


def interfaces() -> list[Interface]:
    """In the kernel's order. An alias such as eth0:1 has the number of its interface."""
    numbers = {name: number for number, name in socket.if_nameindex()}
    found = [
        Interface(name, numbers.get(name.partition(":")[0], 0), address, _ones_in(entry.netmask))
        for name, entries in psutil.net_if_addrs().items()
        for entry in entries
        if entry.family != psutil.AF_LINK and (address := as_ip(entry.address))
    ]
    return sorted(found, key=lambda interface: interface.number)


def _ones_in(netmask: str | None) -> int:
    return int(ipaddress.ip_address(netmask or 0)).bit_count()


def _interface_hint(wanted: str, known: Iterable[Interface]) -> str:
    """For the forms that NCCL_SOCKET_IFNAME takes."""
    if wanted.startswith("^"):
        form = "an exclusion"
    elif re.search(r"[,;\s]", wanted):
        form = "a list"
    elif wanted.startswith("="):
        form = "a name after ="
    elif any(interface.name.startswith(wanted.removesuffix("*")) for interface in known):
        form = "a prefix"
    else:
        return ""
    return f"; it takes one whole name, address or subnet, not {form}"


def find_interfaces(wanted: str) -> list[Interface]:
    """Those that the `interface` setting means: by name, by address or by subnet."""
    known = interfaces()
    try:
        subnet = ipaddress.ip_network(wanted, strict=False)
        found = [interface for interface in known if interface.address in subnet]
    except ValueError:
        found = [interface for interface in known if interface.name == wanted]
    if not found:
        listing = ", ".join(f"{interface.name} ({interface.address})" for interface in known)
        hint = _interface_hint(wanted, known)
        raise ConfigError(f"interface {wanted!r} matches none of this host's: {listing}{hint}")
    return found
