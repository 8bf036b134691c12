"""A time-out holds although the peer has frozen in the middle of the payload."""

import asyncio
import contextlib
import math
import os
import signal
from pathlib import Path

import numpy as np
import pytest
from remote_process import SMALL, await_link, converse, give, take

import rdma_transport as rt
from support import SLOWNESS, assert_same, eventually, loopback_cluster, pattern
from support.traffic import received

pytestmark = pytest.mark.slow

# Much more than a link's buffers hold.
SIZE = (48 << 20) // SLOWNESS**2
WRITING = ("verbs", "ofi")


def size_for(link):
    """A frozen process is granted nothing more, and grants nothing more than one segment."""
    return min(SIZE, 4 << 20) if link in WRITING else SIZE


@pytest.fixture
def ends(endpoint, member, link):
    """With no peer_timeout, nothing else can end a wait."""
    cluster = loopback_cluster()
    me = endpoint(cluster, rank=0, transport=link, peer_timeout=math.inf)
    sleeper = member(cluster, 1)
    converse(me, sleeper, 1, SMALL)
    return me, sleeper


def await_stop(sleeper):
    eventually(lambda: "\tT (" in Path(f"/proc/{sleeper.process.pid}/status").read_text())


def strided(tensor):
    spread = np.empty(2 * tensor.size, tensor.dtype)[::2]
    spread[:] = tensor
    return spread


def send_a_part_and_freeze(me, size, step=None):
    """A strided tensor is copied through the link, which takes this process's help."""
    eventually(lambda: received(me, "TENSOR_REQUEST"))
    me.sending = me.isend("w", strided(pattern(size)), 0, step=step)
    os.kill(os.getpid(), signal.SIGSTOP)


def time_out_blocking(transfer):
    rt.wait_all([transfer], 0.1)


def time_out_awaiting(transfer):
    async def main():
        async with asyncio.timeout(0.1):
            await transfer

    asyncio.run(main())


both_ways = pytest.mark.parametrize("time_out", [time_out_blocking, time_out_awaiting])


@both_ways
def test_a_receive_into_out_times_out_and_leaves_out_alone(ends, link, time_out):
    me, sleeper = ends
    out = np.zeros(size_for(link), np.uint8)
    receive = me.irecv("w", 1, out=out)
    sleeper.order(send_a_part_and_freeze, out.size)
    await_stop(sleeper)
    eventually(lambda: out[:64].any())
    assert not receive.cancel()
    with pytest.raises((TimeoutError, rt.PeerLostError)):
        time_out(receive)
    assert me.stats()["pending"] == []

    out[:] = 7
    sleeper.thaw()
    sleeper.outcome()
    if link not in WRITING:
        assert me.alive == ["worker:1"]
        take(me, "w", 1, SIZE)
    else:
        # The link was cut, and the loss of the tensor is told exactly once.
        await_link(me, 1)
        sleeper.ask(await_link, 0)
        if time_out is time_out_awaiting:
            with pytest.raises(rt.PeerLostError):
                me.recv("w", 1)
    sleeper.ask(give, "w", 0, SMALL, seed=3)
    take(me, "w", 1, SMALL, seed=3)
    assert (out == 7).all()


def offer(me, step=None, size=SIZE):
    me.offered = me.irecv("w", 0, out=np.empty(size, np.uint8), step=step)


def result_of_offer(me):
    return me.offered.wait()


