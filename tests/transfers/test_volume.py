"""Sizes at which the path changes, and many transfers at once."""

import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import rdma_transport as rt
from support import SLOWNESS, assert_same, pattern
from support.traffic import LARGE, SMALL, assert_idle, flush, offer, received

KIB = 1 << 10
EAGER_LIMITS = {"shm": 64 * KIB, "tcp": 64 * KIB, "verbs": 8 * KIB, "ofi": 8 * KIB}


@pytest.mark.parametrize("first", ["sender", "receiver"])
def test_sizes_around_every_limit_arrive_whole_and_no_further(pair, first):
    for limit in (1, 8, 16, 64, 96, 128, 256, 512, 1024, 2048):
        for size in (limit * KIB - 1, limit * KIB, limit * KIB + 1):
            tensor = pattern(size + 1, size)[1:]
            fenced = np.zeros(size + 6, np.uint8)
            if first == "sender":
                pair.a.send("w", tensor)
                assert_same(pair.b.recv("w"), tensor)
                continue
            receive = pair.b.irecv("w", 0, out=fenced[3:-3])
            flush(pair.b, pair.a)
            pair.a.send("w", tensor)
            assert_same(receive.wait(), tensor)
            assert not fenced[:3].any()
            assert not fenced[-3:].any()


def test_a_tensor_is_one_message_up_to_the_eager_limit(pair):
    limit = EAGER_LIMITS[pair.link]
    for size, announcements in ((limit, 0), (limit + 1, 1)):
        pair.a.send("w", pattern(size))
        assert_same(pair.b.recv("w"), pattern(size))
        assert received(pair.b, "BUFFER_REQUEST") == announcements


