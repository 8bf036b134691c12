"""What a receive got goes to the next one, if its own caller cannot be given it."""

import asyncio
import contextlib
import gc
import random
import signal
import threading
import time

import numpy as np
import pytest

import rdma_transport as rt
from rdma_transport import _frameworks
from support import SLOWNESS, assert_same, eventually, loopback_cluster, pattern
from support.traffic import LARGE, SMALL, assert_idle, both_sizes, flush, offer, pending

pool_and_out = pytest.mark.parametrize("into", ["pool", "out"])


def out_for(into, size):
    return np.zeros(2 * size, np.uint8)[::2] if into == "out" else None


def send_two(pair, size):
    """The first receive of "w" then ends, although nobody has looked at it."""
    for seed in (1, 2):
        pair.a.send("w", pattern(size, seed))
    eventually(lambda: ("recv", "w") not in pending(pair.b))


def expect_two(pair, size):
    for seed in (1, 2):
        assert_same(pair.b.recv("w"), pattern(size, seed))
    flush(pair.a, pair.b)
    with pytest.raises(rt.TransferTimeoutError):
        pair.b.recv("w", timeout=0)


async def result_of(transfer):
    return await transfer


def time_out_beside_another(me, *receives):
    with pytest.raises(rt.TransferTimeoutError):
        rt.wait_all([*receives, me.irecv("never")], 0)


@both_sizes
@pool_and_out
def test_an_await_that_is_cancelled_after_its_tensor_came(pair, size, into):
    out = out_for(into, size)
    receive = pair.b.irecv("w", 0, out=out)

    async def main():
        task = asyncio.create_task(result_of(receive))
        await asyncio.sleep(0)
        send_two(pair, size)
        task.cancel()
        await task

    with pytest.raises(asyncio.CancelledError):
        asyncio.run(main())
    if out is not None:
        out[:] = 0
    expect_two(pair, size)
    assert isinstance(receive.exception(), rt.TransferCancelledError)


@both_sizes
@pool_and_out
def test_polling_with_asyncio_time_outs_loses_and_repeats_nothing(pair, size, into):
    count = 100 // SLOWNESS
    out = out_for(into, size)

    def produce():
        for seed in range(count):
            pair.a.recv("next")
            pair.a.send("w", pattern(size, seed))

    async def poll():
        for attempt in range(20):
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(attempt * 2e-5):
                    return await pair.b.irecv("w", 0, out=out)
        return await pair.b.irecv("w", 0, out=out)

    async def main():
        for seed in range(count):
            pair.b.send("next", 0)
            assert_same(await poll(), pattern(size, seed))

    producer = threading.Thread(target=produce, daemon=True)
    producer.start()
    asyncio.run(main())
    producer.join()
    assert_idle(pair.a, pair.b)


async def let_tasks_finish(receives):
    """Lets the tasks of a `gather` finish, without looking at their transfers' outcomes."""
    eventually(lambda: all("pending" not in repr(it) for it in receives))
    for _ in range(5):
        await asyncio.sleep(0.001)


@both_sizes
@pool_and_out
@pytest.mark.parametrize("return_exceptions", [False, True])
@pytest.mark.parametrize("others", ["never", "w"], ids=["other key", "same key"])
def test_the_receives_that_had_ended_when_a_gather_timed_out(
    pair, size, into, return_exceptions, others
):
    receives = [pair.b.irecv(key, 0, out=out_for(into, size)) for key in ("w", "w", *[others] * 3)]

    async def main():
        send = asyncio.to_thread(lambda: [pair.a.send("w", pattern(size, it)) for it in (1, 2)])
        gather = asyncio.gather(*reversed(receives), return_exceptions=return_exceptions)
        await send
        await let_tasks_finish(receives[:2])
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(gather, 0.001)

    asyncio.run(main())
    expect_two(pair, size)
    assert all(it.cancelled() for it in receives)


@pytest.mark.parametrize("turns", range(4))
def test_a_gather_that_is_cancelled_at_any_turn_returns_its_tensors_or_leaves_them(pair, turns):
    async def main():
        gather = asyncio.gather(pair.b.irecv("w"), pair.b.irecv("w"))
        for _ in range(turns):
            await asyncio.sleep(0)
        gather.cancel()
        with contextlib.suppress(asyncio.CancelledError):
            return await gather
        return []

    send_two(pair, SMALL)
    flush(pair.a, pair.b)
    got = asyncio.run(main())
    gc.collect()
    got = got or [pair.b.recv("w", timeout=0) for _ in range(2)]
    for seed, tensor in zip((1, 2), got, strict=True):
        assert_same(tensor, pattern(SMALL, seed))
    with pytest.raises(rt.TransferTimeoutError):
        pair.b.recv("w", timeout=0)


