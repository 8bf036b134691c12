"""What the connection manager knows of another process."""

from dataclasses import dataclass, field

from rdma_transport._addresses import Address
from rdma_transport._cluster.control import BootstrapSocket


@dataclass(eq=False, slots=True, weakref_slot=True)
class Peer:
    """A member of the cluster, or a guest, which is known only by the token on its card."""

    name: str
    addresses: list[Address] = field(default_factory=list)
    # In the engine's peer table. A guest has one only while it is linked.
    rank: int = -1
    # Empty for a member.
    token: str = ""
    # That of its last link. None before the first, and empty if it has refused our key.
    incarnation: str | None = None
    linked: bool = False
    # Our call to it, and whether we are answering one from it.
    calling: BootstrapSocket | None = None
    answering: bool = False
    # While a member is being dialled: when to give up.
    deadline: float | None = None
    # It has closed its endpoint, and is expected to open another.
    reopening: bool = False

    @property
    def is_guest(self) -> bool:
        return bool(self.token)

    @property
    def is_lost(self) -> bool:
        """For a peer that is not linked."""
        return self.incarnation is not None and not self.reopening
