"""A parameter server. docs/ps.md is its manual."""

from rdma_transport.ps._checkpoint_file import CheckpointError
from rdma_transport.ps._checkpoints import load_checkpoint
from rdma_transport.ps._cli import main as main
from rdma_transport.ps._optimizers import SGD, Adam, Optimizer
from rdma_transport.ps._server import Server
from rdma_transport.ps._torch import TorchWorker
from rdma_transport.ps._worker import Worker

__all__ = [
    "SGD",
    "Adam",
    "CheckpointError",
    "Optimizer",
    "Server",
    "TorchWorker",
    "Worker",
    "load_checkpoint",
]

# Tracebacks and pickles then use the names that will last.
for _public in __all__:
    globals()[_public].__module__ = __name__