@both_ways
@pytest.mark.parametrize("layout", ["dense", "strided"])
def test_a_send_is_withdrawn_or_delivered_whole(ends, link, time_out, layout):
    me, sleeper = ends
    size = size_for(link)
    sleeper.ask(offer, size=size)
    eventually(lambda: received(me, "TENSOR_REQUEST"))
    sleeper.freeze()
    tensor = strided(pattern(size)) if layout == "strided" else pattern(size)
    send = me.isend("w", tensor, 1)
    with contextlib.suppress(TimeoutError, rt.PeerLostError):
        time_out(send)
    tensor[:] = 0
    assert send.done()

    sleeper.thaw()
    if link == "verbs":
        # A card writes without its host's help.
        assert send.exception() is None
        assert_same(sleeper.ask(result_of_offer), pattern(size))
    elif link == "ofi":
        # A provider in software takes no write while its process is frozen, so the link was cut.
        assert isinstance(send.exception(), rt.PeerLostError)
        with contextlib.suppress(rt.PeerLostError):
            assert_same(sleeper.ask(result_of_offer), pattern(size))
        return
    else:
        assert send.cancelled()
        with pytest.raises(rt.TransferCancelledError, match="by the sender"):
            sleeper.ask(result_of_offer)
    converse(me, sleeper, 1)


def read_a_part_and_freeze(me):
    out = np.zeros(4 * SIZE, np.uint8)
    me.offered = me.irecv("w", 0, out=out)
    while not out[0]:
        me.offered.done()
    os.kill(os.getpid(), signal.SIGSTOP)
    return me.offered.wait().all()


@pytest.mark.parametrize("link", ["shm"])
def test_a_send_that_a_frozen_peer_was_reading_can_be_freed(ends):
    me, sleeper = ends
    sleeper.order(read_a_part_and_freeze)
    send = me.isend("w", np.ones(4 * SIZE, np.uint8), 1)
    await_stop(sleeper)
    try:
        time_out_blocking(send)
    except rt.TransferTimeoutError:
        sleeper.thaw()
        with pytest.raises(rt.TransferCancelledError, match="by the sender"):
            sleeper.outcome()
    else:
        sleeper.thaw()
        assert sleeper.outcome()
    converse(me, sleeper, 1)


def ask_for_both_and_freeze(me, announced):
    eventually(lambda: received(me, "BUFFER_REQUEST") == announced)
    receives = [me.irecv("w", 0, out=np.empty(SIZE, np.uint8)), me.irecv("empty", 0)]
    os.kill(os.getpid(), signal.SIGSTOP)
    return receives[1].wait().size


@pytest.mark.parametrize("link", ["tcp"])
def test_an_empty_send_behind_a_stuck_one_is_not_called_withdrawn(ends):
    me, sleeper = ends
    # These use up the receiver's room, so that even an empty tensor is announced.
    for size in [60_000] * 145 + [0] * 300:
        me.send("unwanted", np.zeros(size, np.uint8), 1)
    sends = [me.isend("w", np.zeros(SIZE, np.uint8), 1), me.isend("empty", np.zeros(0), 1)]
    sleeper.order(
        ask_for_both_and_freeze, me.stats()["peers"]["worker:1"]["sent"]["BUFFER_REQUEST"]
    )
    await_stop(sleeper)
    eventually(lambda: received(me, "BUFFER_RESPONSE") >= 2)
    time_out_blocking(sends[1])
    sleeper.thaw()
    assert sleeper.outcome() == 0


@pytest.mark.parametrize("sending", [False, True])
def test_an_abort_ends_a_transfer_that_nobody_waits_for(ends, link, sending):
    me, sleeper = ends
    if sending:
        sleeper.ask(offer, 7)
        eventually(lambda: received(me, "TENSOR_REQUEST"))
        sleeper.freeze()
        transfer = me.isend("w", strided(pattern(SIZE)), 1, step=7)
    else:
        out = np.zeros(size_for(link), np.uint8)
        transfer = me.irecv("w", 1, out=out, step=7)
        sleeper.order(send_a_part_and_freeze, out.size, 7)
        await_stop(sleeper)
        eventually(lambda: out[:64].any())
    me.abort(7)
    eventually(lambda: me.stats()["pending"] == [])
    # A card may have written all of it without its host's help.
    if link not in WRITING or transfer.exception():
        assert isinstance(transfer.exception(), rt.StepAbortedError)
    sleeper.thaw()
    if not sending:
        out[:] = 7
        sleeper.outcome()
    if link not in WRITING:
        assert me.alive == ["worker:1"]
        converse(me, sleeper, 1)
    assert sending or (out == 7).all()
