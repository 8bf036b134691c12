"""Importing this gives TensorFlow the protocol "grpc+verbs". The first import compiles it."""

import sys

from rdma_transport.tensorflow import _servers
from rdma_transport.tensorflow._ops import recv, send
from rdma_transport.tensorflow._servers import stats

__all__ = ["recv", "send", "stats"]


def _is_the_command() -> bool:
    """`python -m` imports this package before the command can read its arguments."""
    return sys.argv[:1] == ["-m"] and sys.orig_argv[-len(sys.argv)] in (__name__, f"-m{__name__}")


if not _is_the_command():
    _servers.register()
