"""The entry point that every `import torch` loads, and that registers the backend "rdma".

It is outside the package, so that torch neither waits for that import nor fails with it.
"""

import contextlib
from typing import Any


def _create(options: Any, _: object) -> Any:
    from rdma_transport.torch._create import create

    return create(options)


def register() -> None:
    import torch.distributed as dist

    if dist.is_available():
        dist.Backend.register_backend("rdma", _create, extended_api=True, devices=["cpu", "cuda"])


def autoload() -> None:
    """An error here would fail `import torch`. `import rdma_transport.torch` shows it."""
    with contextlib.suppress(Exception):
        register()
