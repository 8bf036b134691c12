"""as_in_a_container.py, and what the shm link does under it."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

TESTS = Path(__file__).parents[1]

PROGRAM = """
import shutil, sys
import rdma_transport as rt
from support import assert_same, loopback_cluster, pattern

SIZE = 16 << 20
cluster = loopback_cluster()
a, b = (rt.Endpoint(cluster, rank=rank, timeout=20) for rank in (0, 1))
shareable = rt.empty(SIZE, "uint8")
shareable[:] = pattern(SIZE)
print(shutil.disk_usage("/dev/shm").total)
for tensor in (shareable, pattern(SIZE)):
    assert_same(rt.wait_all([a.isend("w", tensor), b.irecv("w")])[1], pattern(SIZE))
    stats = a.stats()["peers"][b.name]
    print(stats["transport"], stats["bytes_staged"] // SIZE)
sys.exit(7)
"""


@pytest.mark.slow
def test_only_ordinary_memory_is_copied_twice_and_that_is_said_once():
    mounts = Path("/proc/self/mounts").read_text()
    done = subprocess.run(
        [sys.executable, TESTS / "failure/as_in_a_container.py", sys.executable, "-c", PROGRAM],
        env=os.environ | {"PYTHONPATH": str(TESTS)},
        capture_output=True,
        text=True,
        timeout=60,
    )
    assert done.returncode == 7, done.stderr
    assert done.stdout.splitlines() == [str(1 << 20), "shm 0", "shm 1"]
    (warning,) = done.stderr.splitlines()
    assert "copied twice" in warning
    assert Path("/proc/self/mounts").read_text() == mounts
