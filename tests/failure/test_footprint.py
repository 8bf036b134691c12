"""What waiting, long runs and many peers cost. With -s, the cost per peer is printed."""

import time

import numpy as np
import pytest
from holdings import descriptors, holdings, lockable_bytes, memory
from remote_process import LARGE, SMALL, converse, give, take

import rdma_transport as rt
from support import SLOWNESS, assert_same, free_ports, loopback_cluster, pattern

pytestmark = pytest.mark.slow


def share_of_a_core_while_blocked(me, seconds):
    """Of all the process's threads together."""
    started, used = time.monotonic(), time.process_time()
    with pytest.raises(rt.TransferTimeoutError):
        me.recv("never", 0, timeout=seconds)
    return (time.process_time() - used) / (time.monotonic() - started)


def test_a_blocked_recv_uses_under_a_hundredth_of_a_core(endpoint, member, link):
    cluster = loopback_cluster()
    me = endpoint(cluster, rank=0, transport=link)
    other = member(cluster, 1)
    converse(me, other, 1)
    other.ask(share_of_a_core_while_blocked, 0.01)
    share = other.ask(share_of_a_core_while_blocked, 2)
    print(f"{link}: a blocked recv uses {share:.2%} of a core")
    assert share < 0.01 * SLOWNESS


@pytest.mark.parametrize("link", ["shm"])
def test_a_peer_that_is_called_and_never_wakes_is_not_spun_for(member):
    cluster = loopback_cluster()
    sleeper, waiter = member(cluster, 0), member(cluster, 1)
    waiter.order(take, "hello", 0, SMALL)
    sleeper.ask(give, "hello", 1, SMALL)
    waiter.outcome()
    # Long enough for it to have gone to sleep on its links.
    time.sleep(0.1)
    sleeper.freeze()
    waiter.ask(give, "call", 0, SMALL)
    assert waiter.ask(share_of_a_core_while_blocked, 1) < 0.05


# ---- A long run ----

# The warm-up fills the core's cache of 2,048 topics, which keys that are used once do slowly.
WARM_UP, TRANSFERS = (100_000, 1_000_000) if SLOWNESS == 1 else (25_000, 25_000)
BATCH = 250


def tensor_for(number):
    return np.full(LARGE // 8 if number % 500 == 0 else 1, number)


def produce(me, numbers):
    for start in numbers[::BATCH]:
        for number in range(start, start + BATCH):
            me.send(f"layer{number}/grad", tensor_for(number), 0, step=number)
        me.recv(f"done{start}", 0, step=start)
    return memory("RssAnon")


def consume(me, numbers):
    for start in numbers[::BATCH]:
        # Some are asked for before they are sent, and some after.
        batch = range(start, start + BATCH)
        early = {number: me.irecv(f"layer{number}/grad", 1, step=number) for number in batch[::5]}
        me.send(f"done{start}", 0, 1, step=start)
        for number in batch:
            receive = early.get(number) or me.irecv(f"layer{number}/grad", step=number)
            assert receive.wait()[-1] == number
    return memory("RssAnon")


def test_a_million_transfers_under_unique_keys_and_steps_leave_memory_flat(member):
    cluster = loopback_cluster()
    consumer, producer = member(cluster, 0), member(cluster, 1)

    def run(numbers):
        producer.order(produce, numbers)
        consumer.order(consume, numbers)
        return np.array([producer.outcome(100), consumer.outcome(100)])

    warm = run(range(WARM_UP))
    growth = run(range(TRANSFERS, 2 * TRANSFERS)) - warm
    print(f"after {TRANSFERS} transfers, each side grew by {growth} bytes")
    # Room for two more pool buffers. One allocation for each transfer would be 32 bytes at least.
    assert growth.max() < TRANSFERS + 2 * LARGE


# ---- Many peers ----


def run_clients(parent, cluster, ranks, settings):
    clients = [rt.Endpoint(cluster, rank=rank, **settings) for rank in ranks]
    parent.say()
    while work := parent.hear(120):
        for client in clients:
            give(client, "push", 0, work[0], client.rank)
        for client in clients:
            for _ in range(work[1] - 1):
                take(client, "pull", 0, work[0], 100 + client.rank)
                give(client, "push", 0, work[0], client.rank)
            take(client, "pull", 0, work[0], 100 + client.rank)
        parent.say()


def serve(me, size, count):
    for _ in range(count):
        receive = me.irecv("push")
        tensor, rank = receive.wait(), me.members.index(receive.peer)
        assert_same(tensor, pattern(size, rank))
        give(me, "pull", rank, size, 100 + rank)
    return len(me.alive)


def costs(me):
    held = holdings()
    resident = memory("RssAnon", "RssShmem")
    return np.array([resident, held["pinned bytes"], len(descriptors()), held["threads"]])


def test_one_server_serves_64_clients(member, remote, link):
    count, settings = 64, {}
    # Under 'ulimit -l 8192' not even the shallowest links leave room for 64.
    if link == "verbs" and lockable_bytes() is not None:
        count, settings = 48, {"verbs_queue_depth": 8}
    server_address, *addresses = [f"127.0.0.1:{port}" for port in free_ports(1 + count)]
    cluster = {"ps": [server_address], "worker": addresses}
    server = member(cluster, 0, **settings)
    # A process for each, except where starting one is slow.
    processes = count if SLOWNESS == 1 else 4
    settings |= {"transport": link, "timeout": 60 * SLOWNESS, "peer_timeout": 30 * SLOWNESS}
    groups = [
        remote(run_clients, cluster, range(first, 1 + count, processes), settings)
        for first in range(1, 1 + processes)
    ]

    def exchange(size, rounds):
        server.order(serve, size, rounds * count)
        for group in groups:
            group.say((size, rounds))
        assert server.outcome(60) == count
        for group in groups:
            group.hear()
        return (server.ask(costs) - alone) / count

    for group in groups:
        group.hear()
    alone = server.ask(costs)
    idle = exchange(SMALL, 1)
    # Enough to go round each link's buffers.
    busy = exchange(60_000, 20 if SLOWNESS == 1 else 1)
    exchange(LARGE, 1)
    for state, (resident, locked, opened, threads) in {"idle": idle, "busy": busy}.items():
        print(
            f"{link}, for each {state} peer: {resident / 1024:.0f} KiB resident, "
            f"{locked / 1024:.0f} KiB locked, {opened:.2f} descriptors, {threads:.2f} threads"
        )
        assert locked < 1.25 * 2**20
        if link == "ofi":
            # Most of both is the provider's, and differs between its versions.
            assert resident < 6 * 2**20
            assert round(opened) <= 12
        else:
            assert resident < 1.5 * 2**20
            assert round(opened) == {"shm": 2, "tcp": 1, "verbs": 1}[link]
        assert round(threads) == 0
