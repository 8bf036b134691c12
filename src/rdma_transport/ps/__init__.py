"""A parameter server. docs/ps.md is its manual."""

from typing import TYPE_CHECKING, Any

from rdma_transport.ps._checkpoint_file import CheckpointError
from rdma_transport.ps._checkpoints import load_checkpoint
from rdma_transport.ps._cli import main as main
from rdma_transport.ps._optimizers import SGD, Adagrad, Adam, AdamW, Optimizer
from rdma_transport.ps._server import Server
from rdma_transport.ps._sparse import Sparse, Table
from rdma_transport.ps._torch import TorchWorker
from rdma_transport.ps._worker import Worker

if TYPE_CHECKING:
    from rdma_transport.ps._torch_embedding import TorchEmbedding as TorchEmbedding

__all__ = [
    "SGD",
    "Adagrad",
    "Adam",
    "AdamW",
    "CheckpointError",
    "Optimizer",
    "Server",
    "Sparse",
    "Table",
    "TorchWorker",
    "Worker",
    "load_checkpoint",
]

# Tracebacks and pickles then use the names that will last.
for _public in __all__:
    globals()[_public].__module__ = __name__


def __getattr__(name: str) -> Any:
    """TorchEmbedding imports torch, so it is loaded only when it is asked for."""
    if name != "TorchEmbedding":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from rdma_transport.ps._torch_embedding import TorchEmbedding

    TorchEmbedding.__module__ = __name__
    return TorchEmbedding
