"""A peer that speaks the fetch protocol by hand, as docs/protocol.md gives it, and then wrongly."""

import struct

import numpy as np
import pytest

import rdma_transport as rt
from support import eventually
from support.traffic import without_verbs

OPEN, ASK, READ, END, UNPUBLISHED, WAITING, LEASE, REVOKED, FAILED, BYE = range(1, 11)
INT64 = 4

pytestmark = without_verbs


def note(kind, number=0, body=b"", scope_length=0):
    return struct.pack("<IIQ16xQ24x", kind, 1, number, scope_length) + body


def words(*numbers):
    return struct.pack(f"<{len(numbers)}q", *numbers)


def catalog(twin=0, start=0, extent=4, form=0):
    description = struct.pack("<IIBBHq", form, 1, INT64, 1, 0, 4)
    return words(len(description)) + description + words(twin, start, extent)


class Voice:
    def __init__(self, endpoint, says, hears, number):
        self.scope, self.number = endpoint.scope("rdma_transport.fetch"), number
        self.says, self.hears, self.peer = says, hears, 1 - endpoint.rank

    def say(self, message, key=None):
        self.scope.send(key or self.says, message, step=self.number)

    def hear(self):
        message = self.scope.recv(self.hears, self.peer, step=self.number).tobytes()
        return struct.unpack_from("<I", message)[0], message[64:]


@pytest.fixture
def reader(pair):
    """It holds a lease on arange(4)."""
    pair.a.publish("w", np.arange(4))
    voice = Voice(pair.b, "fetch request", "fetch reply", 7)
    voice.scope.send("open a fetch", note(OPEN, 7))
    voice.say(note(ASK, 0, b"w"))
    assert voice.hear() == (LEASE, catalog())
    return voice


@pytest.fixture
def publisher(pair):
    """It has been asked by `fetch`, which fills `out`."""
    opening = pair.a.scope("rdma_transport.fetch").irecv("open a fetch", 1)
    out = np.zeros(4, np.int64)
    fetch = pair.b.ifetch("w", 0, newer_than=2, out=out)
    [number] = struct.unpack_from("<Q", opening.wait(), 8)
    voice = Voice(pair.a, "fetch reply", "fetch request", number)
    voice.fetch, voice.out = fetch, out
    assert voice.hear() == (ASK, b"w")
    return voice


def test_a_reader_by_hand_is_served(pair, reader):
    reader.say(note(READ, body=words(0, 3, 1, 0, 0, 2)))
    data = reader.scope.recv("fetch data", 0, step=7).view(np.int64)
    assert [data[0], *data[8:]] == [3, 0, 1]
    reader.say(note(END))
    assert reader.hear() == (BYE, b"")


@pytest.mark.parametrize(
    "message",
    [
        b"short",
        note(LEASE),
        note(ASK, body=b"w", scope_length=2),
        note(ASK, body=bytes(20_000)),
        note(READ),
        note(READ, body=words(1, 0, 1)),
        note(READ, body=words(-1, 0, 1)),
        note(READ, body=words(0, 0)),
        note(READ, body=words(0, -1, 2)),
        note(READ, body=words(0, 3, 2)),
        note(READ, body=words(0, 1, -1)),
        note(READ, body=words(0, 2**63 - 1, 2**63 - 1)),
    ],
    ids=range(12),
)
def test_a_faulty_reader_loses_its_link_and_its_lease(pair, reader, message):
    data = reader.scope.irecv("fetch data", 0, step=7)
    reader.say(message)
    with pytest.raises(rt.PeerLostError):
        data.wait()
    pair.a.publish("w", 5)
    assert pair.a.fetch("w", 0) == 5
    eventually(lambda: pair.a._engine.await_calls(0))


@pytest.mark.parametrize(
    "message",
    [b"short", note(ASK), np.broadcast_to(np.uint8(0), (2**58,))],
    ids=["short", "out of turn", "vast"],
)
def test_a_faulty_opening_costs_its_link_and_no_other_fetch(pair, message):
    pair.a.publish("w", 5)
    scope = pair.b.scope("rdma_transport.fetch")
    reply = scope.irecv("fetch reply", 0, step=7)
    opening = scope.isend("open a fetch", message, 0)
    with pytest.raises(rt.PeerLostError):
        reply.wait()
    eventually(opening.done)
    assert pair.a.fetch("w", 0) == 5


def test_a_publisher_by_hand_is_read(publisher):
    publisher.say(note(LEASE, 3, catalog()))
    assert publisher.hear() == (READ, words(0, 0, 4))
    publisher.say(np.arange(4).tobytes(), "fetch data")
    assert publisher.fetch.wait().tolist() == [0, 1, 2, 3] and publisher.fetch.step == 3
    assert publisher.hear()[0] == END


@pytest.mark.parametrize(
    "message",
    [
        b"short",
        note(READ),
        note(LEASE, 3),
        note(LEASE, 2, catalog()),
        note(LEASE, 3, catalog()[:-1]),
        note(LEASE, 3, words(-1)),
        note(LEASE, 3, words(3) + bytes(3)),
        note(LEASE, 3, catalog(twin=1)),
        note(LEASE, 3, catalog(start=-1)),
        note(LEASE, 3, catalog(start=1)),
        note(LEASE, 3, catalog(start=2**63 - 1, extent=2**63 - 1)),
        note(LEASE, 3, catalog(form=3)),
    ],
    ids=range(12),
)
def test_a_faulty_publisher_fails_the_fetch(publisher, message):
    publisher.say(message)
    with pytest.raises(rt.PeerLostError, match="worker:0 is lost: it "):
        publisher.fetch.wait()
    assert not publisher.out.any()


@pytest.mark.parametrize("data", [bytes(33), rt.DEAD], ids=["long", "dead"])
def test_data_that_was_not_asked_for_fails_the_fetch(publisher, data):
    publisher.say(note(LEASE, 3, catalog()))
    publisher.hear()
    publisher.say(data, "fetch data")
    with pytest.raises(rt.PeerLostError, match="other data than was asked for"):
        publisher.fetch.wait()


def test_a_publisher_that_sends_no_data_does_not_outlast_the_time_out_for_long(publisher):
    publisher.say(note(LEASE, 3, catalog()))
    publisher.hear()
    assert not publisher.fetch.cancel()
    with pytest.raises(rt.TransferTimeoutError):
        rt.wait_all([publisher.fetch], timeout=0.1)
    assert publisher.fetch.done()
