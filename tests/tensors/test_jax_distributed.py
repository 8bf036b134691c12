import sys

import pytest

from support.namespaces import Site, output_of

pytestmark = [pytest.mark.framework, pytest.mark.slow]

PROGRAM = """
import sys, jax, numpy as np, rdma_transport as rt
rank = int(sys.argv[1])
jax.distributed.initialize("127.0.0.1:7000", 2, rank, cluster_detection_method="deactivate")
with rt.Endpoint({"worker": ["127.0.0.1:7001", "127.0.0.1:7002"]}, rank=rank) as me:
    me.send("w", np.full(2, rank + 1, np.int32))
    got = me.recv("w", framework="jax")
print("on process", got.device.process_index, flush=True)
print("got", got.tolist())
"""


def test_each_process_gets_results_on_its_own_device(tmp_path):
    """JAX's coordinator listens on every interface, so it gets a host with loopback alone."""
    with Site(tmp_path) as site:
        host = site.host("node1")
        host.resolve("node1", "127.0.0.1")
        processes = [host.start(sys.executable, "-c", PROGRAM, str(rank)) for rank in range(2)]
        for rank, (status, printed) in enumerate([output_of(it, 100) for it in processes]):
            assert status == 0, printed
            assert f"on process {rank}\ngot {[2 - rank] * 2}" in printed
