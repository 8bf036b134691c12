"""Each of shm's paths, under the conditions in which a real job takes it."""

import ctypes
import json
import os

import numpy as np
import pytest
from remote_process import LARGE

import rdma_transport as rt
from support import assert_same, loopback_cluster, pattern

CPUS = sorted(os.sched_getaffinity(0))
HUGE = 16 << 20


def reads_are_refused():
    return ctypes.CDLL(None).process_vm_readv(os.getpid(), None, 0, None, 0, 0) != 0


def make_on(cpu, make):
    """An endpoint reads the CPU mask of the thread that opens it."""
    os.sched_setaffinity(0, {CPUS[cpu]})
    try:
        return make()
    finally:
        os.sched_setaffinity(0, CPUS)


@pytest.mark.parametrize(
    ("cpus", "allocate", "size", "path"),
    [
        ((0, 1), np.empty, LARGE, "stream"),
        ((0, 1), np.empty, HUGE, "read"),
        ((0, 0), np.empty, LARGE, "read"),
        ((0, 1), rt.empty, LARGE, "map"),
    ],
)
@pytest.mark.slow
def test_the_path_follows_from_cores_size_and_memory(
    endpoint, tmp_path, cpus, allocate, size, path
):
    if len(CPUS) < 2:
        pytest.skip("needs two CPUs")
    cluster = loopback_cluster()
    a, b = (
        make_on(cpu, lambda rank=rank: endpoint(cluster, rank=rank, trace=tmp_path))
        for rank, cpu in enumerate(cpus)
    )
    tensor = allocate(size, np.uint8)
    tensor[:] = pattern(size)
    assert_same(rt.wait_all([a.isend("w", tensor), b.irecv("w")])[1], tensor)
    a.close()
    events = json.loads(next(tmp_path.glob("worker-0.*.json")).read_text())
    taken = [it["args"]["path"] for it in events if it["name"] == "TENSOR_WRITE"]
    assert taken == ["stream" if path == "read" and reads_are_refused() else path]