def test_a_backlog_does_not_slow_the_keys_that_are_claimed(pair):
    size = EAGER_LIMITS[pair.link]
    for seed in range((9 << 20) // size):
        pair.a.send("backlog", pattern(size, seed))
    # Enough of them for some to have the same hash.
    keys = [f"w{index}" for index in range(20 if pair.link in ("verbs", "ofi") else 1000)]
    announced = []
    for step in range(5):
        for key in keys:
            pair.a.send(key, pattern(size, step), step=step)
            assert_same(pair.b.recv(key, step=step), pattern(size, step))
        announced.append(received(pair.b, "BUFFER_REQUEST"))
    assert announced[0] > len(keys)
    assert announced == announced[:1] * 5


def test_small_tensors_beyond_the_receivers_room_wait_at_the_sender(pair):
    size = EAGER_LIMITS[pair.link]
    count = (9 << 20) // size
    for seed in range(count):
        pair.a.send("w", pattern(size, seed))
    flush_send = pair.a.isend("other", 1)
    assert pair.b.recv("other") == 1
    flush_send.wait()
    assert pair.a.stats()["buffered_bytes"] >= 1 << 20
    for seed in range(count):
        assert_same(pair.b.recv("w"), pattern(size, seed))
    assert_idle(pair.a, pair.b)

    flush(pair.b, pair.a)
    announced = received(pair.b, "BUFFER_REQUEST")
    pair.a.send("w", pattern(size))
    assert_same(pair.b.recv("w"), pattern(size))
    assert received(pair.b, "BUFFER_REQUEST") == announced


@pytest.mark.parametrize(("share", "requests"), [(2, 0), (8, 1)])
def test_a_result_does_not_keep_the_buffer_of_a_far_larger_tensor(pair, share, requests):
    last = pattern(4 * LARGE)
    pair.a.send("w", last)
    pair.b.recv("w", 0)
    before = received(pair.b, "BUFFER_REQUEST")
    receive = offer(pair.a, pair.b, "w", None)
    smaller = pattern(last.size // share, 1)
    pair.a.send("w", smaller)
    assert_same(receive.wait(), smaller)
    assert received(pair.b, "BUFFER_REQUEST") - before == requests


@pytest.mark.parametrize("link", ["shm", "tcp"])
def test_each_of_many_keys_is_offered_a_buffer_of_its_last_size(pair):
    keys, tensor = [f"w{index}" for index in range(400)], pattern(65 * KIB)
    for key in keys:
        pair.a.send(key, tensor)
        pair.b.recv(key, 0)
    before = received(pair.a, "TENSOR_REQUEST")
    receives = [pair.b.irecv(key, 0) for key in keys]
    flush(pair.b, pair.a)
    assert received(pair.a, "TENSOR_REQUEST") - before == len(keys)
    rt.wait_all([pair.a.isend(key, tensor) for key in keys] + receives)


def test_thousands_of_small_transfers_can_be_in_flight(pair):
    steps = list(range(5000 // SLOWNESS))
    receives = [pair.b.irecv("w", 0, step=step) for step in steps]
    shuffled = random.Random(0).sample(steps, len(steps))
    rt.wait_all([pair.a.isend("w", step, step=step) for step in shuffled])
    assert rt.wait_all(receives) == steps
    assert_idle(pair.a, pair.b)


def test_many_large_transfers_cross_in_both_directions(pair):
    count, size = (80, 10 * KIB) if pair.link == "verbs" else (300, 70 * KIB)
    sends, receives = [], []
    for step in range(count):
        for sender, receiver in ((pair.a, pair.b), (pair.b, pair.a)):
            out = np.zeros(size, np.uint8) if step % 2 else None
            receives.append(receiver.irecv("w", sender.rank, step=step, out=out))
            sends.append(sender.isend("w", pattern(size, len(sends)), step=step))
    rt.wait_all(sends)
    for seed, got in enumerate(rt.wait_all(receives)):
        assert_same(got, pattern(size, seed))


def test_threads_converse_on_their_own_keys(pair):
    sizes = [SMALL, LARGE, SMALL, SMALL] * (10 // SLOWNESS)

    def ask(key):
        for seed, size in enumerate(sizes):
            pair.a.send(str(key), pattern(size, 100 * key + seed))
            assert_same(pair.a.recv(str(key), 1), ~pattern(size, 100 * key + seed))

    def answer(key):
        for _ in sizes:
            pair.b.send(str(key), ~pair.b.recv(str(key)))

    with ThreadPoolExecutor(12) as threads:
        for job in [threads.submit(role, key) for key in range(6) for role in (ask, answer)]:
            job.result()
    assert_idle(pair.a, pair.b)


def test_threads_that_share_a_channel_get_each_tensor_once_and_in_order(pair):
    count = 100 // SLOWNESS

    def produce(thread):
        for index in range(count):
            pair.a.send("w", np.full(1 if index % 5 else 10_000, thread * count + index))

    def consume():
        tensors = [pair.b.recv("w", 0) for _ in range(count)]
        assert all((tensor == tensor[0]).all() for tensor in tensors)
        return [int(tensor[0]) for tensor in tensors]

    with ThreadPoolExecutor(8) as threads:
        consumers = [threads.submit(consume) for _ in range(4)]
        list(threads.map(produce, range(4)))
        shares = [consumer.result() for consumer in consumers]
    assert sorted(value for share in shares for value in share) == list(range(4 * count))
    for share in shares:
        for thread in range(4):
            values = [value for value in share if value // count == thread]
            assert values == sorted(values)


def test_every_member_exchanges_with_every_other_at_once(members):
    everyone = members(4)
    routes = [(one, other) for one in everyone for other in everyone]
    sends = [
        one.isend("w", pattern(LARGE, seed), other.rank) for seed, (one, other) in enumerate(routes)
    ]
    receives = [other.irecv("w", one.rank) for one, other in routes]
    for seed, got in enumerate(rt.wait_all(receives + sends)[: len(routes)]):
        assert_same(got, pattern(LARGE, seed))


def test_repeated_keys_arrive_whole_when_their_shapes_change_and_the_caches_overflow(pair):
    keys = [f"w{index}" for index in range(2500)]
    for step, shape in enumerate([(2, 3)] * 3 + [(3, 2)] * 3):
        for index, key in enumerate(keys):
            pair.a.send(key, np.full(shape, index + step), step=step)
        for index, key in enumerate(keys):
            got = pair.b.recv(key, step=step)
            assert got.shape == shape
            assert (got == index + step).all()
