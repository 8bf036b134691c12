"""A member is killed or frozen, and comes back."""

import ctypes
import socket
import time

import numpy as np
import pytest
from cluster.callers import Talk, port_of
from remote_process import LARGE, PEER_TIMEOUT, SMALL, await_link, await_loss, converse, give, take

import rdma_transport as rt
from support import SLOWNESS, eventually, loopback_cluster, pattern
from support.stopwatch import stopwatch


def every_kind_of_wait(me, rank):
    return [
        me.irecv("unsent", rank),
        me.irecv("offered", rank, out=np.zeros(LARGE, np.uint8)),
        me.isend("unwanted", pattern(LARGE), rank),
    ]


def assert_lost(transfers, name, why):
    for transfer in transfers:
        with pytest.raises(rt.PeerLostError, match=why) as failure:
            transfer.wait()
        assert failure.value.peer == name


@pytest.mark.parametrize("fate", ["kill", pytest.param("freeze", marks=pytest.mark.slow)])
def test_a_loss_is_noticed_in_time_and_the_survivors_go_on(endpoint, member, link, fate, caplog):
    cluster = loopback_cluster(3)
    timeout = PEER_TIMEOUT if fate == "freeze" else 30 * SLOWNESS
    me = endpoint(cluster, rank=0, transport=link, peer_timeout=timeout)
    victim, survivor = (member(cluster, rank, peer_timeout=timeout) for rank in (1, 2))
    converse(me, victim, 1, SMALL)
    converse(me, survivor, 2, SMALL)
    victim.ask(give, "link", 2, SMALL)
    survivor.ask(take, "link", 1, SMALL)
    doomed, from_anyone = every_kind_of_wait(me, 1), me.irecv("anyone")
    survivor.order(take, "unsent", 1)

    with stopwatch() as waited:
        getattr(victim, fate)()
        assert_lost(doomed, "worker:1", "peer_timeout" if fate == "freeze" else "worker:1 is lost")
        with pytest.raises(rt.PeerLostError):
            survivor.outcome()
    if fate == "kill":
        assert waited.running < 2 * SLOWNESS
    else:
        # The last heartbeat came at most a quarter of the time-out before the freeze.
        assert waited.elapsed > timeout / 2
        assert waited.running < timeout + SLOWNESS

    assert me.alive == ["worker:2"]
    eventually(lambda: "worker:0 lost worker:1" in caplog.text)
    later = [*every_kind_of_wait(me, 1), me.isend("small", 1, 1)]
    assert all(transfer.done() for transfer in later)
    assert_lost(later, "worker:1", "worker:1 is lost")
    survivor.ask(give, "anyone", 0)
    assert (from_anyone.wait().size, from_anyone.peer) == (LARGE, "worker:2")
    converse(me, survivor, 2)
    # A buffered send ends in the background, perhaps after its receiver has returned.
    eventually(lambda: (me.stats()["pending"], me.stats()["buffered_bytes"]) == ([], 0))


def hold_the_interpreter(me, seconds):
    ctypes.PyDLL(None).usleep(int(seconds * 1e6))


@pytest.mark.slow
def test_a_member_that_holds_the_gil_beyond_peer_timeout_is_not_lost(endpoint, member, link):
    cluster = loopback_cluster()
    me = endpoint(cluster, rank=0, transport=link, peer_timeout=PEER_TIMEOUT)
    busy = member(cluster, 1, peer_timeout=PEER_TIMEOUT)
    converse(me, busy, 1, SMALL)
    waiting = me.irecv("w", 1)
    busy.ask(hold_the_interpreter, 1.5 * PEER_TIMEOUT)
    busy.ask(give, "w", 0, SMALL)
    assert waiting.wait().size == SMALL


@pytest.mark.slow
def test_a_job_that_is_suspended_whole_loses_nobody(member):
    cluster = loopback_cluster()
    a, b = (member(cluster, rank, peer_timeout=PEER_TIMEOUT) for rank in (0, 1))
    a.ask(give, "held", 1)
    a.ask(give, "link", 1, SMALL)
    b.ask(take, "link", 0, SMALL)
    a.freeze()
    b.freeze()
    time.sleep(1.5 * PEER_TIMEOUT)
    a.thaw()
    b.thaw()
    b.ask(take, "held", 0)


