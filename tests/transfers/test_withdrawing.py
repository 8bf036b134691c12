"""Time-outs, cancel and Ctrl-C."""

import contextlib
import math
import os
import signal
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest

import rdma_transport as rt
from support import SLOWNESS, assert_same, eventually, loopback_cluster, pattern
from support.traffic import LARGE, SMALL, assert_idle, both_sizes, flush, offer, pending


@both_sizes
def test_the_tensor_of_a_timed_out_recv_goes_to_the_next(pair, size):
    out = np.zeros(size, np.uint8)
    for seed, options in enumerate([{}, {"src": 0}, {"src": 0, "out": out}]):
        with pytest.raises(rt.TransferTimeoutError):
            pair.b.recv("w", timeout=0.01, **options)
        assert pending(pair.b) == []
        pair.a.send("w", pattern(size, seed))
        assert_same(pair.b.recv("w"), pattern(size, seed))
    assert not out.any()


def test_a_timeout_of_zero_takes_what_has_arrived(pair):
    with pytest.raises(rt.TransferTimeoutError):
        pair.b.recv("w", timeout=0)
    pair.a.send("w", 1, timeout=math.inf)
    flush(pair.a, pair.b)
    assert pair.b.recv("w", timeout=0) == 1


def test_a_wait_that_times_out_leaves_its_transfer_pending(pair):
    send, receive = pair.a.isend("x", pattern(LARGE)), pair.b.irecv("y")
    for transfer in (send, receive):
        with pytest.raises(rt.TransferTimeoutError):
            transfer.wait(0.01)
        assert (transfer.done(), transfer.exception()) == (False, None)
    pair.a.send("y", 1)
    assert_same(pair.b.recv("x"), pattern(LARGE))
    assert rt.wait_all([send, receive]) == [None, 1]


def test_the_endpoints_timeout_serves_calls_that_give_none(members):
    _, b = members(timeout=0.02)
    for call in (
        lambda: b.recv("w"),
        lambda: b.scope("s").irecv("w").wait(),
        lambda: rt.wait_all([b.irecv("w")]),
        lambda: rt.wait_any([b.irecv("w")]),
    ):
        with pytest.raises(rt.TransferTimeoutError, match=r"after 0\.02 s"):
            call()


@both_sizes
@pytest.mark.parametrize("into", ["pool", "out"])
def test_time_outs_that_race_with_sends_lose_and_repeat_nothing(pair, size, into):
    count = 40 // SLOWNESS
    out = np.zeros(size, np.uint8) if into == "out" else None

    def produce():
        for seed in range(count):
            pair.a.recv("next")
            pair.a.send("w", pattern(size, seed))

    def poll():
        for attempt in range(20):
            with contextlib.suppress(rt.TransferTimeoutError):
                return pair.b.recv("w", 0, out=out, timeout=attempt * 2e-5)
        return pair.b.recv("w", 0, out=out)

    with ThreadPoolExecutor(1) as thread:
        producer = thread.submit(produce)
        for seed in range(count):
            pair.b.send("next", 0)
            assert_same(poll(), pattern(size, seed))
        producer.result()
    assert_idle(pair.a, pair.b)


@both_sizes
def test_a_cancelled_receive_gives_its_turn_to_the_next(pair, size):
    out = np.zeros(size, np.uint8)
    first, second = pair.b.irecv("w", 0, out=out), pair.b.irecv("w", 0)
    flush(pair.b, pair.a)
    assert first.cancel()
    assert first.done()
    with pytest.raises(rt.TransferCancelledError):
        first.wait()
    pair.a.send("w", pattern(size))
    assert_same(second.wait(), pattern(size))
    assert not out.any()


def test_a_cancelled_send_is_never_received(pair):
    pair.a.send("w", pattern(LARGE, 1))
    send = pair.a.isend("w", pattern(LARGE, 2))
    pair.a.send("w", pattern(SMALL, 3))
    flush(pair.a, pair.b)
    assert send.cancel()
    assert isinstance(send.exception(), rt.TransferCancelledError)
    flush(pair.a, pair.b)
    assert_same(pair.b.recv("w"), pattern(LARGE, 1))
    assert_same(pair.b.recv("w"), pattern(SMALL, 3))
    assert_idle(pair.a, pair.b)


