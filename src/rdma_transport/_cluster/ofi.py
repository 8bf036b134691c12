"""The devices that libfabric can use, and which of them suit a peer's."""

import contextlib
import ipaddress
from dataclasses import dataclass, field

from rdma_transport import _core
from rdma_transport._addresses import as_ip
from rdma_transport._cluster import topology
from rdma_transport._cluster.control import ControlMessage
from rdma_transport._cluster.family import Match
from rdma_transport._errors import ConfigError
from rdma_transport._settings import Settings

_CARDS = "sys/class/infiniband"
_LONGEST_NAME = 64
_LOCAL_PROVIDERS = ("shm", "sm2")


@dataclass(frozen=True)
class Route:
    """One end of a possible path, as both sides know it."""

    # The provider's full name.
    fabric: str
    # 0 where the provider's addresses are not IP.
    ip_version: int


@dataclass(frozen=True)
class Port(Route):
    device: str
    host: str
    options: _core.OfiRoute = field(compare=False)
    port: int = 1

    @classmethod
    def of(cls, route: _core.OfiRoute) -> "Port":
        version = ipaddress.ip_address(route.host).version if route.host else 0
        # The EFA provider names a domain after its card and its kind of endpoint.
        return cls(route.provider, version, route.name.removesuffix("-rdm"), route.host, route)

    @property
    def is_card(self) -> bool:
        return (topology.ROOT / _CARDS / self.device).exists()

    def __str__(self) -> str:
        return f"{self.device} ({', '.join(filter(None, [self.fabric, self.host]))})"


def efa_devices() -> list[str]:
    """Without loading libfabric. Their names depend on the distribution, so this goes by driver."""
    drivers = topology.ROOT.glob(f"{_CARDS}/*/device/driver")
    return sorted(path.parents[1].name for path in drivers if path.resolve().name == "efa")


def is_wanted(settings: Settings) -> bool:
    """Whether libfabric is to be loaded at all."""
    return settings.transport == "ofi" or (settings.transport == "auto" and bool(efa_devices()))


def _list_ports(provider: str, host: str = "") -> list[Port]:
    return list(map(Port.of, _core.list_ofi_routes(provider, host)))


def usable_ports(settings: Settings, local_host: str = "") -> list[Port]:
    """Best first, for a handshake that `local_host` carried. ConfigError says why there is none."""
    provider = settings.ofi_provider
    if provider in _LOCAL_PROVIDERS:
        raise ConfigError(
            f"the provider must work between hosts, and '{provider}' does not; within a host, "
            "transport auto uses shared memory"
        )
    try:
        ports = _list_ports(provider)
    except ConfigError as error:
        if provider != "efa" or "has no device" not in str(error):
            raise
        if not efa_devices():
            raise ConfigError(
                "this host has no EFA device; to try ofi without one, set "
                "RDMA_TRANSPORT_OFI_PROVIDER=tcp"
            ) from None
        raise ConfigError(
            f"the kernel has {', '.join(efa_devices())}, but {error}. Use the libfabric of AWS's "
            "EFA installer, and in a container pass /dev/infiniband in"
        ) from None
    # With loopback alone, the tcp provider of libfabric 2 lists one device with no address.
    is_on_sockets = provider == "tcp" or all(port.host and not port.is_card for port in ports)
    if local_host and is_on_sockets:
        # On sockets, the handshake's address is known to reach the peer, and others add nothing.
        with contextlib.suppress(ConfigError):
            return _list_ports(provider, str(as_ip(local_host)))[:1]
    # Where a provider has IP addresses, only a routable one is sure to mean anything to the peer.
    routable = [it for it in ports if (address := as_ip(it.host)) and not address.is_link_local]
    return sorted(routable or ports, key=lambda port: (port.host != local_host, port.ip_version))


class Ofi:
    """The family of one libfabric provider's devices."""

    transport = "ofi"

    def __init__(self, settings: Settings) -> None:
        self._settings = settings

    def ports(self, local_host: str) -> list[Port]:
        if not is_wanted(self._settings):
            raise ConfigError("this host has no EFA device")
        return usable_ports(self._settings, local_host)

    def describe(self, port: Port) -> dict[str, object]:
        return {"provider": port.fabric, "ip": port.ip_version}

    def read(self, fields: ControlMessage) -> Route:
        return Route(fields.text("provider")[:_LONGEST_NAME], fields.count("ip", 7))

    def match(self, caller: Route, answerer: Route) -> Match | None:
        """Unlike providers are paired too, so that the lane can say how they differ."""
        if {caller.ip_version, answerer.ip_version} == {4, 6}:
            return None
        # Any EFA card reaches any other. Of IP addresses, the subnets are not known.
        return Match(caller.fabric, caller.ip_version, distance=int(caller.ip_version != 0))

    def lanes(self, route: Route) -> int:
        """EFA spreads one endpoint's packets over many paths."""
        return 1

    def options(self, port: Port) -> _core.OfiRoute:
        return port.options

    def overdue(self, port: Port) -> str:
        advice = (
            "both hosts must be in one availability zone, and in a security group that allows all "
            "traffic to and from itself"
            if port.fabric == "efa"
            else "the provider takes any free port, which a firewall must let pass"
        )
        return f"a full-sized datagram from {port} had no answer; {advice}"