def test_the_dropped_receives_of_a_gather_that_failed(pair):
    async def main():
        with pytest.raises(rt.StepAbortedError):
            await asyncio.gather(pair.b.irecv("w"), pair.b.irecv("x", step=1), pair.b.irecv("w"))

    send_two(pair, SMALL)
    flush(pair.a, pair.b)
    pair.b.abort(1)
    asyncio.run(main())
    gc.collect()
    expect_two(pair, SMALL)


@pool_and_out
def test_a_receive_of_a_cancelled_gather_can_be_gathered_again(pair, into):
    receive = pair.b.irecv("w", out=out_for(into, SMALL))

    async def main():
        gather = asyncio.gather(receive, pair.b.irecv("never"))
        await let_tasks_finish([receive])
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(gather, 0.001)
        return await asyncio.gather(receive)

    send_two(pair, SMALL)
    assert_same(asyncio.run(main())[0], pattern(SMALL, 1))
    assert_same(pair.b.recv("w"), pattern(SMALL, 2))


@pytest.mark.parametrize("by", ["gather", "coroutine", "awaitable", "task"])
def test_a_tensor_that_the_program_has_had_from_asyncio_is_not_queued_again(pair, by):
    had = []

    async def use(receive):
        had.append(await receive)

    class Using:
        def __init__(self, receive):
            self.receive = receive

        def __await__(self):
            had.append((yield from self.receive.__await__()))

    async def main():
        receive = pair.b.irecv("w")
        if by == "gather":
            had.extend(await (child := asyncio.gather(receive)))
        elif by == "task":
            had.append(await (child := asyncio.ensure_future(receive)))
        else:
            child = use(receive) if by == "coroutine" else Using(receive)
        gather = asyncio.gather(child, pair.b.irecv("never"))
        await let_tasks_finish([receive])
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(gather, 0.001)

    send_two(pair, SMALL)
    asyncio.run(main())
    gc.collect()
    assert_same(had[0], pattern(SMALL, 1))
    assert_same(pair.b.recv("w"), pattern(SMALL, 2))


class Interrupt(BaseException):
    pass


def interrupt(*_):
    raise Interrupt


def be_interrupted_as_each_arrives(parent, cluster, link, size, into):
    signal.signal(signal.SIGUSR1, interrupt)
    main = threading.get_ident()
    a, b = (rt.Endpoint(cluster, rank=rank, transport=link) for rank in (0, 1))
    flush(a, b)
    out = out_for(into, size)

    def signal_and_send(seed):
        eventually(lambda: pending(b))
        signal.pthread_kill(main, signal.SIGUSR1)
        a.send("w", pattern(size, seed))

    calls = [
        lambda: b.recv("w", 0, out=out),
        lambda: rt.wait_all([b.irecv("w", 0, out=out)]),
        *([lambda: b.irecv("w", 0).wait()] if out is None else []),
    ]
    for seed, call in enumerate(calls * 3):
        sender = threading.Thread(target=signal_and_send, args=(seed,))
        with pytest.raises(Interrupt):
            sender.start()
            call()
        sender.join()
        assert_same(b.recv("w", timeout=10 * SLOWNESS), pattern(size, seed))


@both_sizes
@pool_and_out
def test_a_signal_that_comes_just_before_the_tensor(remote, link, size, into):
    remote(be_interrupted_as_each_arrives, loopback_cluster(), link, size, into).hear()