@pytest.mark.parametrize("rank", [0, 1], ids=["lower", "higher"])
def test_a_successor_is_linked_unasked_and_follows_its_predecessor(endpoint, member, link, rank):
    cluster = loopback_cluster()
    me = endpoint(cluster, rank=1 - rank, transport=link)
    first = member(cluster, rank)
    first.ask(give, "small", me.rank, SMALL, seed=1)
    first.ask(give, "large", me.rank, seed=1)
    give(me, "owed", rank, seed=1)
    me.abort(1, "before the loss")
    first.ask(rt.Endpoint.abort, 2, "by the predecessor")
    converse(me, first, rank, SMALL)
    first.kill()
    await_loss(me, rank)
    me.abort(3, "during the loss")

    second = member(cluster, rank)
    await_link(me, rank)
    give(me, "flush", rank, SMALL)
    second.ask(take, "flush", me.rank, SMALL)
    for step, reason in enumerate(["before the loss", "by the predecessor", "during the loss"], 1):
        # A send to itself involves no peer, so the successor must know the abort already.
        with pytest.raises(rt.StepAbortedError, match=reason):
            second.ask(give, "w", rank, SMALL, step=step)
    second.ask(give, "small", me.rank, SMALL, seed=2)
    second.ask(give, "large", me.rank, seed=2)
    for seed in (1, 2):
        take(me, "small", rank, SMALL, seed)
    with pytest.raises(rt.PeerLostError, match="this tensor was lost"):
        take(me, "large", rank)
    take(me, "large", rank, seed=2)
    give(me, "owed", rank, seed=2)
    second.ask(take, "owed", me.rank, seed=2)


@pytest.mark.slow
def test_a_thawed_member_links_again_and_no_tensor_takes_a_lost_ones_place(endpoint, member, link):
    cluster = loopback_cluster()
    me = endpoint(cluster, rank=0, transport=link, peer_timeout=4)
    sleeper = member(cluster, 1)
    sleeper.ask(give, "arrived", 0, SMALL)
    sleeper.ask(give, "announced", 0, seed=1)
    give(me, "announced", 1, seed=1)
    converse(me, sleeper, 1, SMALL)
    sleeper.freeze()
    # More than a ring, a queue pair or two socket buffers hold, so the last never leave.
    count = 1000
    for index in range(count):
        me.send("flood", np.full(1000, index), 1)
    await_loss(me, 1)
    sleeper.thaw()
    await_link(me, 1)
    sleeper.ask(await_link, 0)

    take(me, "arrived", 1, SMALL)
    sleeper.ask(give, "announced", 0, seed=2)
    with pytest.raises(rt.PeerLostError):
        me.recv("announced", 1)
    take(me, "announced", 1, seed=2)
    give(me, "announced", 1, seed=2)
    with pytest.raises(rt.PeerLostError):
        sleeper.ask(take, "announced", 0)
    sleeper.ask(take, "announced", 0, seed=2)

    me.send("flood", np.full(1000, count), 1)
    outcomes = sleeper.ask(receive_flood, count + 1)
    assert all(outcome in (place, None) for place, outcome in enumerate(outcomes))
    assert None in outcomes
    assert outcomes[-1] == count


def receive_flood(me, count):
    """Each tensor's value, or None where it was lost."""
    outcomes = []
    for _ in range(count):
        try:
            (value,) = set(me.recv("flood", 0).tolist())
        except rt.PeerLostError:
            value = None
        outcomes.append(value)
    return outcomes


@pytest.mark.slow
def test_a_member_killed_in_mid_payload_never_yields_a_torn_tensor(endpoint, member, link):
    size = (64 << 20) // SLOWNESS**2
    cluster = loopback_cluster()
    me = endpoint(cluster, rank=0, transport=link)
    victim = member(cluster, 1)
    victim.order(stream, size)
    out = np.zeros(size, np.uint8)
    me.recv("stream", 1, out=out)
    receives = [me.irecv("stream", 1) for _ in range(4)]
    rt.wait_any(receives)
    victim.kill()
    for value, receive in enumerate(receives, 1):
        try:
            tensor = receive.wait()
        except rt.PeerLostError:
            continue
        assert tensor.min() == tensor.max() == value
    with pytest.raises(rt.PeerLostError):
        for _ in range(100):
            me.recv("stream", 1, out=out)


def stream(me, size):
    tensor = np.empty(size, np.uint8)
    for value in range(100):
        tensor[:] = value
        me.isend("stream", tensor, 0).wait()


@pytest.mark.parametrize("link", ["tcp"])
@pytest.mark.parametrize("cause", ["busy", "stranger"])
def test_a_refused_redial_does_not_hide_why_a_member_was_lost(endpoint, member, link, cause):
    cluster = loopback_cluster()
    me, victim = endpoint(cluster, rank=0, transport=link), member(cluster, 1)
    converse(me, victim, 1, SMALL)
    victim.kill()
    await_loss(me, 1)
    with socket.create_server(("127.0.0.1", port_of(cluster["worker"][1]))) as squatter:
        squatter.settimeout(10)
        # The second call shows that the first refusal has been read.
        for _ in range(2):
            with Talk(squatter.accept()[0]) as talk:
                talk.hear()
                talk.say({"type": "refuse", "cause": cause, "reason": "not now"})
    for source in (None, 1):
        with pytest.raises(rt.PeerLostError, match="worker:1 is lost: its process ended"):
            me.recv("w", source)
