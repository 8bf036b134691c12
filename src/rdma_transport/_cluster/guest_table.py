"""Gives each guest a name and a rank in the engine's peer table, and takes the rank back."""

import collections
import threading
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field

from rdma_transport import _core
from rdma_transport._diagnosis import Ending
from rdma_transport._guest_names import Guest, new_name

# How many former guests' ranks are tried for each new guest, before the table grows.
_TRIES = 4


@dataclass(frozen=True)
class GuestLink:
    guest: Guest
    # Of the guest's endpoint.
    incarnation: str
    ended: threading.Event = field(default_factory=threading.Event)


class GuestTable:
    """Only the connection manager's thread changes it.

    `flush` must deal with every notice and trace record so far, since they give a peer by rank.
    """

    def __init__(self, engine: _core.Engine, flush: Callable[[], None]) -> None:
        self._engine = engine
        self._names = engine.members.guests
        self._flush = flush
        # By rank, oldest first. Some may be saying goodbye.
        self.links: dict[int, GuestLink] = {}
        self._latest: dict[str, GuestLink] = {}
        self._former: collections.deque[tuple[int, weakref.ref[Guest]]] = collections.deque()

    def linked(self) -> list[str]:
        """The names of the guests that take sends. For any thread."""
        links = self.links.copy().values()
        return [it.guest.name for it in links if self._engine.is_linked(it.guest.rank)]

    def link_to(self, incarnation: str) -> GuestLink | None:
        link = self._latest.get(incarnation)
        return link if link and self._engine.is_linked(link.guest.rank) else None

    def add(self, own_name: str, incarnation: str) -> GuestLink:
        """The caller attaches a lane at the guest's rank, or else removes it."""
        if self._names.lost_rank is None:
            lost = self._engine.add_guest()
            self._engine.give_up(lost, Ending.PEER_LOST, "it is no longer a guest of this endpoint")
            self._names.lost_rank = lost
        guest = Guest(new_name(own_name), self._vacant_rank() or self._engine.add_guest())
        self._names.by_rank[guest.rank] = guest.name
        self._names.by_name[guest.name] = guest
        link = self.links[guest.rank] = self._latest[incarnation] = GuestLink(guest, incarnation)
        return link

    def remove(self, rank: int) -> None:
        """For a guest whose link has ended. What it delivered can still be received by name."""
        if link := self.links.pop(rank, None):
            if self._latest.get(link.incarnation) is link:
                del self._latest[link.incarnation]
            self._former.append((rank, weakref.ref(link.guest)))
            link.ended.set()

    def _vacant_rank(self) -> int | None:
        for _ in range(min(_TRIES, len(self._former))):
            rank, guest = former = self._former.popleft()
            if self._engine.vacate(rank):
                self._names.by_name.pop(self._names.by_rank[rank], None)
                # A call on another thread may have looked the name up just before.
                if guest() is None and self._engine.vacate(rank):
                    self._flush()
                    return rank
            self._former.append(former)
        return None
