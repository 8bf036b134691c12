"""The `torch.distributed` backend named "rdma". Importing this, or torch itself, registers it."""

from typing import Any

__all__: list[str] = []


def _create(options: Any, _: object) -> Any:
    from rdma_transport.torch._process_group import ProcessGroup

    return ProcessGroup(options)


def _register() -> None:
    """torch calls this through its entry point, perhaps from inside the import just below."""
    import torch.distributed as dist

    if dist.is_available():
        dist.Backend.register_backend("rdma", _create, extended_api=True, devices=["cpu", "cuda"])


_register()
