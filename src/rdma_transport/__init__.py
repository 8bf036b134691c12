"""Moves tensors between processes over RDMA verbs, shared memory and TCP."""

from rdma_transport._core import (
    CompletionQueue,
    Publication,
    Scope,
    Transfer,
    Tree,
    totals,
    wait_any,
)
from rdma_transport._default import (
    abort,
    connect,
    disconnect,
    fetch,
    guests,
    ifetch,
    init,
    irecv,
    isend,
    listen,
    publish,
    recv,
    scope,
    send,
    shutdown,
    stats,
)
from rdma_transport._endpoint import Endpoint, endpoints
from rdma_transport._errors import (
    ConfigError,
    PeerLostError,
    StepAbortedError,
    TensorMismatchError,
    TransferCancelledError,
    TransferTimeoutError,
    TransportError,
)
from rdma_transport._keys import Key
from rdma_transport._memory import Registration, empty, register
from rdma_transport._rows import Rows
from rdma_transport._shards import Shard
from rdma_transport._tensors import DEAD
from rdma_transport._wait_all import wait_all

__version__ = "0.1.0"

__all__ = [
    "DEAD",
    "CompletionQueue",
    "ConfigError",
    "Endpoint",
    "Key",
    "PeerLostError",
    "Publication",
    "Registration",
    "Rows",
    "Scope",
    "Shard",
    "StepAbortedError",
    "TensorMismatchError",
    "Transfer",
    "TransferCancelledError",
    "TransferTimeoutError",
    "TransportError",
    "Tree",
    "abort",
    "connect",
    "disconnect",
    "empty",
    "endpoints",
    "fetch",
    "guests",
    "ifetch",
    "init",
    "irecv",
    "isend",
    "listen",
    "publish",
    "recv",
    "register",
    "scope",
    "send",
    "shutdown",
    "stats",
    "totals",
    "wait_all",
    "wait_any",
]

# Tracebacks and pickles then use the names that will last.
for _public in (
    Endpoint,
    Key,
    Registration,
    Rows,
    Shard,
    TransportError,
    *TransportError.__subclasses__(),
):
    if _public.__name__ in __all__:
        _public.__module__ = __name__
