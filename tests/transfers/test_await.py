"""Transfers under asyncio."""

import asyncio
import threading

import numpy as np
import pytest

import rdma_transport as rt
from support import SLOWNESS, assert_same, eventually, pattern
from support.traffic import LARGE, SMALL, flush, offer, pending


async def result_of(transfer):
    return await transfer


async def start(transfer):
    """Returns a task that is already awaiting it."""
    task = asyncio.create_task(result_of(transfer))
    await asyncio.sleep(0)
    return task


def test_awaiting_gives_the_result_and_does_not_block_the_loop(pair):
    async def main():
        receive = pair.b.irecv("w")
        tasks = [await start(receive), await start(receive)]
        assert not tasks[0].done()
        assert await pair.a.isend("w", pattern(LARGE)) is None
        assert await tasks[0] is await tasks[1] is await receive
        return await receive

    assert_same(asyncio.run(main()), pattern(LARGE))


def test_transfers_can_be_gathered(pair):
    tensors = [pattern(size, seed) for seed, size in enumerate([SMALL, LARGE] * 3)]

    async def main():
        receives = [pair.b.irecv("w") for _ in tensors]
        return await asyncio.gather(*receives, *(pair.a.isend("w", it) for it in tensors))

    for got, tensor in zip(asyncio.run(main())[:6], tensors, strict=True):
        assert_same(got, tensor)


def test_awaiting_raises_the_failure(pair):
    async def main():
        task = await start(pair.b.irecv("w", step=1))
        pair.a.abort(1, "diverged")
        await task

    with pytest.raises(rt.StepAbortedError, match="diverged"):
        asyncio.run(main())


@pytest.mark.parametrize("how", ["cancel", "wait_for"])
def test_cancelling_the_await_cancels_the_receive(pair, how):
    out = np.zeros(LARGE, np.uint8)
    receive = offer(pair.a, pair.b, "w", out)

    async def main():
        task = await start(receive)
        if how == "cancel":
            task.cancel()
        await asyncio.wait_for(task, 0.02 if how == "wait_for" else None)

    with pytest.raises(asyncio.CancelledError if how == "cancel" else TimeoutError):
        asyncio.run(main())
    assert isinstance(receive.exception(), rt.TransferCancelledError)
    pair.a.send("w", pattern(LARGE))
    assert_same(pair.b.recv("w"), pattern(LARGE))
    assert not out.any()


def test_a_send_still_awaited_when_the_loop_ends_is_cancelled(pair, caplog):
    send = pair.a.isend("w", pattern(LARGE))
    asyncio.run(start(send))
    assert isinstance(send.exception(), rt.TransferCancelledError)
    called = []
    send.add_done_callback(called.append)
    eventually(lambda: called)
    assert caplog.text == ""


def test_an_await_warns_and_times_out_by_the_endpoints_settings(members, caplog):
    a, b = members(timeout=0.1, stall_warning=0.02)
    with pytest.raises(rt.TransferTimeoutError, match=r"'w'.*after 0\.1 s"):
        asyncio.run(result_of(b.irecv("w")))
    assert "recv of 'w' from any member has waited" in caplog.text
    assert pending(a) == pending(b) == []


def test_a_transfer_cancelled_elsewhere_fails_its_await(pair):
    async def main():
        receive = pair.b.irecv("w")
        task = await start(receive)
        flush(pair.a, pair.b)
        receive.cancel()
        await task

    with pytest.raises(rt.TransferCancelledError):
        asyncio.run(main())


def test_asyncio_wait_takes_transfers(pair):
    async def main():
        one, two, failing = (pair.b.irecv("w", step=step) for step in range(3))
        assert await asyncio.wait([one, two], timeout=0.01) == (set(), {one, two})

        later = asyncio.get_running_loop().call_later
        later(0.01, lambda: pair.a.send("w", 2, step=1))
        assert await asyncio.wait([one, two], return_when=asyncio.FIRST_COMPLETED) == ({two}, {one})
        assert two.result() == 2

        later(0.01, pair.a.abort, 2)
        done, _ = await asyncio.wait([one, failing], return_when=asyncio.FIRST_EXCEPTION)
        assert done == {failing}

        later(0.01, lambda: pair.a.send("w", 1, step=0))
        assert await asyncio.wait([one, two]) == ({one, two}, set())
        return one.result()

    # In this mode the loop refuses what is done to it from other threads.
    assert asyncio.run(main(), debug=True) == 1


def test_a_callback_that_blocks_holds_up_no_await(pair):
    entered, released = threading.Event(), threading.Event()
    pair.b.irecv("block").add_done_callback(lambda _: (entered.set(), released.wait()))
    pair.a.send("block", 0)

    async def main():
        task = await start(pair.b.irecv("w"))
        pair.a.send("w", 1)
        await asyncio.wait([task], timeout=5 * SLOWNESS)
        return task.done() and task.result()

    try:
        assert entered.wait(10 * SLOWNESS)
        assert asyncio.run(main()) == 1
    finally:
        released.set()


def test_many_idle_awaits_log_one_line_at_each_doubling(members, caplog):
    _, b = members(stall_warning=1)

    async def main():
        receives = [b.irecv(f"w{index}", 0) for index in range(200)]
        tasks = [asyncio.create_task(result_of(receive)) for receive in receives]
        while not caplog.records:
            await asyncio.sleep(0.01)
        await asyncio.sleep(0.1)
        assert not any(task.done() for task in tasks)

    asyncio.run(main())
    assert "from worker:0 has waited 1 s" in caplog.messages[0]
    assert "like it: 199 more" in caplog.messages[0]
    # A pause of the machine may have let in another round.
    assert len(caplog.messages) <= 4
