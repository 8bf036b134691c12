"""Finds the group that a call's `endpoint` and `group` arguments mean."""

import hashlib
import weakref
from collections.abc import Iterable
from typing import Any

import rdma_transport as rt
from rdma_transport._members import Members
from rdma_transport.collectives._failures import list_names
from rdma_transport.collectives._group import Group

# By its prefix, the core drops a dead member's calls, which would pass for its successor's.
_SCOPE = "rdma_transport.collectives"


class Directory:
    """One endpoint's groups. They hold the count of calls, so they last as long as it does."""

    def __init__(self, endpoint: rt.Endpoint) -> None:
        self.members = Members(endpoint.members, endpoint.rank)
        self.everyone = Group(endpoint, range(endpoint.size), _SCOPE)
        self._groups = {tuple(self.everyone.ranks): self.everyone}

    def group(self, endpoint: rt.Endpoint, peers: Any) -> Group:
        if isinstance(peers, str | bytes) or not isinstance(peers, Iterable):
            raise rt.ConfigError(f"a group must be a list of names or ranks, not {peers!r:.80}")
        ranks = tuple(sorted(map(self.members.rank_of, peers)))
        if ranks not in self._groups:
            listed = list_names([self.members.names[rank] for rank in ranks])
            if len(set(ranks)) < len(ranks):
                raise rt.ConfigError(f"the group names a member twice: {listed}")
            if endpoint.rank not in ranks:
                raise rt.ConfigError(f"{endpoint.name} is not in the group [{listed}]")
            label = hashlib.sha256(repr(ranks).encode()).hexdigest()[:16]
            self._groups.setdefault(ranks, Group(endpoint, ranks, f"{_SCOPE}/{label}"))
        return self._groups[ranks]

    def position(self, group: Group, root: object) -> int:
        rank = group.ranks[0] if root is None else self.members.rank_of(root)
        if rank not in group.ranks:
            raise rt.ConfigError(f"the root, {self.members.names[rank]}, is not in the group")
        return group.ranks.index(rank)


_directories: weakref.WeakKeyDictionary[rt.Endpoint, Directory] = weakref.WeakKeyDictionary()


def find(endpoint: rt.Endpoint | None, peers: object) -> tuple[Directory, Group]:
    if endpoint is None:
        endpoint = rt.init()
    elif not isinstance(endpoint, rt.Endpoint):
        raise rt.ConfigError(f"endpoint must be an Endpoint, not {endpoint!r:.80}")
    directory = _directories.get(endpoint) or _directories.setdefault(endpoint, Directory(endpoint))
    return directory, directory.everyone if peers is None else directory.group(endpoint, peers)
