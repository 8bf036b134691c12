"""Verbs under a small `ulimit -l`. Both ends are in one process, so they share the limit."""

import contextlib
import ctypes
import logging
import logging.handlers
import resource

import numpy as np
import pytest

import rdma_transport as rt
from support import SLOWNESS, assert_same, loopback_cluster, pattern

pytestmark = pytest.mark.verbs

LARGE = 2 << 20
CAP_IPC_LOCK = 14
CAPABILITY_VERSION = 0x20080522


def limit_locking(size):
    """Root too, which is otherwise exempt. Threads started later inherit this."""
    resource.setrlimit(resource.RLIMIT_MEMLOCK, (size, size))
    header, sets = (ctypes.c_uint32 * 2)(CAPABILITY_VERSION), (ctypes.c_uint32 * 6)()
    libc = ctypes.CDLL(None)
    assert libc.capget(header, sets) == 0
    sets[0] &= ~(1 << CAP_IPC_LOCK)
    assert libc.capset(header, sets) == 0


@contextlib.contextmanager
def limited(memlock, size=2):
    """Yields the members, and a list of the records that they log."""
    limit_locking(memlock)
    warnings = logging.handlers.BufferingHandler(capacity=1000)
    logging.getLogger("rdma_transport").addHandler(warnings)
    cluster = loopback_cluster(size)
    settings = {"transport": "verbs", "timeout": 20 * SLOWNESS, "peer_timeout": 30 * SLOWNESS}
    with contextlib.ExitStack() as stack:
        members = [rt.Endpoint(cluster, rank=rank, **settings) for rank in range(size)]
        for member in members:
            stack.callback(member.close, 0)
        yield members, warnings.buffer


def staged(a, b):
    return [it.stats()["peers"][peer.name]["bytes_staged"] for it, peer in ((a, b), (b, a))]


def send_large_tensors(parent, memlock):
    sent = pattern(LARGE)
    with limited(memlock) as ((a, b), records):
        for out in (np.zeros_like(sent), None, None):
            transfer = a.isend("w", sent)
            assert_same(b.recv("w", out=out), sent)
            transfer.wait()
            del transfer
        copied = staged(a, b)
    return copied, [record.getMessage() for record in records]


# The receiver registers first. If it cannot, the sender has no reason to.
@pytest.mark.parametrize(
    ("memlock", "copies", "who"),
    [(LARGE // 2, [3, 3], "worker:1"), (2 * LARGE, [3, 0], "worker:0")],
    ids=["room for neither end", "room for one end"],
)
def test_tensors_that_do_not_fit_are_copied_which_is_logged_once(remote, memlock, copies, who):
    copied, [warning] = remote(send_large_tensors, memlock).hear(60)
    assert copied == [count * LARGE for count in copies]
    assert warning.startswith(who)
    assert f"{LARGE} bytes could not be registered" in warning
    assert "'ulimit -l'" in warning


def send_many_sizes(parent):
    with limited(8 << 20) as ((a, b), records):
        # From 1 MiB, an array is worth registering on any device.
        for size in range(1024 << 10, 2560 << 10, 144 << 10):
            transfer = a.isend(f"w{size}", pattern(size))
            assert_same(b.recv(f"w{size}"), pattern(size))
            transfer.wait()
            del transfer
        return staged(a, b), len(records)


def test_idle_pool_buffers_give_way_so_that_nothing_is_copied(remote):
    assert remote(send_many_sizes).hear(60) == ([0, 0], 0)


def link_after_hoarding(parent):
    with limited(4 << 20, size=3) as ((a, b, c), records):
        hoard = []
        for seed in range(80):
            a.send("w", pattern(64 << 10, seed), b.name)
            hoard.append(b.recv("w"))
        a.send("late", 7, c.name)
        return int(c.recv("late")), "could not be registered" in records[0].getMessage()


def test_tensors_that_the_program_holds_leave_room_for_another_link(remote):
    assert remote(link_after_hoarding).hear(60) == (7, True)


def link_many(parent):
    with limited(8 << 20, size=13) as ((server, *clients), _):
        for client in clients:
            client.send("hello", client.rank, server.name)
        return [int(server.recv("hello", client.name)) for client in clients]


def test_two_dozen_queue_pairs_fit_in_the_usual_limit(remote):
    assert remote(link_many).hear(60) == list(range(1, 13))


def link_without_room(parent, memlock):
    with limited(memlock) as ((a, _), _), pytest.raises(rt.ConfigError) as error:
        a.recv("w", 1)
    return str(error.value)


@pytest.mark.parametrize("memlock", [0, 64 << 10])
def test_limit_too_small_for_a_link_is_named(remote, memlock):
    assert "is 'ulimit -l' too small?" in remote(link_without_room, memlock).hear(60)
