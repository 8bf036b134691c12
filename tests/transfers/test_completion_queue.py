"""A completion queue gives back transfers as they end, and loses no tensor."""

import asyncio
import gc
import math
import os
import signal
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import rdma_transport as rt
from support import SLOWNESS, assert_same, eventually, pattern
from support.traffic import LARGE, assert_idle, both_sizes, flush, pending

pool_and_out = pytest.mark.parametrize("into", ["pool", "out"])


def queue_of(endpoint, *transfers):
    queue = endpoint.completion_queue()
    for transfer in transfers:
        queue.add(transfer)
    return queue


def drain(queue):
    ended = []
    while len(queue):
        ended += queue.wait()
    return ended


def send_two(pair, size):
    for seed in (1, 2):
        pair.a.send("w", pattern(size, seed))


def expect_two(pair, size):
    for seed in (1, 2):
        assert_same(pair.b.recv("w"), pattern(size, seed))
    flush(pair.a, pair.b)
    with pytest.raises(rt.TransferTimeoutError):
        pair.b.recv("w", timeout=0)


def test_each_transfer_comes_back_once_in_the_order_of_ending(pair):
    count = 200
    queue = queue_of(pair.b, *(pair.b.irecv("w", 0, step=step) for step in range(count)))
    assert len(queue) == count
    for step in reversed(range(count)):
        pair.a.send("w", step, step=step)
    flush(pair.a, pair.b)
    ended = queue.wait(0)
    assert [(it.step, it.wait()) for it in ended] == [(it, it) for it in reversed(range(count))]
    with pytest.raises(rt.TransferTimeoutError, match="the completion queue is empty"):
        queue.wait(0)


@both_sizes
def test_it_takes_sends_and_receives_of_any_scope(pair, size):
    out = np.zeros(size, np.uint8)
    send, receive = pair.b.scope("s").isend("w", pattern(size, 1)), pair.b.irecv("w", 0, out=out)
    queue = queue_of(pair.b, send, receive)
    pair.a.send("w", pattern(size, 2))
    assert_same(pair.a.scope("s").recv("w"), pattern(size, 1))
    assert set(drain(queue)) == {send, receive}
    assert_same(out, pattern(size, 2))


def test_a_returned_transfer_has_let_go_of_its_buffer(pair):
    out = bytearray(4)
    queue = queue_of(pair.b, receive := pair.b.irecv("w", 0, out=out))
    pair.a.send("w", b"abcd")
    assert queue.wait() == [receive]
    out.extend(b"e")
    assert out == b"abcde"


def test_failures_come_back_and_are_not_raised(pair):
    cancelled, aborted, lost = (pair.b.irecv("w", 0, step=step) for step in range(3))
    queue = queue_of(pair.b, cancelled, aborted, lost)
    cancelled.cancel()
    pair.b.abort(1)
    pair.a.close(0)
    assert [(it, type(it.exception())) for it in drain(queue)] == [
        (cancelled, rt.TransferCancelledError),
        (aborted, rt.StepAbortedError),
        (lost, rt.PeerLostError),
    ]


def test_one_that_has_ended_can_be_added_and_added_again(pair):
    pair.a.send("w", 7)
    receive = pair.b.irecv("w")
    assert receive.wait() == 7
    queue = pair.b.completion_queue()
    for again in (queue, queue, pair.b.completion_queue()):
        again.add(receive)
        assert again.wait(0) == [receive]


def test_bad_input_is_refused_and_changes_nothing(pair):
    receive = pair.b.irecv("w", 0)
    queue = queue_of(pair.b, receive)
    with pytest.raises(rt.ConfigError, match=r"recv of 'w'.* is in this completion queue already"):
        queue.add(receive)
    with pytest.raises(rt.ConfigError, match="is in another completion queue already"):
        pair.b.completion_queue().add(receive)
    with pytest.raises(rt.ConfigError, match="is of another endpoint"):
        queue.add(pair.a.irecv("w"))
    with pytest.raises(TypeError, match="only transfers can be added, and None"):
        queue.add(None)
    with pytest.raises(rt.ConfigError, match="a timeout must be"):
        queue.wait(-1)
    with pytest.raises(TypeError, match=r"made by Endpoint\.completion_queue"):
        rt.CompletionQueue()
    pair.a.send("w", 7)
    assert drain(queue) == [receive]


