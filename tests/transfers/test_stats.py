"""Seeing inside an endpoint."""

import json

from support import eventually, pattern
from support.traffic import LARGE, SMALL, flush

MESSAGES = {"TENSOR_REQUEST", "BUFFER_REQUEST", "BUFFER_RESPONSE", "TENSOR_WRITE", "BUFFER_IDLE"}


def test_an_endpoint_knows_its_place_and_links_on_first_use(members):
    a, b, c = members(3)
    assert (b.name, b.rank, b.size) == ("worker:1", 1, 3)
    assert b.members == ["worker:0", "worker:1", "worker:2"]
    assert b.alive == []
    assert b.stats()["pending"] == []
    flush(a, b)
    assert (a.alive, b.alive, c.alive) == (["worker:1"], ["worker:0"], [])


def test_pending_transfers_are_listed_oldest_first_as_plain_data(pair):
    transfers = [
        pair.a.irecv("w", 1, step=2**64 - 1),
        pair.a.isend("x", pattern(LARGE)),
        pair.a.scope("s").irecv("y"),
    ]
    stats = pair.a.stats()
    assert json.loads(json.dumps(stats)) == stats
    ages = [entry.pop("age") for entry in stats["pending"]]
    assert ages == sorted(ages, reverse=True)
    assert ages[-1] >= 0
    assert stats["pending"] == [
        {"op": "recv", "key": "w", "step": 2**64 - 1, "peer": "worker:1"},
        {"op": "send", "key": "x", "step": None, "peer": "worker:1"},
        {"op": "recv", "key": "y", "step": None, "peer": None, "scope": "s"},
    ]
    assert all(transfer.cancel() for transfer in transfers)
    assert pair.a.stats()["pending"] == []


def test_both_ends_count_the_same_bytes_and_messages(pair):
    def views():
        return pair.a.stats()["peers"]["worker:1"], pair.b.stats()["peers"]["worker:0"]

    before = views()[0]["bytes_sent"]
    for size in (SMALL, LARGE):
        send = pair.a.isend("w", pattern(size))
        pair.b.recv("w")
        send.wait()
    eventually(lambda: views()[0]["received"]["BUFFER_RESPONSE"])
    sender, receiver = views()
    assert sender["transport"] == receiver["transport"] == pair.link
    assert sender["bytes_sent"] == receiver["bytes_received"] == before + SMALL + LARGE
    assert sender["bytes_received"] == receiver["bytes_sent"] == 0
    for message in MESSAGES:
        assert sender["sent"][message] == receiver["received"][message]
        assert sender["received"][message] == receiver["sent"][message]
    assert (sender["sent"]["TENSOR_WRITE"], sender["sent"]["BUFFER_REQUEST"]) == (3, 1)


def test_a_copy_aside_counts_as_staged(pair):
    before = pair.a.stats()["peers"]["worker:1"]["bytes_staged"]
    pair.a.send("w", pattern(LARGE))
    assert pair.a.stats()["peers"]["worker:1"]["bytes_staged"] == before + LARGE
