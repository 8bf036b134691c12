"""Each of shm's paths, under the conditions in which a real job takes it."""

import json
import os

import numpy as np
import pytest
from remote_process import LARGE

import rdma_transport as rt
from rdma_transport import collectives
from support import assert_same, loopback_cluster, pattern
from support.traffic import reads_are_refused

CPUS = sorted(os.sched_getaffinity(0))
HUGE = 16 << 20


def make_on(cpu, make):
    """An endpoint reads the CPU mask of the thread that opens it."""
    os.sched_setaffinity(0, {CPUS[cpu]})
    try:
        return make()
    finally:
        os.sched_setaffinity(0, CPUS)


@pytest.fixture
def open_on(endpoint, tmp_path):
    if len(CPUS) < 2:
        pytest.skip("needs two CPUs")
    cluster = loopback_cluster()
    return lambda cpus: [
        make_on(cpu, lambda rank=rank: endpoint(cluster, rank=rank, trace=tmp_path))
        for rank, cpu in enumerate(cpus)
    ]


def paths_of_large_writes(trace):
    events = json.loads(next(trace.glob("worker-0.*.json")).read_text())
    writes = [it["args"] for it in events if it["name"] == "TENSOR_WRITE"]
    return [it["path"] for it in writes if it["bytes"] > 64 << 10]


def as_allowed(path):
    return "stream" if path == "read" and reads_are_refused() else path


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
def test_the_path_follows_from_cores_size_and_memory(open_on, tmp_path, cpus, allocate, size, path):
    a, b = open_on(cpus)
    tensor = allocate(size, np.uint8)
    tensor[:] = pattern(size)
    assert_same(rt.wait_all([a.isend("w", tensor), b.irecv("w")])[1], tensor)
    a.close()
    assert paths_of_large_writes(tmp_path) == [as_allowed(path)]


@pytest.mark.parametrize(("size", "path"), [(1 << 20, "stream"), (4 << 20, "read")])
@pytest.mark.slow
def test_the_segments_of_a_large_collective_are_read(open_on, tmp_path, size, path):
    both, tensors = open_on((0, 1)), [pattern(size), pattern(size)]
    calls = [collectives.Group(it, name="g").call() for it in both]
    for call, tensor in zip(calls, tensors, strict=True):
        with call:
            call.all_reduce(tensor)
    for call, tensor in zip(calls, tensors, strict=True):
        call.wait()
        assert_same(tensor, 2 * pattern(size))
    both[0].close()
    assert set(paths_of_large_writes(tmp_path)) == {as_allowed(path)}
