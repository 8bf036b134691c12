"""Which send meets which receive."""

import numpy as np
import pytest

import rdma_transport as rt
from support import assert_same, eventually, loopback_cluster, pattern
from support.traffic import LARGE, SMALL, assert_idle, both_sizes, flush, offer

MIXED = [LARGE, SMALL, SMALL, LARGE, LARGE + 1, 0, LARGE - 1, SMALL]


def test_a_channel_keeps_its_order_when_the_sender_comes_first(pair):
    tensors = [pattern(size, seed) for seed, size in enumerate(MIXED)]
    for tensor in tensors:
        pair.a.send("w", tensor)
    for tensor in tensors:
        assert_same(pair.b.recv("w"), tensor)
    assert_idle(pair.a, pair.b)


@pytest.mark.parametrize("into", ["pool", "out", "any source"])
def test_a_channel_keeps_its_order_when_the_receiver_comes_first(pair, into):
    tensors = [pattern(size, seed) for seed, size in enumerate(MIXED)]
    source = None if into == "any source" else 0
    receives = [
        pair.b.irecv("w", source, out=np.zeros_like(tensor) if into == "out" else None)
        for tensor in tensors
    ]
    flush(pair.b, pair.a)
    rt.wait_all([pair.a.isend("w", tensor) for tensor in tensors])
    for got, tensor in zip(rt.wait_all(receives), tensors, strict=True):
        assert_same(got, tensor)
    assert_idle(pair.a, pair.b)


