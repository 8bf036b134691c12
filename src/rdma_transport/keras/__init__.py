"""Trains a Keras model on several processes, by averaging their gradients."""

from rdma_transport.keras import _backend

_backend.check()

from rdma_transport.keras._callback import Synchronize  # noqa: E402
from rdma_transport.keras._optimizer import DistributedOptimizer  # noqa: E402

__all__ = ["DistributedOptimizer", "Synchronize"]
