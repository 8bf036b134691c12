"""Calls in quick succession share system calls, and long copies share cores."""

import os
import sys
import threading
import time

import numpy as np
import pytest

import rdma_transport as rt
from support import SLOWNESS, assert_same, eventually, loopback_cluster, pattern
from support.traffic import flush

# Neither a multiple of a batch nor few enough to go at once.
COUNT = 43


def test_the_tail_of_a_burst_goes_though_the_sender_never_waits(pair):
    tensors = [pattern(100, seed) for seed in range(COUNT)]
    sends = [pair.a.isend("w", tensor) for tensor in tensors]
    for tensor in tensors:
        assert_same(pair.b.recv("w"), tensor)
    eventually(lambda: not pair.a.stats()["pending"])
    assert rt.wait_all(sends) == [None] * COUNT


def _burst_and_vanish(parent, cluster, link):
    me = rt.Endpoint(cluster, rank=0, transport=link)
    me.recv("go")
    rt.wait_all([me.isend("w", step, step=step) for step in range(COUNT)])
    if link == "verbs":
        # A card sends nothing more for a process that has gone.
        time.sleep(SLOWNESS)
    os._exit(0)


def test_a_burst_that_has_ended_has_left_the_process(endpoint, remote, link):
    cluster = loopback_cluster()
    me = endpoint(cluster, rank=1, transport=link)
    receives = [me.irecv("w", 0, step=step) for step in range(COUNT)]
    remote(_burst_and_vanish, cluster, link)
    me.send("go", 0)
    assert rt.wait_all(receives) == list(range(COUNT))


def test_a_burst_of_an_aborted_step_fails_whole(pair):
    pair.a.abort(3, "no")
    sends = [pair.a.isend("w", 1, step=3) for _ in range(COUNT)]
    for send in sends:
        with pytest.raises(rt.StepAbortedError):
            send.wait()


def test_close_delivers_a_burst_that_was_dropped(pair):
    for number in range(COUNT):
        pair.a.isend("w", number)
    pair.a.close()
    assert [pair.b.recv("w") for _ in range(COUNT)] == list(range(COUNT))


def test_a_waiting_call_lets_go_of_the_gil_unasked(pair):
    before = sys.getswitchinterval()
    sys.setswitchinterval(1000)
    try:
        sender = threading.Timer(0.01, pair.a.send, ("w", 7))
        sender.start()
        assert pair.b.recv("w") == 7
        sender.join()
    finally:
        sys.setswitchinterval(before)


@pytest.mark.parametrize("link", ["shm", "tcp"])
@pytest.mark.parametrize("make", [np.empty, rt.empty])
def test_a_long_unaligned_copy_is_exact(pair, make):
    size = (25 << 20) + 77
    source = make(size + 5, np.uint8)[5:]
    source[:] = pattern(size)
    fenced = np.zeros(size + 6, np.uint8)
    rt.wait_all([pair.b.irecv("w", 0, out=fenced[3:-3]), pair.a.isend("w", source)])
    assert_same(fenced[3:-3], source)
    assert not fenced[:3].any()
    assert not fenced[-3:].any()


@pytest.mark.parametrize("link", ["shm", "tcp"])
@pytest.mark.parametrize("make", [np.empty, rt.empty])
def test_a_long_burst_of_unaligned_copies_is_exact(pair, make):
    """The first ones pass by the caches, and the last go through them."""
    count, size = 40, (1 << 20) + 77
    # A strided source is streamed even between two endpoints of one process.
    step = 2 if make is np.empty else 1
    sources = make((count, size * step), np.uint8)[:, ::step]
    sources[:] = pattern(count * size).reshape(count, size)
    fenced = np.zeros((count, size + 6), np.uint8)
    receives = [pair.b.irecv(f"w{row}", 0, out=fenced[row, 3:-3]) for row in range(count)]
    flush(pair.b, pair.a)
    rt.wait_all([pair.a.isend(f"w{row}", sources[row]) for row in range(count)] + receives)
    assert_same(fenced[:, 3:-3], sources)
    assert not fenced[:, :3].any()
    assert not fenced[:, -3:].any()
