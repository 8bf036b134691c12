"""The backend as a whole process group, which torch calls without going through its dispatcher."""

from typing import Any

import torch
import torch.distributed as dist

from rdma_transport.torch._collectives import Collectives
from rdma_transport.torch._communicator import Communicator, Membership
from rdma_transport.torch._dynamo import untraced

_DEVICE_TYPES = ("cpu", "cuda")


@untraced
class ProcessGroup(Collectives, dist.ProcessGroup):  # type: ignore[misc]
    """torch keeps a group's name and devices in its backends, so this one answers for them."""

    # Subgroups come from `new_group`, which costs no communication here.
    supports_splitting = False
    supports_coalescing = False
    supports_shrinking = False
    supports_time_estimate = False

    def __init__(self, membership: Membership, store: Any) -> None:
        dist.ProcessGroup.__init__(self, membership.position, len(membership.ranks))
        self._store = store
        self._description = ""
        Communicator.__init__(self, membership)

    @property
    def _device_types(self) -> list[Any]:
        return [torch.device(it) for it in _DEVICE_TYPES]

    def get_backend(self, device: Any) -> "ProcessGroup":
        if (kind := torch.device(device).type) not in _DEVICE_TYPES:
            raise RuntimeError(f"the rdma backend serves cpu and cuda devices, not {kind}")
        return self

    _get_backend = get_backend

    def getGroupName(self) -> str:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description

    def get_group_store(self) -> Any:
        return self._store
