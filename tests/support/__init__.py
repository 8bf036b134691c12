"""What the tests share: clusters on loopback, other processes, and patience."""

from support.clusters import Pair, assert_same, free_ports, loopback_cluster, pattern
from support.patience import SLOWNESS, eventually
from support.processes import Remote

__all__ = [
    "SLOWNESS",
    "Pair",
    "Remote",
    "assert_same",
    "eventually",
    "free_ports",
    "loopback_cluster",
    "pattern",
]
