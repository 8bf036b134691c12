"""Guests that disconnect, close or die, and what they leave behind."""

import ctypes
import gc
import logging
import os
import random
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import rdma_transport as rt
from support import SLOWNESS, assert_same, eventually, pattern

HERE = "127.0.0.1:0"
LARGE = 300_000


def visit(client, address, **tensors):
    name = client.connect(address)
    for key, tensor in tensors.items():
        client.send(key, tensor, name)
    client.disconnect(name)


def ranks_in_use(endpoint):
    return len(endpoint._members.guests.by_rank)


def test_disconnect_delivers_what_was_sent(linked, caplog):
    server, client, to_server, to_client = linked
    sizes = [LARGE, 100, LARGE]
    for seed, size in enumerate(sizes):
        client.send("x", pattern(size, seed), to_server)
    server.send("kept", 4, to_client)
    waiting = client.irecv("never", to_server, out=np.zeros(LARGE, np.uint8))
    with ThreadPoolExecutor(1) as threads:
        leaving = threads.submit(client.disconnect, to_server)
        eventually(lambda: server.guests == client.guests == [])
        with pytest.raises(rt.PeerLostError, match="this endpoint disconnected it"):
            client.send("late", 1, to_server)
        late = client.irecv("late", to_server, out=np.zeros(LARGE, np.uint8))
        assert not leaving.done()
        for seed, size in enumerate(sizes):
            assert_same(server.recv("x", to_client), pattern(size, seed))
        leaving.result()
    assert client.recv("kept", to_server) == 4
    for receive in (waiting, late):
        with pytest.raises(rt.PeerLostError):
            receive.wait()
    client.disconnect(to_server)
    assert [it for it in caplog.records if it.levelno >= logging.WARNING] == []


def test_both_ends_disconnect_with_tensors_that_neither_takes(linked, caplog):
    server, client, to_server, to_client = linked
    ends = [(server, to_client), (client, to_server)]
    for me, other in ends:
        me.send("x", pattern(LARGE, 1), other)
    with ThreadPoolExecutor(2) as threads:
        list(threads.map(lambda end: end[0].disconnect(end[1], float("inf")), ends))
    eventually(lambda: caplog.text.count("1 sent tensor was not delivered") == 2)


def test_a_tensor_that_was_declined_is_not_replaced_by_the_next(linked):
    server, client, to_server, to_client = linked
    declined = client.isend("x", pattern(LARGE, 1), to_server)
    client.send("x", 2, to_server)
    server.disconnect(to_client)
    with pytest.raises(rt.PeerLostError, match=to_server):
        declined.wait()
    with pytest.raises(rt.PeerLostError, match=to_client):
        server.recv("x", to_client)


def test_a_disconnect_in_mid_traffic_keeps_the_order_and_breaks_no_rule(lone, caplog):
    server, client = lone(), lone()
    address = server.listen(HERE)
    rounds = random.Random(0)

    def talk(me, other, sizes, outs, leaves):
        receives = [me.irecv("x", other, out=np.zeros(size, np.uint8)) for size in outs]
        sends = [me.isend("x", pattern(size, seed), other) for seed, size in enumerate(sizes)]
        if leaves:
            me.disconnect(other)
        return receives, sends

    with ThreadPoolExecutor(2) as threads:
        for _ in range(30 if SLOWNESS == 1 else 6):
            names = [client.connect(address), *server.guests]
            sizes = [rounds.choices([100, LARGE], k=5) for _ in names]
            leaving = rounds.choice([(True, False), (False, True), (True, True)])
            ends = threads.map(talk, [client, server], names, sizes, sizes[::-1], leaving)
            for (receives, sends), theirs in zip(list(ends), sizes[::-1], strict=True):
                eventually(lambda ours=receives + sends: all(it.done() for it in ours))
                assert {type(it.exception()) for it in receives + sends} <= {
                    type(None),
                    rt.PeerLostError,
                }
                for seed, receive in enumerate(receives):
                    if not receive.exception():
                        assert_same(receive.wait(), pattern(theirs[seed], seed))
    assert " lost " not in caplog.text


def test_disconnect_gives_up_after_its_timeout(linked, caplog):
    server, client, to_server, _ = linked
    client.send("x", pattern(LARGE, 1), to_server)
    client.disconnect(to_server, timeout=0.05)
    eventually(lambda: "1 sent tensor was not delivered" in caplog.text)
    eventually(lambda: server.stats()["peers"] == {})
    with pytest.raises(rt.ConfigError, match="not the name of a guest"):
        client.disconnect("worker:0")


def send_and_wait(parent, link, address):
    me = rt.Endpoint(rank=0, size=1, transport=link)
    me.connect(address)
    me.send("request", pattern(LARGE, 1))
    me.send("hello", 1)
    parent.hear(100)