@pytest.mark.parametrize("added", ["first", "last"])
def test_a_transfer_can_also_be_awaited_and_have_a_callback(pair, added):
    receive, called = pair.b.irecv("w", 0), threading.Event()
    queue = pair.b.completion_queue()

    async def main():
        if added == "first":
            queue.add(receive)
        receive.add_done_callback(lambda _: called.set())
        awaiting = asyncio.ensure_future(receive)
        await asyncio.sleep(0)
        if added == "last":
            queue.add(receive)
        pair.a.send("w", 7)
        return await awaiting

    assert asyncio.run(main()) == 7
    assert called.wait(10 * SLOWNESS)
    assert queue.wait() == [receive]


# ---- Waiting ----


def test_a_time_out_explains_itself_and_leaves_them_pending(pair):
    queue = queue_of(pair.b, *(pair.b.irecv("weights", 0, step=step) for step in range(6)))
    pair.a.send("weights", 0)
    flush(pair.a, pair.b)
    said = r"recv of 'weights' \(step 0\).*is alive.*with no step.*Also pending.*and 2 more"
    with pytest.raises(rt.TransferTimeoutError, match=said):
        queue.wait(0.01)
    pair.a.send("weights", 7, step=3)
    assert [it.wait() for it in queue.wait()] == [7]


@pytest.mark.parametrize(
    ("keys", "said"), [(["w"], "recv of 'w' from worker:1 has waited"), ([], "on an empty")]
)
def test_a_stall_is_logged(members, caplog, keys, said):
    me, _ = members(stall_warning=0.05)
    queue = queue_of(me, *(me.irecv(key, 1) for key in keys))
    with ThreadPoolExecutor() as threads:
        waiting = threads.submit(queue.wait)
        eventually(lambda: said in caplog.text)
        queue.wake()
        assert waiting.result() == []


def test_a_wake_ends_only_the_next_wait(pair):
    queue = queue_of(pair.b, pair.b.irecv("w", 0))
    queue.wake()
    queue.wake()
    assert queue.wait(math.inf) == []
    with pytest.raises(rt.TransferTimeoutError):
        queue.wait(0.01)


def test_threads_that_share_a_queue_get_each_transfer_once(pair):
    count, got = 500 // SLOWNESS, []
    queue = pair.b.completion_queue()

    def consume():
        while True:
            got.extend(int(it.wait()) for it in queue.wait())

    with ThreadPoolExecutor() as threads, queue:
        consumers = [threads.submit(consume) for _ in range(3)]
        for number in range(count):
            queue.add(pair.b.irecv("w", 0))
            pair.a.send("w", number)
        eventually(lambda: len(got) >= count)
    assert sorted(got) == list(range(count))
    assert {str(it.exception()) for it in consumers} == {"the completion queue is closed"}


def test_closing_the_endpoint_ends_every_transfer_and_then_every_wait(pair):
    first, second = pair.b.irecv("w", 0), pair.b.irecv("w", 0)
    queue = queue_of(pair.b, first)
    pair.b.close(0)
    queue.add(second)
    assert set(drain(queue)) == {first, second}
    with pytest.raises(rt.TransferCancelledError, match="empty, and the endpoint is closed"):
        queue.wait(math.inf)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_is_refused(pair):
    queue = queue_of(pair.b, pair.b.irecv("w", 0))
    if not (child := os.fork()):
        try:
            with pytest.raises(rt.TransferCancelledError, match="child of a fork"), queue:
                queue.wait()
            os._exit(0)
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0
    pair.a.send("w", 7)
    assert [it.wait() for it in queue.wait()] == [7]


