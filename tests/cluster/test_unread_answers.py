"""A peer that asks and never reads cannot grow this process without bound."""

import struct

import pytest
from callers import call, link_hello

import rdma_transport as rt
from support import loopback_cluster

MESSAGE, CANCEL = 1, 7
PING = struct.pack("<II", MESSAGE | 64 << 8, 0) + bytes([CANCEL]).ljust(64, b"\0")


def test_a_peer_that_pings_and_reads_nothing_loses_its_link(endpoint):
    cluster = loopback_cluster()
    me = endpoint(cluster, rank=0, transport="tcp", auth=False)
    with call(cluster["worker"][0]) as talk:
        talk.say(link_hello(cluster, 1, transports=["tcp"]))
        talk.say({"type": "resume", "seen": 0})
        talk.say({"type": "step", "problem": "", "address": ""})
        receiving = me.irecv("x", 1)
        with pytest.raises(ConnectionError):
            for _ in range(200):
                talk.socket.sendall(PING * 10_000)
    with pytest.raises(rt.PeerLostError, match="reads none of the answers"):
        receiving.wait()
