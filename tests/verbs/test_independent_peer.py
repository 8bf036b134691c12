"""The library against a peer that knows nothing but docs/protocol.md."""

import concurrent.futures
import hashlib
import json
import logging
import math
import random
import select
import subprocess
from pathlib import Path

import numpy as np
import pytest

import rdma_transport as rt
from support import SLOWNESS, assert_same, eventually, loopback_cluster

pytestmark = pytest.mark.verbs

SECRET = "sésame"
PEER = "worker:1"
LARGE = (257, 301)


class Peer:
    def __init__(self, process):
        self.process = process

    def start(self, *call):
        self.process.stdin.write(json.dumps(call).encode() + b"\n")

    def answer(self):
        ready, _, _ = select.select([self.process.stdout], [], [], 20 * SLOWNESS)
        assert ready, "the peer said nothing"
        line = self.process.stdout.readline()
        assert line, "the peer failed; see its standard error"
        return json.loads(line)

    def do(self, *call):
        self.start(*call)
        return self.answer()


def tensor(dtype, shape, seed):
    size = np.dtype(dtype).itemsize * math.prod(shape)
    return np.frombuffer(random.Random(seed).randbytes(size), dtype).reshape(shape)


def summary(how, array):
    return [how, array.dtype.name, list(array.shape), hashlib.sha256(array.tobytes()).hexdigest()]


def counts(ours, direction):
    return ours.stats()["peers"][PEER][direction]


@pytest.fixture
def unlinked(endpoint):
    cluster = loopback_cluster()
    script = Path(__file__).with_name("independent_peer.py")
    # Debian's pyverbs is built for the system's interpreter. -I keeps the library out of reach.
    command = ["/usr/bin/python3", "-I", script, json.dumps([cluster["worker"], 1, SECRET])]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0) as it:
        try:
            peer = Peer(it)
            assert peer.answer() == "listening"
            yield endpoint(cluster, rank=0, transport="verbs", secret=SECRET), peer
        finally:
            it.kill()


@pytest.fixture
def linked(unlinked):
    ours, peer = unlinked
    peer.do("connect", True)
    eventually(lambda: PEER in ours.alive)
    return ours, peer


def test_peer_that_is_called_links_over_verbs(unlinked):
    ours, peer = unlinked
    peer.start("connect", False)
    sent = tensor("int32", (3,), 1)
    ours.send("w", sent)
    peer.answer()
    assert peer.do("receive", "w", None) == summary("eager", sent)
    assert ours.stats()["peers"][PEER]["transport"] == "verbs"


def test_eager_tensors_pass_both_ways(linked):
    ours, peer = linked
    cases = [
        ("scalar", None, "float64", ()),
        ("empty", 0, "int32", (0, 4)),
        ("größe", 2**64 - 1, "float32", (5, 7)),
        ("fragmented" * 1000, 3, "uint8", (8192,)),
    ]
    for seed, (key, step, dtype, shape) in enumerate(cases):
        expected = tensor(dtype, shape, seed)
        peer.do("send", key, step, dtype, shape, seed, "eager")
        assert_same(ours.recv(key, step=step), expected)
        ours.send(key, expected, step=step)
        assert peer.do("receive", key, step) == summary("eager", expected)


@pytest.mark.parametrize("path", ["write", "stream"])
def test_announced_tensors_pass_both_ways(linked, path):
    ours, peer = linked
    peer.start("send", "in", 7, "float32", LARGE, 1, "announced", path)
    eventually(lambda: counts(ours, "received").get("BUFFER_REQUEST"))
    assert_same(ours.recv("in", step=7), tensor("float32", LARGE, 1))
    peer.answer()

    sent = tensor("float64", LARGE, 2)
    transfer = ours.isend("out", sent, step=7)
    assert peer.do("receive", "out", 7, path) == summary(f"announced {path}", sent)
    transfer.wait()


def test_puts_may_land_backwards_and_before_their_message(linked):
    ours, peer = linked
    peer.start("send", "in", None, "float32", LARGE, 1, "announced", "disorder")
    eventually(lambda: counts(ours, "received").get("BUFFER_REQUEST"))
    assert_same(ours.recv("in"), tensor("float32", LARGE, 1))
    peer.answer()


def test_paced_tensors_pass_both_ways(linked):
    ours, peer = linked
    shape = (500_000,)
    strided = np.zeros(2 * shape[0], np.int32)[::2]
    transfer = ours.irecv("in", PEER, out=strided)
    peer.do("send", "in", None, "int32", shape, 1, "offered", "paced")
    transfer.wait()
    assert_same(strided, tensor("int32", shape, 1))

    transfer = ours.isend("out", strided)
    assert peer.do("receive", "out", None, "paced") == summary("announced paced", strided)
    transfer.wait()


def test_tensors_are_written_into_offers_both_ways(linked):
    ours, peer = linked
    out = np.zeros(LARGE, np.float32)
    transfer = ours.irecv("in", PEER, out=out)
    peer.do("send", "in", None, "float32", LARGE, 1, "offered")
    transfer.wait()
    assert_same(out, tensor("float32", LARGE, 1))

    sent = tensor("int32", LARGE, 2)
    peer.do("offer", "out", None, sent.nbytes + 1000)
    eventually(lambda: counts(ours, "received").get("TENSOR_REQUEST"))
    ours.send("out", sent)
    assert peer.do("receive", "out", None) == summary("offered write", sent)


def test_credit_comes_back_when_traffic_is_one_way(linked):
    ours, peer = linked
    steps = range(2 * peer.do("their_window") + 1)
    for step in steps:
        peer.do("send", "in", step, "int32", (4,), step, "eager")
    for step in steps:
        assert_same(ours.recv("in", step=step), tensor("int32", (4,), step))

    sends = [ours.isend("out", tensor("int32", (4,), step), step=step) for step in range(300)]
    for step in range(300):
        assert peer.do("receive", "out", step) == summary("eager", tensor("int32", (4,), step))
    rt.wait_all(sends)


def test_room_comes_back_as_eager_tensors_are_received(linked):
    ours, peer = linked
    # 9 MiB in all, and the peer waits for room where the library would announce.
    for seed in range(144):
        peer.do("send", "w", None, "uint8", (65536,), seed, "eager")
        assert_same(ours.recv("w"), tensor("uint8", (65536,), seed))


def test_peer_that_says_goodbye_has_left_and_its_tensor_remains(linked, caplog):
    ours, peer = linked
    peer.do("send", "last", None, "int32", (9,), 1, "eager")
    peer.do("leave")
    assert_same(ours.recv("last", PEER), tensor("int32", (9,), 1))
    with pytest.raises(rt.PeerLostError, match=r"left|closed"):
        ours.recv("more", PEER)
    assert [it for it in caplog.records if it.levelno >= logging.WARNING] == []


def test_close_delivers_what_it_announced_and_says_goodbye(linked, caplog):
    ours, peer = linked
    sent = tensor("float32", LARGE, 1)
    ours.send("last", sent)
    with concurrent.futures.ThreadPoolExecutor() as threads:
        closing = threads.submit(ours.close, 20 * SLOWNESS)
        assert peer.do("receive", "last", None) == summary("announced write", sent)
        peer.do("see_off")
        closing.result()
    assert [it for it in caplog.records if it.levelno >= logging.WARNING] == []