def be_interrupted_at_random(parent, into):
    signal.signal(signal.SIGALRM, interrupt)
    me, delays = rt.Endpoint(), random.Random(0)
    for seed in range(2000 // SLOWNESS):
        me.send("w", pattern(SMALL, seed), dst=0)
        receive = me.irecv("w", 0, out=out_for(into, SMALL))
        with contextlib.suppress(Interrupt):
            signal.setitimer(signal.ITIMER_REAL, delays.uniform(1e-6, 2e-5))
            receive.wait()
            for _ in range(10_000):
                time.sleep(0.001)
        assert_same(receive.wait(0), pattern(SMALL, seed))
    with pytest.raises(rt.TransferTimeoutError):
        me.recv("w", 0, timeout=0)


@pool_and_out
def test_a_kept_transfer_has_its_tensor_whenever_a_handler_raises(remote, into):
    remote(be_interrupted_at_random, into).hear()


def by_recv(me, out):
    return me.recv("w", 0, out=out, timeout=0)


def by_wait(me, out):
    return me.irecv("w", 0).wait(0)


def by_wait_all(me, out):
    return rt.wait_all([me.irecv("w", 0)], 0)[0]


def be_interrupted_around_the_return(parent, receive, into):
    signal.signal(signal.SIGALRM, interrupt)
    me, delays = rt.Endpoint(), random.Random(0)
    outcomes, delay = [], 1e-5
    for seed in range(4000 // SLOWNESS):
        me.send("w", pattern(SMALL, seed), dst=0)
        out, got = out_for(into, SMALL), None
        with contextlib.suppress(Interrupt):
            signal.setitimer(signal.ITIMER_REAL, delay * delays.uniform(0.9, 1.1) + 1e-6)
            got = receive(me, out)
            for _ in range(10_000):
                time.sleep(0.001)
        outcomes.append(got is None)
        # The delay settles where half the calls are interrupted, which is at their end.
        delay *= 1.05 if got is None else 0.95
        assert_same(me.recv("w", 0, timeout=0) if got is None else got, pattern(SMALL, seed))
    with pytest.raises(rt.TransferTimeoutError):
        me.recv("w", 0, timeout=0)
    assert not all(outcomes)


@pytest.mark.parametrize(
    ("receive", "into"),
    [(by_recv, "pool"), (by_recv, "out"), (by_wait, "pool"), (by_wait_all, "pool")],
)
def test_a_handler_that_raises_as_a_call_returns_loses_no_tensor(remote, receive, into):
    remote(be_interrupted_around_the_return, receive, into).hear()


def be_interrupted_on_a_queue(parent):
    signal.signal(signal.SIGALRM, interrupt)
    me, delays = rt.Endpoint(), random.Random(0)
    queue = me.completion_queue()
    for seed in range(4000 // SLOWNESS):
        me.send("w", pattern(SMALL, seed), dst=0)
        queue.add(me.irecv("w", 0, out=out_for("out", SMALL)))
        ended = None
        with contextlib.suppress(Interrupt):
            signal.setitimer(signal.ITIMER_REAL, delays.uniform(1e-6, 2e-5))
            ended = queue.wait()
            for _ in range(10_000):
                time.sleep(0.001)
        [receive] = ended or queue.wait(10 * SLOWNESS)
        assert_same(receive.result(), pattern(SMALL, seed))


def test_a_handler_that_raises_as_a_queues_wait_returns_loses_no_transfer(remote):
    remote(be_interrupted_on_a_queue).hear()


@both_sizes
def test_a_result_that_cannot_be_converted(pair, size, monkeypatch):
    def fail(self, array):
        raise MemoryError("the device is full")

    monkeypatch.setattr(_frameworks.Framework, "convert", fail)
    send_two(pair, size)
    with pytest.raises(MemoryError, match="device is full"):
        pair.b.recv("w", device="cpu")
    expect_two(pair, size)


@both_sizes
@pool_and_out
def test_the_receives_that_had_ended_when_wait_all_failed(pair, size, into):
    receives = [pair.b.irecv("w", out=out_for(into, size)) for _ in range(2)]
    send_two(pair, size)
    time_out_beside_another(pair.b, *reversed(receives))
    expect_two(pair, size)
    assert all(it.cancelled() for it in receives)


@pool_and_out
def test_an_interrupt_while_wait_all_is_still_reading_its_argument(pair, into):
    def receives():
        yield pair.b.irecv("w", out=out_for(into, SMALL))
        raise Interrupt

    send_two(pair, SMALL)
    flush(pair.a, pair.b)
    with pytest.raises(Interrupt):
        rt.wait_all(receives())
    expect_two(pair, SMALL)


@pool_and_out
def test_a_receive_that_is_waiting_gets_the_oldest_of_them(pair, into):
    receives = [pair.b.irecv("w", out=out_for(into, SMALL)) for _ in range(2)]
    send_two(pair, SMALL)
    waiting = pair.b.irecv("w")
    time_out_beside_another(pair.b, *receives)
    assert_same(waiting.wait(), pattern(SMALL, 1))
    assert_same(pair.b.recv("w"), pattern(SMALL, 2))


@pool_and_out
@pytest.mark.parametrize("ask", [rt.Transfer.wait, rt.Transfer.done, rt.Transfer.exception])
def test_a_transfer_that_is_asked_first_keeps_its_tensor(pair, into, ask):
    receive = pair.b.irecv("w", out=out_for(into, SMALL))
    send_two(pair, SMALL)
    time_out_beside_another(pair.b, receive)
    ask(receive)
    assert_same(pair.b.recv("w"), pattern(SMALL, 2))
    assert_same(receive.wait(), pattern(SMALL, 1))


def test_cancelling_a_transfer_whose_tensor_is_queued_again_leaves_it_there_once(pair):
    receive = pair.b.irecv("w")
    send_two(pair, SMALL)
    time_out_beside_another(pair.b, receive)
    assert receive.cancel()
    del receive
    expect_two(pair, SMALL)


@pool_and_out
def test_a_tensor_that_was_returned_is_not_queued_again(pair, into):
    receive = pair.b.irecv("w", out=out_for(into, SMALL))
    send_two(pair, SMALL)
    receive.wait()
    time_out_beside_another(pair.b, receive)
    del receive
    assert_same(pair.b.recv("w"), pattern(SMALL, 2))


def test_mappings_and_dead_tensors_are_restored_from_out(pair):
    state = {"a": pattern(SMALL, 1), "b": np.arange(6.0).reshape(2, 3).T}
    outs = [{name: np.zeros_like(part) for name, part in state.items()}, np.zeros(3)]
    receives = [pair.b.irecv("w", out=out) for out in outs]
    pair.a.send("w", state)
    pair.a.send("w", rt.DEAD)
    assert_idle(pair.b)
    time_out_beside_another(pair.b, *receives)
    for name, part in pair.b.recv("w").items():
        assert_same(part, state[name])
    assert pair.b.recv("w") is rt.DEAD


@pytest.mark.parametrize("into", ["pool", "out"])
def test_it_goes_to_a_receive_that_is_waiting_with_an_offer(pair, into):
    first = pair.b.irecv("w", 0)
    pair.a.send("w", pattern(LARGE, 1))
    assert_idle(pair.b)
    second = offer(pair.a, pair.b, "w", np.zeros(LARGE, np.uint8) if into == "out" else None)
    del first
    assert_same(second.wait(), pattern(LARGE, 1))
    pair.a.send("w", pattern(LARGE, 2))
    assert_same(pair.b.recv("w"), pattern(LARGE, 2))


@both_sizes
@pytest.mark.parametrize("when", ["pending", "ended"])
def test_a_dropped_receive_without_out(pair, size, when):
    receive = pair.b.irecv("w", 0)
    with pytest.raises(rt.TransferTimeoutError):
        receive.wait(0)
    if when == "pending":
        del receive
    send_two(pair, size)
    receive = None
    expect_two(pair, size)


@pytest.mark.parametrize("learn", ["done", "wait_any", "callback"])
def test_a_receive_whose_caller_only_wanted_to_know_that_it_ended(pair, learn):
    receive = pair.b.irecv("w")
    called = threading.Event()
    if learn == "callback":
        receive.add_done_callback(lambda _: called.set())
    send_two(pair, SMALL)
    if learn == "callback":
        assert called.wait(10 * SLOWNESS)
    else:
        assert receive.done() if learn == "done" else rt.wait_any([receive])
    del receive
    assert_same(pair.b.recv("w"), pattern(SMALL, 2))


def test_the_notice_of_a_lost_tensor_goes_to_the_next_receive_too(endpoint, link):
    cluster = loopback_cluster()
    me, first = (endpoint(cluster, rank=rank, transport=link) for rank in (0, 1))
    first.send("w", pattern(LARGE))
    flush(first, me)
    first.close(0)
    eventually(lambda: not me.alive)
    endpoint(cluster, rank=1, transport=link).send("w", 1)
    eventually(lambda: me.alive)
    me.irecv("w", 1)
    with pytest.raises(rt.PeerLostError, match="this tensor was lost"):
        me.recv("w", 1)
    assert me.recv("w", 1) == 1


def test_closing_logs_the_tensors_that_arrived_and_were_never_received(pair, caplog):
    for step in range(3):
        pair.a.send("unread", 1, step=step)
    flush(pair.a, pair.b)
    pair.b.close()
    expected = "3 arrived tensors were never received, beginning with 'unread' (step 0)"
    assert f"worker:1, with worker:0: {expected}" in caplog.text


@pytest.mark.parametrize("source", [0, None])
def test_receives_that_are_dropped_in_any_order_leave_their_tensors_in_order(pair, source):
    values = list(range(400))
    receives = [pair.b.irecv("w", 0) for _ in values]
    for value in values:
        pair.a.send("w", value)
    eventually(lambda: not pair.b.stats()["pending"])
    random.Random(0).shuffle(receives)
    receives.clear()
    assert [pair.b.recv("w", source) for _ in values] == values
