"""Collectives and transfers as TensorFlow ops. Importing this adds the protocol "grpc+verbs"."""

import sys

from rdma_transport.tensorflow import _on_demand
from rdma_transport.tensorflow._collectives import all_reduce, broadcast_variables
from rdma_transport.tensorflow._ops import recv, send
from rdma_transport.tensorflow._servers import stats

__all__ = ["all_reduce", "broadcast_variables", "recv", "send", "stats"]


def _is_the_command() -> bool:
    """`python -m` imports this package before the command can read its arguments."""
    return sys.argv[:1] == ["-m"] and sys.orig_argv[-len(sys.argv)] in (__name__, f"-m{__name__}")


if not _is_the_command():
    _on_demand.register()
