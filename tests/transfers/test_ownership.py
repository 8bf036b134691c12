"""Who may touch a tensor, and when."""

import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import rdma_transport as rt
from support import assert_same, eventually, pattern
from support.traffic import LARGE, SMALL, assert_idle, both_sizes, flush, offer, pending


@pytest.mark.parametrize("allocate", [np.empty, rt.empty], ids=["numpy", "rt.empty"])
@pytest.mark.parametrize("receiver", ["first", "last", "racing"])
def test_the_tensor_may_change_the_moment_send_returns(pair, receiver, allocate):
    sizes = [SMALL, 20_000, LARGE, 1_200_000, LARGE, SMALL]
    memory = allocate(max(sizes), np.uint8)
    with ThreadPoolExecutor(1) as thread:
        for seed, size in enumerate(sizes):
            out = np.zeros(size, np.uint8)
            memory[:size] = pattern(size, seed)
            if receiver == "first":
                finish = pair.b.irecv("w", 0, out=out).wait
                flush(pair.b, pair.a)
            elif receiver == "racing":
                finish = thread.submit(pair.b.recv, "w", 0, out=out).result
            pair.a.send("w", memory[:size])
            memory[:size] = 0
            got = pair.b.recv("w", out=out) if receiver == "last" else finish()
            assert_same(got, pattern(size, seed))


def test_send_copies_aside_what_nobody_has_asked_for(pair):
    tensor = pattern(LARGE).copy()
    reference = weakref.ref(tensor)
    pair.a.send("w", tensor)
    del tensor
    assert reference() is None
    assert LARGE <= pair.a.stats()["buffered_bytes"] < LARGE + 4096
    assert_same(pair.b.recv("w"), pattern(LARGE))
    assert_idle(pair.a)


def test_send_waits_only_past_max_buffered_bytes(members):
    a, b = members(max_buffered_bytes=int(2.5 * LARGE))
    flush(a, b)
    a.send("w", pattern(LARGE, 0))
    a.send("w", pattern(LARGE, 1))
    with pytest.raises(rt.TransferTimeoutError):
        a.send("w", pattern(LARGE, 9), timeout=0.02)
    with ThreadPoolExecutor(1) as thread:
        third = thread.submit(a.send, "w", pattern(LARGE, 2))
        eventually(lambda: len(pending(a)) == 3)
        assert not third.done()
        assert a.stats()["buffered_bytes"] <= 2.5 * LARGE
        assert_same(b.recv("w"), pattern(LARGE, 0))
        third.result()
    assert_same(b.recv("w"), pattern(LARGE, 1))
    assert_same(b.recv("w"), pattern(LARGE, 2))
    assert_idle(a)


def test_max_buffered_bytes_is_for_each_peer(members):
    sender, *receivers = members(3, max_buffered_bytes=int(1.5 * LARGE))
    for receiver in receivers:
        sender.send("w", pattern(LARGE, receiver.rank), receiver.rank)
    assert sender.stats()["buffered_bytes"] >= 2 * LARGE
    for receiver in receivers:
        assert_same(receiver.recv("w"), pattern(LARGE, receiver.rank))


@both_sizes
def test_with_no_buffer_at_all_a_waiting_receiver_is_still_served(members, size):
    a, b = members(max_buffered_bytes=0)
    receive = b.irecv("w")
    a.send("w", pattern(size))
    assert_same(receive.wait(), pattern(size))


def test_isend_borrows_a_large_tensor_until_it_is_received(pair):
    send = pair.a.isend("w", pattern(LARGE))
    flush(pair.a, pair.b)
    assert not send.done()
    assert pair.a.stats()["buffered_bytes"] == 0
    assert_same(pair.b.recv("w"), pattern(LARGE))
    assert send.wait() is None


def test_a_small_isend_ends_without_a_receiver(pair):
    tensor = pattern(SMALL)
    pair.a.isend("w", tensor).wait()
    tensor[:] = 0
    assert_same(pair.b.recv("w"), pattern(SMALL))


def time_out(transfer):
    with pytest.raises(rt.TransferTimeoutError):
        rt.wait_all([transfer], 0)


@pytest.mark.parametrize("seen_by", ["wait", "done", "cancel", "time-out", "wait_any", "callback"])
def test_a_borrowed_buffer_can_be_resized_once_its_transfer_is_seen_to_end(pair, seen_by):
    buffer = bytearray(LARGE)
    send = pair.a.isend("w", buffer)
    with pytest.raises(BufferError):
        buffer.clear()
    if seen_by not in ("cancel", "time-out"):
        pair.b.recv("w")
    called = []
    {
        "wait": send.wait,
        "done": lambda: eventually(send.done),
        "cancel": send.cancel,
        "time-out": lambda: time_out(send),
        "wait_any": lambda: rt.wait_any([send]),
        "callback": lambda: (send.add_done_callback(called.append), eventually(lambda: called)),
    }[seen_by]()
    buffer.clear()
    assert not buffer


def test_a_dropped_send_keeps_its_tensor_until_it_is_delivered(pair):
    tensor = pattern(LARGE).copy()
    reference = weakref.ref(tensor)
    pair.a.isend("w", tensor)
    del tensor
    gc.collect(0)
    assert reference() is not None
    assert_same(pair.b.recv("w"), pattern(LARGE))
    eventually(lambda: reference() is None)


def test_a_dropped_receive_keeps_its_out_and_takes_its_turn(pair):
    memory = np.zeros(LARGE, np.uint8)
    view = memory[:]
    reference = weakref.ref(view)
    offer(pair.a, pair.b, "w", view)
    del view
    assert reference() is not None
    pair.a.send("w", pattern(LARGE, 1))
    pair.a.send("w", pattern(LARGE, 2))
    assert_same(pair.b.recv("w"), pattern(LARGE, 2))
    eventually(lambda: reference() is None)
    assert_same(memory, pattern(LARGE, 1))


def test_the_failure_of_a_dropped_transfer_is_logged_and_frees_its_tensor(pair, caplog):
    tensor = np.zeros(LARGE, np.uint8)
    reference = weakref.ref(tensor)
    pair.a.isend("forgotten", tensor)
    del tensor
    pair.b.close()
    eventually(lambda: reference() is None)
    eventually(lambda: "forgotten" in caplog.text)


@both_sizes
def test_results_are_writable_aligned_and_outlive_later_transfers_and_the_endpoint(pair, size):
    results = []
    for seed in range(4):
        pair.a.send("w", pattern(size, seed))
        results.append(pair.b.recv("w", 0)[1:])
        assert results[-1].ctypes.data % 64 == 1
        results[-1] ^= 0xFF
    pair.a.close()
    pair.b.close()
    for seed, result in enumerate(results):
        assert_same(result, ~pattern(size, seed)[1:])
