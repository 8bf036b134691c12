"""Gives guests their ranks in the engine's peer table, and counts what each has moved."""

import collections
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from rdma_transport import _core
from rdma_transport._cluster.handshake import Refusal


class GuestRanks:
    """`on_link` is called with each new link's rank, on the connection manager's thread."""

    def __init__(self, engine: _core.Engine, free: Iterable[int]) -> None:
        self._engine = engine
        self.on_link: Callable[[int], object] = lambda rank: None
        # Oldest first, so that whoever used a rank has long since heard of its loss.
        self._free = collections.deque(free)
        # The engine counts by rank. Each name that a rank has had, with its counts until then.
        self._history: dict[int, list[tuple[str, dict[str, Any]]]] = {}

    def take(self, name: str) -> int:
        members = self._engine.members
        if not self._free:
            raise Refusal("config", f"{members.name} has {len(self._history)} links, its limit")
        rank = self._free.popleft()
        members.names = (*members.names[:rank], name, *members.names[rank + 1 :])
        self._history.setdefault(rank, []).append((name, self._engine.peer_stats(rank)))
        return rank

    def release(self, rank: int) -> None:
        self._free.append(rank)

    def traffic(self) -> Iterator[tuple[str, dict[str, Any], dict[str, Any]]]:
        """For each link that there has been: its peer, and the counts at its start and its end."""
        for rank, history in list(self._history.items()):
            history = [*history, ("", self._engine.peer_stats(rank))]
            for (name, start), (_, end) in itertools.pairwise(history):
                yield name, start, end
