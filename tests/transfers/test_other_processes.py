"""Transfers with a process that is frozen, killed, or aborts its step."""

from pathlib import Path

import numpy as np
import pytest

import rdma_transport as rt
from support import SLOWNESS, assert_same, eventually, free_ports, loopback_cluster, pattern
from support.traffic import LARGE, received

SQUEEZE = (
    "/job:worker/replica:0/task:0/gpu:0;32e08a6a58e99259;/job:ps/replica:0/task:0/cpu:0;"
    "edge_103_report_uninitialized_variables/boolean_mask/Squeeze;0:0;88118325191660910"
)

# Between processes, shm streams the first size and reads the second.
WRITING = ("verbs", "ofi")

each_path = pytest.mark.parametrize(
    ("link", "size"),
    [
        ("shm", LARGE),
        ("shm", 17 << 20),
        ("tcp", LARGE),
        # From 1 MiB, `out` itself is written to on any device.
        pytest.param("verbs", 1 << 20, marks=pytest.mark.verbs),
        pytest.param("ofi", 1 << 20, marks=pytest.mark.ofi),
    ],
)


def obey(parent, cluster, link):
    """Calls each function that it is given with its endpoint, and says what came of it."""
    with rt.Endpoint(cluster, "worker:0", transport=link, timeout=20 * SLOWNESS) as me:
        while order := parent.hear(60):
            try:
                parent.say(order[0](me, *order[1:]))
            except rt.TransportError as error:
                parent.say(error)
    return "closed"


def ask(other, *order):
    other.say(order)
    return other.hear()


def await_request(me):
    return eventually(lambda: received(me, "TENSOR_REQUEST"))


def send_pattern(me, key, size=LARGE):
    me.send(key, pattern(size))


def offer_out(me, size):
    me.kept = me.irecv("w", 1, out=np.zeros(size, np.uint8))


def await_anyone(me):
    me.kept = me.irecv("w")


def check_out(me, size):
    assert_same(me.kept.wait(), pattern(size))
    return "whole"


@pytest.fixture
def linked(endpoint, remote, link):
    """worker:1 here, and worker:0 in another process."""
    cluster = loopback_cluster()
    me = endpoint(cluster, rank=1, transport=link, peer_timeout=30)
    other = remote(obey, cluster, link)
    ask(other, send_pattern, "link", 1)
    me.recv("link")
    return me, other


@each_path
def test_a_sender_that_wakes_after_a_time_out_does_not_touch_out(linked, link, size):
    me, sender = linked
    out = np.zeros(size, np.uint8)
    receive = me.irecv("w", 0, out=out)
    ask(sender, await_request)
    sender.freeze()
    # It finds this order on waking, with the request in hand and the cancel still unread.
    sender.say((send_pattern, "w", size))
    with pytest.raises(rt.TransferTimeoutError):
        rt.wait_all([receive], 0.02)
    out[:] = 7
    assert me.alive == ([] if link in WRITING else ["worker:0"])
    sender.thaw()
    outcome = sender.hear()
    if link in WRITING:
        assert isinstance(outcome, rt.PeerLostError | None)
        eventually(lambda: me.alive)
        eventually(lambda: ask(sender, send_pattern, "again", size) is None)
        assert_same(me.recv("again"), pattern(size))
    else:
        assert_same(me.recv("w"), pattern(size))
    assert (out == 7).all()


@each_path
def test_a_recv_matched_to_a_frozen_sender_times_out_and_out_stays_untouched(linked, link, size):
    me, sender = linked
    ask(sender, send_pattern, "w", size)
    eventually(lambda: received(me, "BUFFER_REQUEST"))
    sender.freeze()
    out = np.zeros(size, np.uint8)
    with pytest.raises(rt.TransferTimeoutError):
        me.recv("w", 0, out=out, timeout=0.02)
    out[:] = 7
    sender.thaw()
    if link in WRITING:
        eventually(lambda: me.alive)
        eventually(lambda: ask(sender, send_pattern, "again", size) is None)
    assert_same(me.recv("again" if link in WRITING else "w"), pattern(size))
    assert (out == 7).all()


