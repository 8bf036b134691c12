"""Links two members of this process as if they were on two hosts, and prints what came of it.

Usage: two_members.py SYSFS_ROOT SETTINGS_AS_JSON
"""

import json
import logging
import sys
from pathlib import Path

sys.path.append(str(Path(__file__).resolve().parents[1]))

import rdma_transport as rt
from rdma_transport._cluster import cards, control, handshake, rdma, topology
from rdma_transport._cluster.local_ranks import LocalRank
from support import assert_same, loopback_cluster, pattern

SIZES = (100, 100_000, 20 << 20)


def main(root, settings):
    topology.ROOT, rdma.SYSFS = root, root / "sys/class/infiniband"
    control.BootstrapSocket.same_host = property(lambda _: False, lambda *_: None)
    # Without shm, as between hosts.
    handshake.TRANSPORTS = ("verbs", "ofi", "tcp")
    # Each has all the cards to itself.
    choose = cards.Chooser.__init__
    cards.Chooser.__init__ = lambda self, settings, _: choose(self, settings, LocalRank(0, 1))
    warnings = []
    rt_logger = logging.getLogger("rdma_transport")
    rt_logger.addFilter(lambda record: warnings.append(record.getMessage()))
    cluster = loopback_cluster()
    a, b = (rt.Endpoint(cluster, rank=rank, timeout=60, **settings) for rank in range(2))
    for size in SIZES:
        sent = a.isend("w", pattern(size))
        assert_same(b.recv("w"), pattern(size))
        sent.wait()
    loaded = "libfabric" in Path("/proc/self/maps").read_text()
    peer = a.stats()["peers"][b.name]
    print(json.dumps({"peer": peer, "warnings": list(warnings), "loaded": loaded}))
    a.close()
    b.close()


if __name__ == "__main__":
    main(Path(sys.argv[1]), json.loads(sys.argv[2]))
