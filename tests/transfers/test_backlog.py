"""A sender that is far ahead keeps what the receiver has no credits for."""

from concurrent.futures import ThreadPoolExecutor

import pytest

import rdma_transport as rt
from support import assert_same, eventually, loopback_cluster, pattern
from support.traffic import LARGE, SMALL, assert_idle, flush, received

# Long keys use up the credits in few messages.
KEY = "k" * 7000
MOST_KEPT = (16 << 20) // (len(KEY) + 1024)
COUNT = MOST_KEPT + 200


def send_backlog(sender, receiver):
    for step in range(COUNT):
        sender.send(KEY, step, receiver.name, step=step)
    flush(sender, receiver)


def headers(endpoint):
    return received(endpoint, "BUFFER_REQUEST", "TENSOR_WRITE")


def test_a_backlog_stays_at_the_sender_and_holds_up_no_other_key(pair):
    early = pair.b.irecv("early", 0)
    send_backlog(pair.a, pair.b)
    assert headers(pair.b) < MOST_KEPT
    sizes = [SMALL, LARGE, SMALL]
    for seed, size in enumerate(sizes):
        pair.a.send("w", pattern(size, seed))
    pair.a.send("early", 1)
    assert early.wait() == 1
    for seed, size in enumerate(sizes):
        assert_same(pair.b.recv("w", 0 if seed else None), pattern(size, seed))
    for step in reversed(range(COUNT)):
        assert pair.b.recv(KEY, step=step) == step
    assert_idle(pair.a, pair.b)


def test_a_member_that_closes_delivers_its_backlog_in_order(pair):
    for value in range(COUNT):
        pair.a.send(KEY, value)
    with ThreadPoolExecutor(1) as thread:
        closed = thread.submit(pair.a.close)
        for source in (0, None):
            with pytest.raises(rt.PeerLostError):
                pair.b.recv("never sent", source)
        assert [pair.b.recv(KEY) for _ in range(COUNT)] == list(range(COUNT))
        closed.result()


def test_what_a_predecessor_left_counts_against_its_successor(endpoint, link):
    cluster = loopback_cluster()
    receiver = endpoint(cluster, rank=1, transport=link)
    for _ in range(2):
        sender = endpoint(cluster, rank=0, transport=link)
        sender.send("link", 0)
        eventually(lambda: receiver.alive)
        send_backlog(sender, receiver)
        assert headers(receiver) < MOST_KEPT
        sender.close(0)
        eventually(lambda: not receiver.alive)
    assert receiver.recv(KEY, 0, step=0) == 0


def test_a_time_out_does_not_blame_the_steps_of_a_sender_that_is_far_ahead(pair):
    send_backlog(pair.a, pair.b)
    with pytest.raises(rt.TransferTimeoutError, match="worker:0 is so far ahead"):
        pair.b.recv(KEY, 0, step=10 * COUNT, timeout=0)