def test_a_guest_that_dies_fails_only_what_names_it(lone, remote, link):
    server = lone()
    address = server.listen(HERE)
    guest = remote(send_and_wait, link, address)
    hello = server.irecv("hello")
    hello.wait()
    named = [server.irecv("x", hello.peer), server.isend("x", pattern(LARGE, 2), hello.peer)]
    guest.kill()
    for transfer in named:
        with pytest.raises(rt.PeerLostError, match=f"{hello.peer} is lost") as caught:
            transfer.wait()
        assert caught.value.peer == transfer.peer == hello.peer
    assert server.guests == []
    request = server.irecv("request")
    visit(lone(), address, request=5)
    assert request.wait() == 5


def test_a_member_that_listens_outlives_the_other_members(members, lone):
    server, other = members()
    address = server.listen(HERE)
    other.send("link", 0)
    server.recv("link")
    early = server.irecv("x")
    other.close()
    eventually(lambda: server.alive == [])
    late = server.irecv("y")
    visit(lone(), address, x=1, y=2)
    assert (early.wait(), late.wait()) == (1, 2)


def test_an_old_guest_keeps_its_name_while_ranks_are_used_again(lone):
    server, client = lone(), lone()
    address = server.listen(HERE)
    unseen = server.irecv("unseen")
    names = []
    for tensors in [{"unseen": 0}, {"queued": 1}, *[{}] * 8]:
        name = client.connect(address)
        names += server.guests
        for key, tensor in tensors.items():
            client.send(key, tensor)
        client.disconnect(name)
    client.connect(address)
    client.send("queued", 2)
    assert len({*names, *server.guests}) == 11
    assert ranks_in_use(server) <= 4
    assert (unseen.peer, unseen.wait()) == (names[0], 0)
    first, second = server.irecv("queued"), server.irecv("queued")
    assert (first.wait(), second.wait()) == (1, 2)
    assert [first.peer, second.peer] == [names[1], *server.guests]
    for name in names:
        for transfer in (server.isend("x", 1, name), server.irecv("queued", name)):
            with pytest.raises(rt.PeerLostError, match=f"{name} is lost") as caught:
                transfer.wait()
            assert caught.value.peer == transfer.peer == name
    assert server.stats()["peers"][second.peer]["bytes_received"] == 8


def test_the_librarys_own_tensors_go_with_their_guest(lone, caplog):
    server, client = lone(), lone()
    address = server.listen(HERE)
    for _ in range(6):
        name = client.connect(address)
        client.scope("rdma_transport.test").send("x", 1)
        client.disconnect(name)
    assert ranks_in_use(server) <= 2
    eventually(lambda: server.stats()["peers"] == {})
    assert not server.scope("rdma_transport.test").irecv("x").done()
    server.close()
    assert [it for it in caplog.records if it.levelno >= logging.WARNING] == []


class MallocInfo(ctypes.Structure):
    _fields_ = (("fields", ctypes.c_size_t * 10),)


def footprint():
    """Allocations are counted, since resident memory varies with the heap's fragments."""
    gc.collect()
    mallinfo2 = ctypes.CDLL(None).mallinfo2
    mallinfo2.restype = MallocInfo
    heap = mallinfo2().fields
    mappings = [line.split() for line in Path("/proc/self/maps").read_text().splitlines()]
    return {
        "malloc's bytes": heap[4] + heap[7],
        "Python's blocks": sys.getallocatedblocks(),
        "shared mappings": sum(it[1].endswith("s") for it in mappings),
        "threads": len(os.listdir("/proc/self/task")),
        "descriptors": len(os.listdir("/proc/self/fd")),
    }


def come_and_go(parent, link, count):
    server, *clients = (rt.Endpoint(rank=0, size=1, transport=link, spin=0) for _ in range(5))
    address = server.listen(HERE)

    def visits(client, count):
        for index in range(count):
            visit(client, address, x=index)
            server.recv("x")

    # Python's table of interned strings doubles once as strings come and go, as pathlib's do.
    for index in range(200_000):
        sys.intern(str(index))
    footprints = []
    for total in (count // 10, count):
        with ThreadPoolExecutor(4) as threads:
            list(threads.map(visits, clients, [total // 4] * 4))
        eventually(lambda: server.stats()["peers"] == {})
        footprints.append(footprint())
    return footprints, ranks_in_use(server)


def assert_flat(remote, link, count):
    (before, after), ranks = remote(come_and_go, link, count).hear(550)
    growth = {name: after[name] - before[name] for name in before}
    assert growth.pop("malloc's bytes") < 256 << 10
    assert growth.pop("Python's blocks") < 500
    assert set(growth.values()) == {0}, growth
    assert ranks < 32


def test_guests_that_come_and_go_leave_nothing(remote, link):
    assert_flat(remote, link, 200 if SLOWNESS == 1 else 40)


@pytest.mark.slow
@pytest.mark.timeout(600 * SLOWNESS)
def test_ten_thousand_guests_leave_nothing(remote):
    assert_flat(remote, "tcp", 10_000)
