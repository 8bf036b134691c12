"""Many results and `rt.empty` arrays take few mappings, and freed ones take no memory."""

import os
import resource
import traceback
from pathlib import Path

import numpy as np
import pytest
from pages import heap_bytes, status_bytes

import rdma_transport as rt
from support import SLOWNESS, assert_same, loopback_cluster, pattern

COUNT = 20_000 // SLOWNESS
SIZE = 3 * resource.getpagesize()
FEW = 100


def mappings():
    return len(Path("/proc/self/maps").read_text().splitlines())


def shared_arrays(numbers):
    arrays = [rt.empty(SIZE // 8, np.int64) for _ in numbers]
    for number, array in zip(numbers, arrays, strict=True):
        array[:] = number
    return arrays


def results(numbers):
    with rt.Endpoint() as me:
        return [
            rt.wait_all([me.irecv("w", 0), me.isend("w", np.full(SIZE // 8, number), 0)])[0]
            for number in numbers
        ]


def check(arrays, numbers):
    assert [(it.min(), it.max()) for it in arrays] == [(it, it) for it in numbers]


def empty_the_pool():
    rt.Endpoint().close()


def keep_every_second(_, make):
    def resident():
        empty_the_pool()
        return (status_bytes("RssAnon") + heap_bytes()) / (COUNT * SIZE)

    # The C library keeps the stacks and arenas of an endpoint's threads mapped.
    make(range(1))
    empty_the_pool()
    before = mappings()
    arrays = make(range(COUNT))
    full = resident()
    del arrays[::2]
    assert 0.45 < full - resident() < 0.55
    assert mappings() - before < FEW

    more = make(range(COUNT, COUNT + COUNT // 2))
    assert mappings() - before < FEW
    check(arrays + more, [*range(1, COUNT, 2), *range(COUNT, COUNT + COUNT // 2)])
    del arrays, more
    assert full - resident() > 0.95
    assert mappings() - before < FEW // 5


@pytest.mark.parametrize("make", [results, shared_arrays])
def test_keeping_every_second_array_takes_few_mappings_and_half_the_memory(remote, make):
    remote(keep_every_second, make).hear()


def in_a_child(function, *arguments):
    if not (child := os.fork()):
        try:
            function(*arguments)
            os._exit(0)
        except BaseException:
            traceback.print_exc()
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0, "see the child's stderr"


def fork_with_many(_, make):
    def child():
        del arrays[::2]
        empty_the_pool()
        own = make(range(-COUNT // 4, 0))
        assert mappings() - before < 2 * FEW
        check(own + arrays, [*range(-COUNT // 4, 0), *range(1, COUNT, 2)])
        for array in arrays:
            array[:] = -1
        in_a_child(check, arrays, [-1] * len(arrays))

    before = mappings()
    arrays = make(range(COUNT))
    in_a_child(child)
    check(arrays, range(COUNT))


@pytest.mark.parametrize("make", [results, shared_arrays])
def test_a_forked_child_frees_and_makes_many_arrays_without_touching_its_parents(remote, make):
    remote(fork_with_many, make).hear()


def keep_one_in_ten(_):
    before = mappings()
    kept = [shared_arrays(range(number, number + 10))[0] for number in range(0, COUNT, 10)]
    check(kept, range(0, COUNT, 10))
    return mappings() - before, heap_bytes() / SIZE


def test_arrays_that_are_kept_among_short_lived_ones_share_mappings(remote):
    grown, in_memory = remote(keep_one_in_ten).hear()
    assert grown < 2 * FEW
    assert in_memory == COUNT // 10


def send_shared_arrays(parent, cluster):
    with rt.Endpoint(cluster, rank=0, transport="shm") as me:
        arrays = [rt.empty(70_000, np.uint8) for _ in range(COUNT // 10)]
        for seed, array in enumerate(arrays):
            array[:] = pattern(70_000, seed)
            me.isend("w", array).wait()
        parent.hear()


def test_a_peer_reads_many_shared_arrays_through_few_mappings(endpoint, remote):
    cluster = loopback_cluster()
    me = endpoint(cluster, rank=1, transport="shm")
    sender = remote(send_shared_arrays, cluster)
    before = mappings()
    for seed in range(COUNT // 10):
        assert_same(me.recv("w"), pattern(70_000, seed))
    assert mappings() - before < FEW
    assert me.stats()["peers"]["worker:0"]["bytes_staged"] == 0
    sender.say()


def allocate_beside_idle_blocks(_, shared):
    def receive(size):
        me.isend(f"w{size}", np.broadcast_to(np.uint8(7), size), 0)
        return me.recv(f"w{size}", 0)

    with rt.Endpoint() as me:
        receive(64 << 20)
        limit = status_bytes("VmSize") + (24 << 20)
        resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
        return (rt.empty(48 << 20, np.uint8) if shared else receive(48 << 20)).size


@pytest.mark.parametrize("shared", [False, True], ids=["a result", "rt.empty"])
def test_idle_blocks_give_way_when_memory_is_short(remote, shared):
    assert remote(allocate_beside_idle_blocks, shared).hear() == 48 << 20