# ---- No tensor is lost ----


def test_ctrl_c_ends_a_wait_and_leaves_what_has_ended_in_the_queue(pair):
    queue = queue_of(pair.b, pair.b.irecv("w", 0))

    def interrupt(*_):
        pair.a.send("w", 7)
        eventually(lambda: not pending(pair.b))
        raise KeyboardInterrupt

    before = signal.signal(signal.SIGUSR1, interrupt)
    try:
        with pytest.raises(KeyboardInterrupt):
            threading.Timer(0.05, os.kill, (os.getpid(), signal.SIGUSR1)).start()
            queue.wait(math.inf)
    finally:
        signal.signal(signal.SIGUSR1, before)
    assert [it.wait() for it in queue.wait(0)] == [7]


def test_a_signal_that_comes_with_the_tensor_loses_nothing(pair):
    queue = queue_of(pair.b, pair.b.irecv("w", 0))
    interrupted, got = False, []

    def send():
        os.kill(os.getpid(), signal.SIGINT)
        pair.a.send("w", 7)

    while not got:
        try:
            if not interrupted:
                threading.Timer(0.02, send).start()
            got = queue.wait()
        except KeyboardInterrupt:
            interrupted = True
    assert (interrupted, got[0].wait()) == (True, 7)


@both_sizes
@pool_and_out
def test_closing_leaves_the_tensors_for_the_next_receives(pair, size, into):
    outs = [np.zeros(size, np.uint8) if into == "out" else None for _ in range(3)]
    with pytest.raises(ZeroDivisionError), pair.b.completion_queue() as queue:
        for out in outs:
            queue.add(pair.b.irecv("w", 0, out=out))
        send_two(pair, size)
        eventually(lambda: len(pending(pair.b)) == 1)
        raise ZeroDivisionError
    assert_idle(pair.b)
    expect_two(pair, size)


def test_closing_withdraws_a_send_and_may_be_repeated(pair):
    send = pair.a.isend("w", pattern(LARGE))
    queue = queue_of(pair.a, send)
    queue.close()
    queue.close()
    assert send.cancelled() and len(queue) == 0
    with pytest.raises(rt.ConfigError, match="the completion queue is closed"):
        queue.add(send)
    with pytest.raises(rt.TransferCancelledError, match="the completion queue is closed"):
        queue.wait()
    assert queue_of(pair.a, send).wait() == [send]


@both_sizes
def test_a_dropped_queue_leaves_the_tensors_for_the_next_receives(pair, size):
    queue = queue_of(pair.b, *(pair.b.irecv("w", 0) for _ in range(3)))
    send_two(pair, size)
    eventually(lambda: len(pending(pair.b)) == 1)
    del queue
    expect_two(pair, size)


@both_sizes
def test_so_do_returned_receives_that_nobody_got_to(pair, size):
    queue = queue_of(pair.b, *(pair.b.irecv("w", 0) for _ in range(2)))
    send_two(pair, size)
    assert len(drain(queue)) == 2
    expect_two(pair, size)


def test_the_transfers_of_a_dropped_queue_go_on(pair):
    class Name(str):
        pass

    # The queue is in a cycle, through one transfer's key.
    key, kept = Name("cycle"), pair.b.irecv("w", 0)
    key.queue = queue_of(pair.b, kept, pair.b.irecv(key, 0), pair.b.isend("v", pattern(LARGE)))
    gone = weakref.ref(key.queue)
    del key
    gc.collect()
    assert gone() is None
    queue = queue_of(pair.b, kept)
    pair.a.send("w", 7)
    assert queue.wait() == [kept]
    assert_same(pair.a.recv("v"), pattern(LARGE))
    assert_idle(pair.b)
