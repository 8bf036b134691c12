"""The backend as one half of a pair such as "cpu:rdma,cuda:nccl"."""

import datetime
from typing import Any

import torch

from rdma_transport.torch._collectives import Collectives
from rdma_transport.torch._communicator import Communicator, Membership
from rdma_transport.torch._dynamo import untraced

TorchBackend: Any = torch._C._distributed_c10d.Backend


def can_be_half() -> bool:
    """Whether Python can derive a backend from torch's, which came with its `split` in 2.14."""
    return hasattr(TorchBackend, "split")


@untraced
class Backend(Collectives, TorchBackend):  # type: ignore[misc]
    """With `device_id=`, torch makes a DeviceMesh's groups by splitting both halves."""

    def __init__(self, membership: Membership) -> None:
        TorchBackend.__init__(self, membership.position, len(membership.ranks))
        Communicator.__init__(self, membership)

    allreduce_sparse = Collectives.allreduce

    @property
    def options(self) -> Any:
        return TorchBackend.Options("rdma", datetime.timedelta(seconds=self._timeout))

    @property
    def supports_splitting(self) -> bool:
        return True

    def split(self, store: Any, ranks: list[int], opts: Any) -> "Backend | None":
        if self._members.position not in ranks:
            return None
        members, timeout = [self._ranks[rank] for rank in ranks], opts._timeout.total_seconds()
        return Backend(Membership(self._links, members, opts.group_name, timeout, False))

    def eager_connect_single_device(self, device: Any) -> None:
        """The links exist already, and belong to no device."""

    def perform_nocolor_split(self, device: Any) -> None:
        """Ranks outside a subgroup have no part in making it."""
