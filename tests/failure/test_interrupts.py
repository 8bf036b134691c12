"""Ctrl-C ends every wait, with a real SIGINT from another process."""

import asyncio
import logging
import math
import os
import signal
import threading
import time

import numpy as np
import pytest
from holdings import holdings
from remote_process import LARGE, SMALL, await_loss, give, take

import rdma_transport as rt
from support import SLOWNESS, assert_same, eventually, free_ports, loopback_cluster, pattern

# With no time-out, only the signal can end a wait.
SETTINGS = {"timeout": math.inf, "stall_warning": 0.01}


class Announcer(logging.Handler):
    """A stall warning shows that the wait has begun, and so the signal may come."""

    def __init__(self, parent):
        super().__init__()
        self._parent = parent
        self._armed = False
        signal.signal(signal.SIGINT, signal.default_int_handler)
        logging.getLogger("rdma_transport").addHandler(self)

    def emit(self, record):
        if self._armed and "has waited" in record.getMessage():
            self._armed = False
            self._parent.say("waiting")

    def arm(self):
        self._armed = True

    def suffer(self, wait):
        self.arm()
        with pytest.raises(KeyboardInterrupt):
            wait()
        self._parent.say("interrupted")


def press_ctrl_c(other):
    assert other.hear() == "waiting"
    # Past the logging, and into the wait itself.
    time.sleep(0.02 * SLOWNESS)
    os.kill(other.process.pid, signal.SIGINT)


def interrupt(other):
    press_ctrl_c(other)
    assert other.hear(5) == "interrupted"


async def awaited(transfer):
    return await transfer


def pending(me):
    return [entry["key"] for entry in me.stats()["pending"]]


def suffer_every_wait(parent, cluster, link):
    announcer = Announcer(parent)
    me = rt.Endpoint(cluster, rank=1, transport=link, max_buffered_bytes=0, **SETTINGS)
    me.recv("link")
    out = np.zeros(LARGE, np.uint8)

    announcer.suffer(lambda: me.recv("w", 0))
    announcer.suffer(lambda: me.recv("w", 0, out=out))
    announcer.suffer(lambda: me.send("w", pattern(LARGE, 1)))
    announcer.suffer(lambda: rt.wait_all([me.irecv("w", 0), me.isend("w", pattern(LARGE, 1))]))
    announcer.suffer(lambda: asyncio.run(awaited(me.irecv("w", 0))))
    assert pending(me) == []

    kept = me.irecv("kept", 0)
    announcer.suffer(kept.wait)
    announcer.suffer(lambda: rt.wait_any([kept]))
    assert pending(me) == ["kept"]

    assert_same(kept.wait(), pattern(LARGE))
    take(me, "w", 0)
    assert not out.any()
    give(me, "w", 0, seed=2)

    owed = me.isend("owed", pattern(LARGE))
    announcer.suffer(me.close)
    assert isinstance(owed.exception(), rt.TransferCancelledError)
    return [thread.name for thread in threading.enumerate()]


@pytest.mark.slow
def test_ctrl_c_ends_every_wait_and_loses_nothing(endpoint, remote, link):
    cluster = loopback_cluster()
    me = endpoint(cluster, rank=0, transport=link)
    other = remote(suffer_every_wait, cluster, link)
    me.send("link", 0)
    for _ in range(7):
        interrupt(other)
    give(me, "kept", 1)
    give(me, "w", 1)
    take(me, "w", 1, seed=2)
    interrupt(other)
    assert other.hear() == ["MainThread"]
    await_loss(me, 1)


def suffer_a_frozen_peer(parent, cluster, link):
    announcer = Announcer(parent)
    me = rt.Endpoint(cluster, rank=0, transport=link, peer_timeout=30, **SETTINGS)
    give(me, "w", 1, SMALL)
    me.recv("w", 1)
    parent.say("linked")
    parent.hear()
    out = np.zeros(LARGE, np.uint8)
    announcer.suffer(lambda: me.recv("w", 1, out=out))
    return pending(me)


def test_ctrl_c_ends_a_recv_from_a_frozen_peer(member, remote, link):
    cluster = loopback_cluster()
    sleeper = member(cluster, 1)
    other = remote(suffer_a_frozen_peer, cluster, link)
    sleeper.ask(give, "w", 0, SMALL)
    other.hear()
    sleeper.freeze()
    other.say()
    interrupt(other)
    assert other.hear() == []


MORE_THAN_SOCKETS_HOLD = 48 << 20


def suffer_a_stuck_payload(parent, cluster):
    announcer = Announcer(parent)

    def interrupt_and_watch_on(*_):
        announcer.arm()
        raise KeyboardInterrupt

    signal.signal(signal.SIGINT, interrupt_and_watch_on)
    me = rt.Endpoint(cluster, rank=0, transport="tcp", peer_timeout=math.inf, **SETTINGS)
    me.recv("offered")
    eventually(lambda: me.stats()["peers"]["worker:1"]["received"]["TENSOR_REQUEST"])
    parent.say()
    parent.hear()
    send = me.isend("w", np.zeros(MORE_THAN_SOCKETS_HOLD, np.uint8))
    announcer.suffer(lambda: rt.wait_all([send]))
    return str(send.exception())


def offer(me):
    give(me, "offered", 0, SMALL)
    me.offered = me.irecv("w", 0, out=np.empty(MORE_THAN_SOCKETS_HOLD, np.uint8))


@pytest.mark.parametrize("link", ["tcp"])
def test_a_second_ctrl_c_cuts_the_link_on_which_a_payload_is_stuck(member, remote):
    cluster = loopback_cluster()
    sleeper = member(cluster, 1)
    other = remote(suffer_a_stuck_payload, cluster)
    sleeper.ask(offer)
    other.hear()
    sleeper.freeze()
    other.say()
    press_ctrl_c(other)
    interrupt(other)
    assert "interrupted twice" in other.hear()


class BlockingStore:
    """As with torch's, `get` waits for the key."""

    def __init__(self):
        self.abandoned = threading.Event()

    def set(self, key, value):
        pass

    def get(self, key):
        self.abandoned.wait()


def suffer_check_in(parent, how):
    announcer = Announcer(parent)
    store = BlockingStore()
    before = holdings()
    announcer.suffer(lambda: rt.init(size=2, **(how or {"rank": 0, "store": store}), **SETTINGS))
    store.abandoned.set()
    eventually(lambda: holdings() == before)
    return rt.init().size


@pytest.mark.parametrize("rank", [0, 1, None], ids=["root", "client", "store"])
def test_ctrl_c_ends_check_in_and_leaves_nothing_behind(remote, rank):
    how = None if rank is None else {"rank": rank, "root": f"127.0.0.1:{free_ports(1)[0]}"}
    other = remote(suffer_check_in, how)
    interrupt(other)
    assert other.hear() == 1