@pytest.mark.parametrize("link", ["tcp"])
def test_a_send_whose_payload_is_moving_cannot_be_cancelled(linked):
    me, receiver = linked
    more_than_sockets_hold = 48 << 20
    ask(receiver, offer_out, more_than_sockets_hold)
    await_request(me)
    receiver.freeze()
    send = me.isend("w", pattern(more_than_sockets_hold))
    assert not send.cancel()
    assert not send.done()
    receiver.thaw()
    send.wait()
    assert ask(receiver, check_out, more_than_sockets_hold) == "whole"


def longest_send_queue():
    """In bytes, among this process's TCP sockets."""
    mine = {it.resolve().name for it in Path("/proc/self/fd").iterdir()}
    sockets = [line.split() for line in Path("/proc/self/net/tcp").read_text().splitlines()[1:]]
    return max(int(it[4].split(":")[0], 16) for it in sockets if f"socket:[{it[9]}]" in mine)


@pytest.mark.parametrize("link", ["tcp"])
def test_a_sender_that_sleeps_leaves_the_kernel_a_long_backlog(linked):
    me, receiver = linked
    size = 48 << 20
    for _ in range(2):
        ask(receiver, offer_out, size)
        ask(receiver, send_pattern, "offered", 1)
        me.recv("offered")
        receiver.freeze()
        send = me.isend("w", pattern(size))
        eventually(lambda: longest_send_queue() > 512 << 10)
        receiver.thaw()
        send.wait()
        assert ask(receiver, check_out, size) == "whole"


@each_path
def test_a_send_cancelled_after_its_match_fails_that_receive_alone(linked, size):
    me, receiver = linked
    ask(receiver, await_anyone)
    receiver.freeze()
    assert me.isend("w", pattern(size, 1)).cancel()
    me.send("w", pattern(size))
    receiver.thaw()
    error = ask(receiver, check_out, size)
    assert isinstance(error, rt.TransferCancelledError)
    assert "by the sender" in str(error)
    assert_same(ask(receiver, rt.Endpoint.recv, "w"), pattern(size))


@each_path
def test_a_killed_peer_fails_what_waits_for_it(linked, size):
    me, other = linked
    ask(other, send_pattern, "arrived", 10)
    transfers = [
        me.irecv("w", 0, out=np.zeros(size)),
        me.irecv("x"),
        me.isend("y", pattern(size)),
    ]
    ask(other, await_request)
    eventually(lambda: received(me, "TENSOR_WRITE") == 2)
    other.kill()
    for transfer in transfers:
        with pytest.raises(rt.PeerLostError) as failure:
            transfer.wait()
        assert failure.value.peer == "worker:0"
    assert_same(me.recv("arrived"), pattern(10))


def abort_step(me, step):
    me.abort(step, "session closed")


@pytest.mark.parametrize("aborter", ["producer", "consumer"])
def test_a_step_aborted_while_a_request_waits_at_the_producer_kills_nobody(
    endpoint, remote, link, aborter
):
    addresses = [f"127.0.0.1:{port}" for port in free_ports(2)]
    cluster = {"ps": addresses[:1], "worker": addresses[1:]}
    consumer = endpoint(cluster, "ps:0", transport=link)
    producer = remote(obey, cluster, link)
    key = rt.Key.parse(SQUEEZE)
    out = np.zeros(LARGE, np.uint8)
    receive = consumer.irecv(key, out=out)
    assert ask(producer, await_request) == 1

    if aborter == "producer":
        ask(producer, abort_step, key.step)
    else:
        abort_step(consumer, key.step)
    with pytest.raises(rt.StepAbortedError, match="boolean_mask/Squeeze") as failure:
        receive.wait()
    assert (failure.value.step, failure.value.reason) == (88118325191660910, "session closed")
    consumer.send("told", 0)
    ask(producer, rt.Endpoint.recv, "told")
    assert isinstance(ask(producer, send_pattern, key), rt.StepAbortedError)
    assert not out.any()

    following = rt.Key.parse(SQUEEZE.replace("660910", "660911"))
    assert ask(producer, send_pattern, following) is None
    assert_same(consumer.recv(following, out=out), pattern(LARGE))
    assert consumer.alive == ["worker:0"]
    assert ask(producer) == "closed"
