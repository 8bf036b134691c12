"""The links of a grpc+verbs server, which need no TensorFlow."""

import contextlib

import numpy as np
import pytest

from rdma_transport import _core
from rdma_transport._cluster import connection_manager
from rdma_transport._cluster.handshake import Refusal
from rdma_transport._cluster.listening import listen_on_any_port
from rdma_transport._members import Members
from rdma_transport._settings import read_settings
from support import SLOWNESS, eventually


@pytest.fixture
def manager(link):
    with contextlib.ExitStack() as managers:

        def make(name, **given):
            listener = listen_on_any_port(this_host_only=True, ports=None)
            settings = read_settings({"transport": link, **given})
            made = connection_manager.ConnectionManager(Members([name], 0), listener, settings)
            managers.callback(made.close, 0)
            made.ranks = []
            made.on_link = made.ranks.append
            return made

        yield make


def call(caller, answerer, card=None):
    return caller.reach(answerer.members.name, card or answerer.card, ["127.0.0.1"])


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


def test_the_card_is_no_key(manager):
    a, b = manager("a:0", auth=False), manager("b:0")
    with pytest.raises(Refusal, match="only one side has a secret"):
        call(a, b).result(20 * SLOWNESS)
    assert a.ranks == b.ranks == []


def test_a_rank_that_is_used_again_starts_afresh(manager, monkeypatch):
    monkeypatch.setattr(connection_manager, "SPARE_RANKS", 0)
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
        eventually(lambda: ps._spare)
    counts = {
        name: end["bytes_received"] - start["bytes_received"] for name, start, end in ps.traffic()
    }
    assert counts == {"worker:1": 2, "worker:2": 4, "worker:3": 6}
