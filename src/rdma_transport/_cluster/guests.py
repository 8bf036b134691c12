"""Gives guests their ranks in the engine's peer table, and counts what each has moved."""

import collections
import contextlib
import itertools
from collections.abc import Callable, Iterator
from typing import Any

from rdma_transport import _core

# A rank is used again only after this many more guests have gone, so that whoever used it has
# long since heard of its loss.
REUSE_DISTANCE = 1024


class GuestRanks:
    """`on_link` is called with each new link's rank, on the connection manager's thread."""

    def __init__(self, engine: _core.Engine) -> None:
        self._engine = engine
        self.on_link: Callable[[int], object] = lambda rank: None
        # The ranks of guests that have gone, oldest first.
        self._free: collections.deque[int] = collections.deque()
        # The engine counts by rank. Each name that a rank has had, with its counts until then.
        self._history: dict[int, list[tuple[str, dict[str, Any]]]] = {}

    @contextlib.contextmanager
    def assign(self, name: str) -> Iterator[int]:
        """A rank, to which the body attaches the guest's link."""
        rank = self._free.popleft() if len(self._free) > REUSE_DISTANCE else self._engine.add_peer()
        members = self._engine.members
        members.names = (*members.names[:rank], name, *members.names[rank + 1 :])
        counts = self._engine.peer_stats(rank)
        try:
            yield rank
        except BaseException:
            self.release(rank)
            raise
        self._history.setdefault(rank, []).append((name, counts))
        self.on_link(rank)

    def release(self, rank: int) -> None:
        self._free.append(rank)

    def traffic(self) -> Iterator[tuple[str, dict[str, Any], dict[str, Any]]]:
        """For each link that there has been: its peer, and the counts at its start and its end."""
        for rank, history in list(self._history.items()):
            history = [*history, ("", self._engine.peer_stats(rank))]
            for (name, start), (_, end) in itertools.pairwise(history):
                yield name, start, end
