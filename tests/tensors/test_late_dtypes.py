"""ml_dtypes is slow to import, so a process does that only when it meets one of its types."""

import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest

from support import loopback_cluster

ECHO = """
import sys
import rdma_transport as rt
with rt.Endpoint({cluster}, rank=1, timeout=30) as me:
    me.send("w", me.recv("w"))
    assert "ml_dtypes" not in sys.modules
    me.send("w", me.recv("w"))
"""


@pytest.mark.slow
def test_a_type_arrives_in_a_process_that_has_never_heard_of_it(endpoint):
    cluster = loopback_cluster()
    me = endpoint(cluster, rank=0)
    with subprocess.Popen([sys.executable, "-c", ECHO.format(cluster=cluster)]) as echo:
        for dtype in (np.float32, ml_dtypes.bfloat16):
            me.send("w", np.arange(3).astype(dtype))
            echoed = me.recv("w")
            assert (echoed.dtype, echoed.tolist()) == (dtype, [0, 1, 2])
    assert echo.returncode == 0


@pytest.mark.slow
def test_empty_knows_a_type_by_name():
    program = "import rdma_transport as rt; print(rt.empty(2, 'bfloat16').dtype)"
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "bfloat16\n"
