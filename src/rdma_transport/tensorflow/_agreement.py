"""Checks that members are in the same call with the same tensors, which fusing would hide."""

import hashlib
import itertools
import json
import threading
import weakref
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

import rdma_transport as rt
from rdma_transport import collectives

_DIGEST = 16

_numbers = itertools.count()
_locks: weakref.WeakKeyDictionary[rt.Endpoint, dict[object, threading.Lock]]
_locks = weakref.WeakKeyDictionary()


@dataclass(frozen=True)
class Team:
    """The members that take part in a call, and how long each of its collectives may take."""

    endpoint: rt.Endpoint
    group: tuple[str | int, ...] | None
    timeout: float | None

    @property
    def options(self) -> dict[str, Any]:
        return {"endpoint": self.endpoint, "group": self.group, "timeout": self.timeout}

    @property
    def lock(self) -> threading.Lock:
        """Held for a whole call, so that two threads' collectives cannot interleave."""
        return _locks.setdefault(self.endpoint, {}).setdefault(self.group, threading.Lock())


class Entry(NamedTuple):
    """One tensor of a call. The shape of a sparse one is that of its dense form."""

    dtype: str
    shape: tuple[int, ...]
    sparse: bool


class Agreement(NamedTuple):
    """It is the same on every member."""

    size: int
    # Tells this call from the team's others.
    number: int
    # For each entry, whether it is sparse on every member.
    sparse: list[bool]


class _Proposal(NamedTuple):
    member: str
    call: str
    entries: list[Entry | None]


def _show(entry: Entry | None) -> str:
    return "None" if entry is None else f"{entry.dtype} {entry.shape}"


def _read(message: bytes) -> _Proposal:
    member, call, entries = json.loads(message)
    return _Proposal(member, call, [it and Entry(it[0], tuple(it[1]), it[2]) for it in entries])


def _difference(first: _Proposal, other: _Proposal) -> str | None:
    if first.call != other.call:
        return (
            f"{first.member} called {first.call}, but {other.member} called {other.call}. All "
            "must make the same calls in the same order. In Keras, give them as many batches, "
            "the same initial_epoch, and the same validation and callbacks"
        )
    if len(first.entries) != len(other.entries):
        return (
            f"{first.call} has {len(first.entries)} tensors on {first.member}, "
            f"but {len(other.entries)} on {other.member}"
        )
    for index, (one, another) in enumerate(zip(first.entries, other.entries, strict=True)):
        if _show(one) != _show(another):
            return (
                f"tensor {index} of {first.call} is {_show(one)} on {first.member}, "
                f"but {_show(another)} on {other.member}"
            )
    return None


def agree(team: Team, call: str, entries: list[Entry | None]) -> Agreement:
    digest = hashlib.blake2b(repr((call, entries)).encode(), digest_size=_DIGEST).digest()
    header = np.frombuffer(digest + next(_numbers).to_bytes(8), np.uint8)
    headers = collectives.all_gather(header, **team.options)
    size, number = len(headers), int.from_bytes(headers[0, _DIGEST:].tobytes())
    if headers[:, :_DIGEST].tobytes() == digest * size:
        return Agreement(size, number, [it is not None and it.sparse for it in entries])

    mine = np.frombuffer(json.dumps([team.endpoint.name, call, entries]).encode(), np.uint8)
    proposals = [_read(bytes(it)) for it in collectives.all_to_all([mine] * size, **team.options)]
    for other in proposals[1:]:
        if difference := _difference(proposals[0], other):
            raise rt.TensorMismatchError(difference, peer=other.member)
    columns = zip(*(proposal.entries for proposal in proposals), strict=True)
    sparse = [all(it is not None and it.sparse for it in column) for column in columns]
    return Agreement(size, number, sparse)