def test_a_key_may_change_its_size_and_dtype_from_one_tensor_to_the_next(pair):
    for seed, size in enumerate([LARGE, LARGE, 2 * LARGE, LARGE // 2, 8, 0, LARGE]):
        tensor = pattern(size, seed).view(["u1", "i4", "f8"][seed % 3])
        receive = pair.b.irecv("w", 0)
        flush(pair.b, pair.a)
        pair.a.send("w", tensor)
        assert_same(receive.wait(), tensor)


@both_sizes
def test_an_unexpected_tensor_does_not_hold_up_other_keys(pair, size):
    keys = ["w", "W", "w ", "w\0", "w\0x", "权重", "a;b/c:0"]
    for seed, key in enumerate(keys):
        pair.a.send(key, pattern(size, seed))
    for seed, key in reversed(list(enumerate(keys))):
        assert_same(pair.b.recv(key), pattern(size, seed))


@both_sizes
def test_steps_are_separate_and_come_in_any_order(pair, size):
    steps = [2**64 - 1, None, 0, 2**32, 1, 2**63, 2**31]
    for seed, step in enumerate(steps):
        pair.a.send("w", pattern(size, seed), step=step)
    for seed, step in reversed(list(enumerate(steps))):
        assert_same(pair.b.recv("w", step=step), pattern(size, seed))


def test_a_finished_step_can_be_used_again_and_by_a_numpy_integer(pair):
    for value in range(3):
        pair.a.send("w", value, step=np.uint64(2**64 - 1))
        assert pair.b.recv("w", step=2**64 - 1) == value


@both_sizes
def test_the_two_directions_are_separate_channels(pair, size):
    pair.a.send("w", pattern(size, 1))
    pair.b.send("w", pattern(size, 2))
    assert_same(pair.a.recv("w"), pattern(size, 2))
    assert_same(pair.b.recv("w"), pattern(size, 1))


@both_sizes
def test_scopes_have_their_own_keys(pair, size):
    pair.a.send("abc", pattern(size, 1))
    pair.a.scope("a").send("bc", pattern(size, 2))
    pair.a.scope("ab").send("c", pattern(size, 3))
    pair.a.scope("a").send("abc", pattern(size, 4))
    assert_same(pair.b.scope("a").recv("abc"), pattern(size, 4))
    assert_same(pair.b.scope("ab").irecv("c").wait(), pattern(size, 3))
    assert_same(pair.b.scope("a").recv("bc"), pattern(size, 2))
    assert_same(pair.b.recv("abc"), pattern(size, 1))


@both_sizes
def test_a_receive_from_anyone_tells_who_sent_and_keeps_each_senders_order(members, size):
    receiver, *senders = members(3)
    receives = [receiver.irecv("w") for _ in range(2)]
    assert [receive.peer for receive in receives] == [None, None]
    for turn in range(2):
        for sender in senders:
            sender.send("w", pattern(size, 10 * sender.rank + turn), 0)
    receives += [receiver.irecv("w") for _ in range(2)]
    rt.wait_all(receives)
    for sender in senders:
        first, second = (receive.wait() for receive in receives if receive.peer == sender.name)
        assert_same(first, pattern(size, 10 * sender.rank))
        assert_same(second, pattern(size, 10 * sender.rank + 1))


def test_a_named_source_passes_over_other_senders(members):
    receiver, one, two = members(3)
    one.send("w", 1, 0)
    flush(one, receiver)
    receive = receiver.irecv("w", 2)
    assert not receive.done()
    two.send("w", 2, 0)
    assert receive.wait() == 2
    assert receiver.recv("w") == 1


@both_sizes
def test_an_older_receive_from_anyone_goes_before_a_named_one(pair, size):
    older = pair.b.irecv("w")
    younger = pair.b.irecv("w", 0, out=np.zeros(size, np.uint8))
    flush(pair.b, pair.a)
    pair.a.send("w", pattern(size, 1))
    pair.a.send("w", pattern(size, 2))
    assert_same(older.wait(), pattern(size, 1))
    assert_same(younger.wait(), pattern(size, 2))


def test_an_offer_is_not_filled_by_another_step_or_scope(pair):
    receive = offer(pair.a, pair.b, "w", np.zeros(LARGE, np.uint8), step=0)
    pair.a.send("w", pattern(LARGE, 1))
    pair.a.send("w", pattern(LARGE, 2), step=1)
    pair.a.scope("other").send("w", pattern(LARGE, 3), step=0)
    pair.a.send("w", pattern(LARGE, 4), step=0)
    assert_same(receive.wait(), pattern(LARGE, 4))


@both_sizes
def test_an_endpoint_sends_to_itself_in_either_order(pair, size):
    tensor = pattern(size, 1)
    pair.a.send("w", tensor, pair.a.name)
    tensor[:] = 0
    assert_same(pair.a.recv("w"), pattern(size, 1))

    out = np.zeros(2 * size, np.uint8)[::-2]
    receive = pair.a.irecv("w", pair.a.rank, out=out)
    pair.a.isend("w", pattern(size, 2), pair.a.rank).wait()
    assert receive.wait() is out
    assert receive.peer == pair.a.name
    assert_same(out, pattern(size, 2))


def test_every_spelling_of_a_peer_names_the_same_member(pair):
    def spellings(task):
        device = f"/job:worker/replica:0/task:{task}"
        return [f"worker:{task}", device, f"{device}/device:GPU:0", task, np.int64(task)]

    for value, destination in enumerate(spellings(1)):
        pair.a.send("w", value, destination)
    assert [pair.b.recv("w", source) for source in reversed(spellings(0))] == [0, 1, 2, 3, 4]


def test_a_send_needs_a_destination_among_several(members):
    sender, _, receiver = members(3)
    with pytest.raises(rt.ConfigError, match="needs a dst"):
        sender.send("w", 1)
    sender.send(rt.Key("w", dst=2), 2)
    assert receiver.recv("w") == 2


def test_sends_made_before_the_peer_exists_are_delivered(endpoint, link):
    cluster = loopback_cluster()
    sender = endpoint(cluster, rank=0, transport=link)
    for seed, size in enumerate(MIXED):
        tensor = pattern(size, seed)
        sender.send("w", tensor)
        tensor[:] = 0
    assert sender.alive == []
    receiver = endpoint(cluster, rank=1, transport=link)
    for seed, size in enumerate(MIXED):
        assert_same(receiver.recv("w"), pattern(size, seed))
    assert_idle(sender)


def test_a_receive_made_before_the_peer_exists_is_served(endpoint, link):
    cluster = loopback_cluster()
    receive = endpoint(cluster, rank=1, transport=link).irecv("w", 0, out=np.zeros(LARGE, "u1"))
    endpoint(cluster, rank=0, transport=link).send("w", pattern(LARGE))
    assert_same(receive.wait(), pattern(LARGE))


def test_dead_arrives_as_dead_in_its_turn_and_leaves_out_alone(pair):
    out = pattern(LARGE, 1)
    receive = offer(pair.a, pair.b, "w", out)
    for tensor in (rt.DEAD, pattern(LARGE, 2), rt.DEAD, rt.DEAD):
        pair.a.send("w", tensor)
    assert receive.wait() is rt.DEAD
    assert_same(pair.b.recv("w"), pattern(LARGE, 2))
    assert pair.b.recv("w") is rt.DEAD
    assert pair.b.recv("w", out={"x": out}) is rt.DEAD
    assert_same(out, pattern(LARGE, 1))


@pytest.mark.parametrize("link", ["shm"])
@pytest.mark.parametrize(("size", "linked"), [(9, 8), (10, 1)])
def test_a_receive_from_anyone_dials_everyone_only_in_a_small_cluster(members, size, linked):
    me, *others = members(size)
    receive = me.irecv("w")
    others[-1].send("w", 1, 0)
    assert receive.wait() == 1
    flush(me, others[-1])
    eventually(lambda: len(me.alive) == linked)