def test_transfers_can_be_cancelled_before_the_peer_exists(endpoint, link):
    cluster = loopback_cluster()
    a = endpoint(cluster, rank=0, transport=link)
    assert a.isend("w", 1).cancel()
    assert a.irecv("w", 1, out=np.zeros(LARGE)).cancel()
    a.send("w", 2)
    assert endpoint(cluster, rank=1, transport=link).recv("w") == 2


def test_cancel_wakes_a_thread_that_waits(pair):
    receive = offer(pair.a, pair.b, "w", np.zeros(LARGE, np.uint8))
    with ThreadPoolExecutor(1) as thread:
        waiting = thread.submit(receive.wait)
        assert receive.cancel()
        assert isinstance(waiting.exception(), rt.TransferCancelledError)


def test_both_ends_agree_on_a_send_whose_cancel_races_with_its_receive(pair):
    for step in range(40 // SLOWNESS):
        tensor = pattern(LARGE, step)
        receive = pair.b.irecv("w", 0, step=step, out=np.zeros(LARGE, np.uint8))
        if step % 2:
            flush(pair.b, pair.a)
        send = pair.a.isend("w", tensor, step=step)
        for _ in range(step % 5):
            receive.done()
        if not send.cancel():
            send.wait()
            assert_same(receive.wait(), tensor)
            continue
        tensor[:] = 0
        pair.a.send("w", rt.DEAD, step=step)
        rt.wait_any([receive])
        if receive.exception():
            assert isinstance(receive.exception(), rt.TransferCancelledError)
            receive = pair.b.irecv("w", step=step)
        assert receive.wait() is rt.DEAD


def test_a_receive_whose_cancel_races_with_its_send_has_the_tensor_or_leaves_it(pair):
    for seed in range(40 // SLOWNESS):
        out = np.zeros(LARGE, np.uint8)
        receive = pair.b.irecv("w", 0, out=out)
        if seed % 2:
            flush(pair.b, pair.a)
        send = pair.a.isend("w", pattern(LARGE, seed))
        for _ in range(seed % 5):
            send.done()
        if receive.cancel():
            out[:] = 7
            assert_same(pair.b.recv("w"), pattern(LARGE, seed))
            assert (out == 7).all()
        else:
            assert_same(receive.wait(), pattern(LARGE, seed))
        send.wait()


def waits(me, kept):
    """Each has its arguments ready, so that the signal finds it waiting."""
    yield partial(me.recv, "w", 0, out=np.zeros(LARGE, np.uint8))
    yield partial(me.send, "w", pattern(LARGE))
    yield partial(rt.wait_all, [me.irecv("x"), me.irecv("y")])
    yield partial(rt.wait_any, [kept])
    yield kept.wait


def be_interrupted(parent, cluster, link):
    signal.signal(signal.SIGINT, signal.default_int_handler)
    with rt.Endpoint(cluster, rank=1, transport=link, max_buffered_bytes=0, stall_warning=1) as me:
        me.recv("link")
        kept = me.irecv("kept")
        for call in waits(me, kept):
            signal.signal(signal.SIGALRM, lambda *_: os.kill(os.getpid(), signal.SIGINT))
            with pytest.raises(KeyboardInterrupt):
                signal.setitimer(signal.ITIMER_REAL, 0.05 * SLOWNESS)
                call()
            assert pending(me) == [("recv", "kept")]
        parent.say()
        assert_same(me.recv("w"), pattern(LARGE))
        return int(kept.wait())


def test_ctrl_c_withdraws_blocking_calls_and_leaves_waited_transfers(endpoint, remote, link):
    cluster = loopback_cluster()
    me = endpoint(cluster, rank=0, transport=link)
    other = remote(be_interrupted, cluster, link)
    me.send("link", 0)
    other.hear()
    me.send("w", pattern(LARGE))
    me.send("kept", 5)
    assert other.hear() == 5
    eventually(lambda: not me.alive)
