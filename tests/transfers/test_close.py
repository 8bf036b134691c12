"""What closing does to transfers."""

import math
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import rdma_transport as rt
from support import assert_same, eventually, loopback_cluster, pattern
from support.traffic import LARGE, SMALL, flush, offer, pending, received


def test_close_cancels_pending_and_later_transfers(pair):
    out = np.zeros(LARGE, np.uint8)
    receive = offer(pair.a, pair.b, "w", out)
    scope = pair.b.scope("s")
    with ThreadPoolExecutor(1) as thread:
        blocked = thread.submit(scope.recv, "x")
        eventually(lambda: len(pending(pair.b)) == 2)
        pair.b.close()
        assert isinstance(blocked.exception(), rt.TransferCancelledError)
    for call in (
        receive.wait,
        lambda: pair.b.send("w", 1),
        lambda: pair.b.recv("w"),
        lambda: scope.isend("w", 1).wait(),
        lambda: pair.b.abort(1),
    ):
        with pytest.raises(rt.TransferCancelledError, match="closed"):
            call()
    pair.b.close()
    assert (pair.b.alive, pending(pair.b)) == ([], [])
    assert not out.any()


def test_close_declines_what_it_has_not_claimed(pair):
    send = pair.a.isend("w", pattern(LARGE))
    pair.a.send("x", pattern(LARGE))
    flush(pair.a, pair.b)
    pair.b.close()
    with pytest.raises(rt.PeerLostError) as failure:
        send.wait()
    assert failure.value.peer == "worker:1"
    eventually(lambda: pair.a.stats()["buffered_bytes"] == 0)


def test_close_delivers_what_was_sent_to_a_receiver_that_asks_later(pair, caplog):
    pair.a.send("w", pattern(LARGE, 1))
    send = pair.a.isend("w", pattern(LARGE, 2))
    pair.a.send("w", pattern(SMALL, 3))
    with ThreadPoolExecutor(1) as thread:
        closing = thread.submit(pair.a.close)
        eventually(lambda: received(pair.b, "GOODBYE"))
        assert not closing.done()
        for seed, size in enumerate([LARGE, LARGE, SMALL], start=1):
            assert_same(pair.b.recv("w"), pattern(size, seed))
        closing.result()
    assert send.wait() is None
    assert caplog.text == ""


def test_close_delivers_to_a_receiver_that_starts_later(endpoint, link):
    cluster = loopback_cluster()
    sender = endpoint(cluster, rank=0, transport=link)
    sender.send("w", pattern(SMALL))
    sender.send("w", pattern(LARGE))
    with ThreadPoolExecutor(1) as thread:
        closing = thread.submit(sender.close)
        eventually(lambda: is_closing(sender))
        receiver = endpoint(cluster, rank=1, transport=link)
        assert_same(receiver.recv("w"), pattern(SMALL))
        assert_same(receiver.recv("w"), pattern(LARGE))
        closing.result()


def is_closing(endpoint):
    try:
        endpoint.isend("probe", 0, endpoint.rank).wait()
        endpoint.recv("probe", endpoint.rank)
    except rt.TransferCancelledError:
        return True
    return False


def test_what_has_arrived_can_be_received_after_its_sender_has_left(pair):
    for value in range(3):
        pair.a.send("w", value)
    pair.a.close()
    eventually(lambda: not pair.b.alive)
    assert [pair.b.recv("w"), pair.b.recv("w", 0), pair.b.irecv("w").wait()] == [0, 1, 2]
    for call in (
        lambda: pair.b.recv("w"),
        lambda: pair.b.recv("w", 0),
        lambda: pair.b.send("w", 1),
    ):
        with pytest.raises(rt.PeerLostError, match="worker:0"):
            call()


def test_close_logs_what_it_could_not_deliver_and_no_later_tensor_takes_its_place(pair, caplog):
    pair.a.send("undelivered", pattern(LARGE), step=4)
    pair.a.send("undelivered", 2, step=4)
    flush(pair.a, pair.b)
    pair.a.close(0.02)
    assert "undelivered" in caplog.text
    eventually(lambda: not pair.b.alive)
    with pytest.raises(rt.PeerLostError):
        pair.b.recv("undelivered", step=4)
    assert pair.b.recv("undelivered", step=4) == 2


def test_two_members_that_close_with_tensors_for_each_other_do_not_wait(pair):
    sends = [member.isend("w", pattern(LARGE)) for member in (pair.a, pair.b)]
    with ThreadPoolExecutor(2) as threads:
        list(threads.map(lambda member: member.close(float("inf")), (pair.a, pair.b)))
    assert all(isinstance(send.exception(), rt.TransportError) for send in sends)


def test_a_tensor_left_for_the_endpoint_itself_does_not_hold_up_close(pair):
    send = pair.a.isend("w", pattern(LARGE), 0)
    pair.a.close(float("inf"))
    assert isinstance(send.exception(), rt.TransferCancelledError)


def test_leaving_a_with_block_by_an_exception_does_not_wait(members):
    a, b = members(timeout=float("inf"))
    with pytest.raises(ZeroDivisionError), a as entered:
        assert entered is a
        send = a.isend("w", pattern(LARGE))
        flush(a, b)
        raise ZeroDivisionError
    assert isinstance(send.exception(), rt.TransferCancelledError)


def test_a_receive_from_anyone_fails_only_when_all_the_others_have_left(members):
    me, one, two = members(3)
    flush(one, me)
    flush(two, me)
    served, unserved, named = me.irecv("w"), me.irecv("w"), me.irecv("x", 1)
    one.close()
    with pytest.raises(rt.PeerLostError):
        named.wait()
    eventually(lambda: me.alive == ["worker:2"])
    two.send("w", 2, 0)
    assert served.wait() == 2
    assert not unserved.done()
    two.close()
    with pytest.raises(rt.PeerLostError, match="worker:1, worker:2"):
        unserved.wait()


def test_out_is_left_alone_after_a_close_in_mid_flight(pair):
    out = np.zeros(10 * LARGE, np.uint8)
    receive = offer(pair.a, pair.b, "w", out)
    send = pair.a.isend("w", pattern(out.size))
    pair.b.close(0)
    assert receive.done()
    if not receive.exception():
        assert_same(out, pattern(out.size))
    out[:] = 7
    assert isinstance(rt.wait_any([send]).exception(), rt.PeerLostError | None)
    assert (out == 7).all()


def test_close_ends_the_calls_to_a_member_that_never_started(endpoint):
    # The calls have no deadline, so one that outlived its close would hang this test.
    for pause in range(150):
        me = endpoint(loopback_cluster(), rank=0, connect_timeout=math.inf)
        receive = me.irecv("w", 1)
        time.sleep(pause % 30 * 50e-6)
        me.close(0)
        assert isinstance(receive.exception(), rt.TransferCancelledError)


def test_close_callbacks_can_still_send_and_one_that_fails_is_logged(pair, caplog):
    called = []
    pair.a.add_close_callback(lambda: 1 / 0)
    pair.a.add_close_callback(lambda: pair.a.send("last", 7))
    pair.a.add_close_callback(removed := lambda: called.append("removed"))
    pair.a.remove_close_callback(removed)
    pair.a.remove_close_callback(removed)
    with pytest.raises(TypeError, match="must be callable"):
        pair.a.add_close_callback(None)
    receive = pair.b.irecv("last", 0)
    pair.a.close()
    assert receive.wait() == 7
    assert "a close callback of worker:0 failed" in caplog.text
    pair.b.add_close_callback(lambda: called.append("in haste"))
    pair.b.close(0)
    assert called == []
