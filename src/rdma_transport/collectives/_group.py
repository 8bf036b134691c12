"""The members that take part in a collective, and the count of their calls."""

import itertools
from collections.abc import Sequence

import rdma_transport as rt

# Up to this many members all talk to each other. Any more hang below them, in trees as wide.
FAN_OUT = 8


class Group:
    """A member's position is its index in `ranks`. The scope must be this group's alone."""

    def __init__(self, endpoint: rt.Endpoint, ranks: Sequence[int], scope: str) -> None:
        members = endpoint.members
        self.scope = endpoint.scope(scope)
        self.ranks = list(ranks)
        self.names = [members[rank] for rank in ranks]
        self.size = len(ranks)
        self.position = self.ranks.index(endpoint.rank)
        self.name = endpoint.name
        # Each starts with its neighbour, so that no member is everyone's first.
        self.others = [(self.position + offset) % self.size for offset in range(1, self.size)]
        self.steps = itertools.count()

        self.parent = self.position // FAN_OUT - 1 if self.position >= FAN_OUT else None
        self.children = list(range(self.size)[FAN_OUT * (self.position + 1) :][:FAN_OUT])
        self.other_tops = [top for top in range(min(self.size, FAN_OUT)) if top != self.position]
