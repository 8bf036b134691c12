"""The links of a grpc+verbs server, which need no TensorFlow."""

import contextlib

import numpy as np
import pytest

from rdma_transport import _core
from rdma_transport._addresses import Address
from rdma_transport._cluster import guests, holders, standalone
from rdma_transport._cluster.acceptor import run_to_end
from rdma_transport._cluster.handshake import Refusal
from rdma_transport._cluster.listening import listen_on_any_port
from rdma_transport._members import Members
from rdma_transport._settings import read_settings
from support import SLOWNESS, eventually, loopback_cluster


@pytest.fixture
def manager(link):
    with contextlib.ExitStack() as managers:

        def make(name, **given):
            listener = listen_on_any_port(this_host_only=True, ports=None)
            settings = read_settings({"transport": link, **given})
            made = standalone.Standalone(Members([name], 0), listener, settings)
            managers.callback(made.close, 0)
            made.ranks, made.card = [], made.connections.card()
            made.guests.on_link = made.ranks.append
            return made

        yield make


def call(caller, answerer, card=None):
    return caller.connections.reach_guest(
        answerer.members.name, card or answerer.card, ["127.0.0.1"]
    )


def test_two_that_call_at_once_get_one_link(manager):
    a, b = manager("a:0"), manager("b:0")
    calls = [call(a, b), call(b, a), call(a, b)]
    ranks = [it.result(20 * SLOWNESS) for it in calls]
    assert ranks == [*a.ranks, *b.ranks, *a.ranks]


def test_a_caller_must_quote_the_token(manager):
    a, b = manager("a:0"), manager("b:0")
    with pytest.raises(ConnectionError, match="that address leads to b:0"):
        call(a, b, f"{b.card.split()[0]} {'0' * 32}").result(20 * SLOWNESS)
    assert a.ranks == b.ranks == []
    b.close(0)
    with pytest.raises(ConnectionError, match="nothing listens there"):
        call(a, b).result(20 * SLOWNESS)


def test_a_probe_does_not_learn_the_token(manager):
    b = manager("b:0")
    address = Address("127.0.0.1", int(b.card.split()[0]))
    assert run_to_end(holders.find([address], "", "b:0", 20 * SLOWNESS)) == ""


def test_a_member_of_a_cluster_admits_no_guest(manager, endpoint):
    cluster = loopback_cluster()
    member = endpoint(cluster, rank=0)
    card = member._connections.card()
    with pytest.raises(ConnectionError, match="that address leads to worker:0"):
        manager("a:0").connections.reach_guest("worker:0", card, ["127.0.0.1"]).result(
            20 * SLOWNESS
        )


def test_the_card_is_no_key(manager):
    a, b = manager("a:0", auth=False), manager("b:0")
    with pytest.raises(Refusal, match="only one side has a secret"):
        call(a, b).result(20 * SLOWNESS)
    assert a.ranks == b.ranks == []


def test_the_peer_table_grows_with_the_guests_that_are_linked(manager, monkeypatch):
    monkeypatch.setattr(guests, "REUSE_DISTANCE", 1)
    ps = manager("ps:0")
    workers = [manager(f"worker:{index}") for index in range(5)]
    for index, worker in enumerate(workers):
        _core.Scope(worker.engine, "").send("w", index, call(worker, ps).result(20 * SLOWNESS))
        eventually(lambda index=index: len(ps.ranks) > index)
    assert [_core.Scope(ps.engine, "").recv("w", rank) for rank in ps.ranks] == [0, 1, 2, 3, 4]

    for gone in (1, 2):
        workers[gone].close(5 * SLOWNESS)
        eventually(lambda gone=gone: len(ps.guests._free) == gone)
    for index in (5, 6):
        call(ps, manager(f"worker:{index}")).result(20 * SLOWNESS)
    assert ps.ranks == [1, 2, 3, 4, 5, 2, 6]
    assert ps.members.names[2] == "worker:5"
    assert len(ps.connections._guests) == 5


def test_a_rank_that_is_used_again_starts_afresh(manager, monkeypatch):
    monkeypatch.setattr(guests, "REUSE_DISTANCE", 0)
    ps = manager("ps:0")
    for size in (1, 2, 3):
        worker = manager(f"worker:{size}")
        rank = call(worker, ps).result(20 * SLOWNESS)
        # The second is never claimed, and must not be taken for the next worker's.
        for _ in range(2):
            _core.Scope(worker.engine, "").send("w", np.zeros(size, np.uint8), rank)
        eventually(lambda size=size: len(ps.ranks) == size)
        assert _core.Scope(ps.engine, "").recv("w", 1).size == size
        worker.close(5 * SLOWNESS)
        eventually(lambda: ps.guests._free)
    counts = {
        name: end["bytes_received"] - start["bytes_received"]
        for name, start, end in ps.guests.traffic()
    }
    assert counts == {"worker:1": 2, "worker:2": 4, "worker:3": 6}
