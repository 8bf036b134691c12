"""Opens a member's one port, and the ports for guests."""

import errno
import random
import socket
from collections.abc import Callable, Sequence

from rdma_transport._addresses import (
    Address,
    Target,
    all_loopback,
    as_ip,
    is_loopback,
    resolve_now,
)
from rdma_transport._cluster.control import track
from rdma_transport._cluster.layout import Layout
from rdma_transport._errors import ConfigError

# Each endpoint that a process makes may need one more port for its root.
_ROOT_PORTS = 8
EVERYWHERE = ("0.0.0.0", "::")


def _bind(target: Target, everywhere: bool = False) -> socket.socket:
    family, address = target
    listener = socket.create_server(
        address,
        family=family,
        backlog=socket.SOMAXCONN,
        dualstack_ipv6=everywhere and family == socket.AF_INET6,
    )
    return track(listener)


def _bind_first(targets: list[Target]) -> socket.socket | None:
    """None if this host has none of these addresses."""
    for target in targets:
        try:
            return _bind(target)
        except OSError as error:
            if error.errno not in (errno.EADDRNOTAVAIL, errno.EAFNOSUPPORT):
                raise
    return None


def _bind_everywhere(port: int) -> socket.socket:
    if socket.has_dualstack_ipv6():
        return _bind((socket.AF_INET6, ("::", port)), everywhere=True)
    return _bind((socket.AF_INET, ("0.0.0.0", port)))


def listen(
    address: Address, *, this_host_only: bool, who: str, everywhere: bool = False
) -> socket.socket:
    """On the address itself where that is sure to be the one that others use."""
    try:
        listener = None
        outward = as_ip(address.host) and not is_loopback(address.host)
        if this_host_only or (outward and not everywhere):
            # Members that prefer different families must still collide on a busy port.
            listener = _bind_first(sorted(resolve_now(address)))
        if listener is None and this_host_only:
            raise OSError("this host does not have that address")
        # A name may mean 127.0.1.1 here, and an address may be translated on its way.
        return listener or _bind_everywhere(address.port)
    except OSError as error:
        busy = error.errno == errno.EADDRINUSE
        cause = "the port is in use; is another process running under this name?" if busy else error
        raise ConfigError(f"{who} cannot listen on {address}: {cause}") from None


def _bind_port(port: int, this_host_only: bool) -> socket.socket:
    if not this_host_only:
        return _bind_everywhere(port)
    listener = _bind_first(
        [(socket.AF_INET, ("127.0.0.1", port)), (socket.AF_INET6, ("::1", port))]
    )
    if listener is None:
        raise ConfigError("this host has no loopback address; run 'ip link set lo up'")
    return listener


def _probing_order(ports: Sequence[int]) -> list[int]:
    """Random, so that ranks that start together do not all try the same ports.

    The first few come last, in reverse: a root may be about to listen on them.
    """
    rest = ports[_ROOT_PORTS:]
    # Not the module's generator, which programs seed alike on every rank.
    return [*random.Random().sample(rest, len(rest)), *reversed(ports[:_ROOT_PORTS])]


def listen_on_any_port(*, this_host_only: bool, ports: Sequence[int] | None) -> socket.socket:
    """On one of `ports`, or without them on the kernel's choice."""
    return _bind_any(lambda port: _bind_port(port, this_host_only), ports)


def _bind_any(bind: Callable[[int], socket.socket], ports: Sequence[int] | None) -> socket.socket:
    if ports is None:
        return bind(0)
    cause = "all are in use; each member, root and listen() on this host needs one"
    # Twice, since two processes that listen on one port at the same instant can both fail.
    for port in 2 * _probing_order(ports):
        try:
            return bind(port)
        except PermissionError:
            cause = "this user may not listen on some, and the rest are in use"
        except OSError as error:
            if error.errno != errno.EADDRINUSE:
                raise
    raise ConfigError(
        f"no port of {min(ports)}-{max(ports)} (RDMA_TRANSPORT_PORTS) is free: {cause}"
    )


def listen_at(at: Address, ports: Sequence[int] | None, who: str) -> socket.socket:
    """For guests. Port 0 is any of `ports`."""

    def bind(port: int) -> socket.socket:
        listener = None
        if at.host == "localhost" or (as_ip(at.host) and at.host not in EVERYWHERE):
            listener = _bind_first(sorted(resolve_now(at._replace(port=port))))
        # A name may mean 127.0.1.1 here, and an address may be translated on its way.
        if listener is None and (at.host == "localhost" or is_loopback(at.host)):
            raise OSError("this host does not have that address")
        return listener or _bind_everywhere(port)

    try:
        return bind(at.port) if at.port else _bind_any(bind, ports)
    except OSError as error:
        cause = "the port is in use" if error.errno == errno.EADDRINUSE else error
        raise ConfigError(f"{who} cannot listen on {at}: {cause}") from None


def listen_as_member(layout: Layout) -> socket.socket:
    mine = layout.addresses[layout.members.rank][0]
    everyone = [mine, *(addresses[0] for addresses in layout.addresses)]
    return listen(mine, this_host_only=all_loopback(everyone), who=layout.members.name)
