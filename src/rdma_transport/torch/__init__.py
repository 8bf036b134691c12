"""The `torch.distributed` backend named "rdma". Importing this, or torch itself, registers it."""

import _rdma_transport_torch

__all__: list[str] = []

_rdma_transport_torch.register()
