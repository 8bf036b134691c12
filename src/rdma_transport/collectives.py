"""Collective operations, for tensors of any framework.

Every member of the group must make the same calls in the same order. Each function takes:

    endpoint   by default the process's own, as `rdma_transport.init()` gives it
    group      the names or ranks of those who take part, by default all; they count in rank order
    timeout    seconds for the whole call; by default the endpoint's setting, for each wait in it

These block. A `Group` starts calls that go on in the background.
"""

from rdma_transport._core import (
    Call,
    Group,
    all_gather,
    all_reduce,
    all_to_all,
    barrier,
    broadcast,
    reduce,
    reduce_scatter,
)

__all__ = [
    "Call",
    "Group",
    "all_gather",
    "all_reduce",
    "all_to_all",
    "barrier",
    "broadcast",
    "reduce",
    "reduce_scatter",
]
