"""What choosing and connecting cards needs to know of a transport that has them."""

from typing import Any, NamedTuple, Protocol, TypeVar

from rdma_transport._cluster.control import ControlMessage


class LocalPort(Protocol):
    """One address of one of this host's cards. It is hashable."""

    @property
    def device(self) -> str:
        """Its name in /sys/class/infiniband. One that is not there has no known rate or place."""

    @property
    def port(self) -> int: ...

    @property
    def fabric(self) -> str:
        """The kind of network. One link uses cards of one kind."""


class Match(NamedTuple):
    """How well two addresses suit each other. In the numbers, less is better."""

    # Among equals, the first in the alphabet is preferred.
    fabric: str
    # The kind of address.
    grade: int = 0
    # 0 on one subnet.
    distance: int = 0
    # Bits after the addresses' common prefix.
    unlike_bits: int = 0


Port = TypeVar("Port", bound=LocalPort)
Route = TypeVar("Route")


class Family(Protocol[Port, Route]):
    """A `Route` is a port's address as both sides know it."""

    transport: str

    def ports(self, local_host: str) -> list[Port]:
        """Those that the settings allow, best first. TransportError says why there is none.

        `local_host` is the address that carried the handshake.
        """

    def describe(self, port: Port) -> dict[str, object]:
        """Its fields in the `routes` step."""

    def read(self, fields: ControlMessage) -> Route:
        """The reverse of `describe`, for fields that nobody has checked."""

    def match(self, caller: Route, answerer: Route) -> Match | None:
        """None if the two cannot be a pair. Both sides must get the same answer."""

    def lanes(self, route: Route) -> int:
        """How many lanes a pair with this route has: 1 or 2."""

    def options(self, port: Port) -> Any:
        """The route for `_core.Lane`."""

    def overdue(self, port: Port) -> str:
        """The problem with a probe that has had no answer."""
