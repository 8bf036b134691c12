"""What isend and irecv return, and waiting for several."""

import queue
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import rdma_transport as rt
from support import SLOWNESS, assert_same, eventually, pattern
from support.traffic import LARGE, assert_idle, both_sizes, flush, offer, pending

PATIENCE = 10 * SLOWNESS


def test_a_transfer_describes_itself_before_and_after_it_ends(pair):
    receive = pair.b.irecv("w", step=7)
    assert isinstance(receive, rt.Transfer)
    assert (receive.key, receive.step, receive.peer) == ("w", 7, None)
    assert (receive.done(), receive.exception()) == (False, None)
    assert "recv of 'w' (step 7) from any member, pending" in repr(receive)

    send = pair.a.isend("w", 1, step=7)
    assert (send.key, send.step, send.peer) == ("w", 7, "worker:1")
    assert (send.wait(), receive.wait()) == (None, 1)
    assert receive.peer == "worker:0"
    for transfer in (send, receive):
        assert (transfer.done(), transfer.exception(), transfer.cancel()) == (True, None, False)
        assert "done" in repr(transfer)
    assert receive.wait(0) is receive.wait()


def test_a_failed_transfer_raises_the_same_error_each_time(pair):
    receive = pair.b.irecv("w", step=1)
    pair.b.abort(1)
    for _ in range(2):
        with pytest.raises(rt.StepAbortedError) as failure:
            receive.wait()
        assert failure.value is receive.exception()
    assert receive.done()
    assert not receive.cancel()


def test_transfers_are_not_made_by_hand():
    with pytest.raises(TypeError, match="isend"):
        rt.Transfer()


def test_transfers_finish_while_nobody_waits(pair):
    receive = pair.b.irecv("w")
    send = pair.a.isend("w", pattern(LARGE))
    assert_idle(pair.a, pair.b)
    assert send.wait(0) is None
    assert_same(receive.wait(0), pattern(LARGE))


def test_threads_that_wait_for_one_transfer_get_one_result(pair):
    receive = pair.b.irecv("w")
    with ThreadPoolExecutor(4) as threads:
        waits = [threads.submit(receive.wait) for _ in range(4)]
        pair.a.send("w", pattern(LARGE))
    assert all(wait.result() is receive.wait() for wait in waits)


def test_callbacks_run_in_order_on_a_thread_of_the_librarys(pair):
    calls = queue.Queue()
    receive = pair.b.irecv("w")

    def callback(tag):
        return lambda it: calls.put((tag, it, it.done(), threading.current_thread()))

    receive.add_done_callback(callback(0))
    receive.add_done_callback(callback(1))
    assert calls.empty()
    pair.a.send("w", 1)
    seen = [calls.get(timeout=PATIENCE) for _ in range(2)]
    receive.add_done_callback(callback(2))
    seen.append(calls.get(timeout=PATIENCE))
    assert [call[:3] for call in seen] == [(tag, receive, True) for tag in range(3)]
    assert all(call[3] is not threading.current_thread() for call in seen)
    assert calls.empty()


def test_the_callback_of_a_dropped_transfer_may_use_the_endpoint(pair):
    def echo(transfer):
        pair.b.send("echo", transfer.wait() + pair.b.recv("more"))

    pair.b.irecv("w").add_done_callback(echo)
    pair.a.send("w", 1)
    pair.a.send("more", 2)
    assert pair.a.recv("echo") == 3


def test_a_callback_that_is_removed_does_not_run(pair):
    removed, kept = [], []
    receive = pair.b.irecv("w")
    for callback in (removed.append, removed.append, kept.append):
        receive.add_done_callback(callback)
    assert receive.remove_done_callback(removed.append) == 2
    pair.a.send("w", 1)
    assert eventually(lambda: kept) == [receive]
    assert removed == []


def test_a_callback_that_raises_is_logged_and_the_rest_run(pair, caplog):
    called = []
    receive = pair.b.irecv("w")
    receive.add_done_callback(lambda _: 1 / 0)
    receive.add_done_callback(called.append)
    pair.a.send("w", 1)
    assert eventually(lambda: called) == [receive]
    assert "ZeroDivisionError" in caplog.text


def test_callbacks_run_once_however_the_transfer_ends(pair):
    called = []
    receives = [pair.b.irecv("w", step=step) for step in range(3)]
    for receive in receives:
        receive.add_done_callback(lambda it: called.append((it.step, type(it.exception()))))
    receives[0].cancel()
    pair.b.abort(1)
    pair.b.close()
    eventually(lambda: len(called) >= 3)
    cancelled = rt.TransferCancelledError
    assert called == [(0, cancelled), (1, rt.StepAbortedError), (2, cancelled)]
    receives[0].add_done_callback(called.append)
    eventually(lambda: called[3:] == [receives[0]])


def test_a_callback_may_close_its_endpoint(pair):
    closed = threading.Event()
    pair.b.irecv("stop").add_done_callback(lambda _: (pair.b.close(), closed.set()))
    pair.a.send("stop", 1)
    assert closed.wait(PATIENCE)


def test_wait_all_returns_results_in_order_across_endpoints(pair):
    one, two = pair.b.irecv("one"), pair.a.irecv("two")
    sends = [pair.b.isend("two", pattern(LARGE)), pair.a.isend("one", 1)]
    results = rt.wait_all(iter([one, *sends, two, one]))
    assert results[:3] == [1, None, None]
    assert_same(results[3], pattern(LARGE))
    assert results[4] is results[0]
    assert rt.wait_all([]) == []


def test_wait_all_raises_the_first_failure_after_ending_the_rest(pair):
    out = np.zeros(LARGE, np.uint8)
    rest = [offer(pair.a, pair.b, "w", out), pair.a.isend("unwanted", pattern(LARGE))]
    failing = pair.b.irecv("bad", out=np.zeros(2))
    pair.a.send("bad", np.zeros(3))
    with pytest.raises(rt.TensorMismatchError):
        rt.wait_all([*rest, failing])
    assert all(isinstance(it.exception(), rt.TransferCancelledError) for it in rest)
    pair.a.send("w", pattern(LARGE))
    assert_same(pair.b.recv("w"), pattern(LARGE))
    assert not out.any()


def test_wait_all_withdraws_what_is_pending_when_it_times_out(pair):
    receives = [pair.b.irecv(key) for key in ("came", "late", "later")]
    pair.a.send("came", 1)
    flush(pair.a, pair.b)
    with pytest.raises(rt.TransferTimeoutError, match=r"'late'.*'later'"):
        rt.wait_all(receives, 0.02)
    assert pending(pair.b) == []
    assert receives[0].wait() == 1


@both_sizes
def test_wait_any_returns_the_one_that_ended_across_endpoints(pair, size):
    receives = [pair.a.irecv("w"), pair.b.irecv("never"), pair.b.irecv("w")]
    with ThreadPoolExecutor(1) as thread:
        waiting = thread.submit(rt.wait_any, receives)
        pair.a.send("w", pattern(size))
        assert waiting.result() is receives[2]
    assert [receive.done() for receive in receives] == [False, False, True]


def test_wait_any_returns_a_failed_transfer_and_leaves_the_rest_after_a_time_out(pair):
    receives = [pair.b.irecv("w", step=step) for step in range(2)]
    with pytest.raises(rt.TransferTimeoutError):
        rt.wait_any(receives, 0.02)
    pair.a.abort(1)
    assert rt.wait_any(receives) is receives[1]
    pair.a.send("w", 5, step=0)
    assert receives[0].wait() == 5
