"""What the connection manager knows of another member."""

from dataclasses import dataclass

from rdma_transport._addresses import Address
from rdma_transport._cluster.control import BootstrapSocket


@dataclass(eq=False, slots=True)
class Peer:
    name: str
    addresses: list[Address]
    rank: int
    # That of its last link. None before the first, and empty if it has refused our key.
    incarnation: str | None = None
    linked: bool = False
    # Our call to it, and whether we are answering one from it.
    calling: BootstrapSocket | None = None
    answering: bool = False
    # While it is being dialled: when to give up.
    deadline: float | None = None
    # It has closed its endpoint, and is expected to open another.
    reopening: bool = False

    @property
    def is_lost(self) -> bool:
        """For a peer that is not linked."""
        return self.incarnation is not None and not self.reopening
