"""The default endpoint."""

import logging.handlers
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import rdma_transport as rt
from support import SLOWNESS, assert_same, free_ports, loopback_cluster, pattern
from support.traffic import LARGE


@pytest.fixture(autouse=True)
def no_default_endpoint_afterwards():
    yield
    rt.shutdown()


def test_a_lone_process_sends_to_itself_without_init():
    rt.send("w", pattern(LARGE))
    assert_same(rt.recv("w"), pattern(LARGE))
    me = rt.init()
    assert (me.name, me.rank, me.size, me.members, me.alive) == ("worker:0", 0, 1, ["worker:0"], [])


def test_the_module_functions_use_the_endpoint_that_init_made(endpoint, link):
    cluster = loopback_cluster()
    me = rt.init(cluster=cluster, name="worker:0", transport=link, timeout=20 * SLOWNESS)
    other = endpoint(cluster, rank=1, transport=link)

    rt.send("w", 1, dst=1, step=1, timeout=20 * SLOWNESS)
    rt.isend("w", 2, dst=1, step=2).wait()
    rt.scope("s").send("w", 3)
    got = [other.recv("w", step=1), other.recv("w", step=2), other.scope("s").recv("w")]
    assert got == [1, 2, 3]

    out = np.zeros(LARGE, np.uint8)
    receive = rt.irecv("w", src=1, step=1, out=out)
    assert [entry["key"] for entry in rt.stats()["pending"]] == ["w"]
    other.send("w", pattern(LARGE), step=1)
    other.send("w", pattern(LARGE, 1), step=2)
    assert receive.wait() is out
    assert_same(rt.recv("w", src=1, step=2, out=out), pattern(LARGE, 1))

    rt.abort(3, "enough")
    with pytest.raises(rt.StepAbortedError, match="enough"):
        other.recv("w", step=3)
    assert me.stats()["peers"]["worker:1"]["transport"] == link


def test_a_second_init_returns_the_same_endpoint_unless_it_conflicts():
    cluster = loopback_cluster()
    me = rt.init(cluster, "worker:1", timeout=5)
    assert rt.init() is rt.init(cluster, "worker:1", timeout=5.0) is rt.init(rank=1) is me
    for conflict in ({"timeout": 6}, {"name": "worker:0"}, {"cluster": loopback_cluster()}):
        with pytest.raises(rt.ConfigError, match=next(iter(conflict))):
            rt.init(**conflict)
    assert rt.init() is me


def test_threads_that_race_to_init_share_one_endpoint():
    with ThreadPoolExecutor(4) as threads:
        assert len(set(threads.map(lambda _: rt.init(), range(4)))) == 1


def test_shutdown_cancels_what_is_pending_and_allows_a_fresh_start():
    first = rt.init()
    receive = rt.irecv("w", 0)
    rt.abort(1)
    rt.shutdown()
    rt.shutdown()
    assert isinstance(receive.exception(), rt.TransferCancelledError)
    rt.send("w", 1, step=1)
    assert rt.recv("w", step=1) == 1
    assert rt.init() is not first


def test_a_program_that_just_ends_still_delivers(endpoint, link):
    cluster = loopback_cluster()
    me = endpoint(cluster, rank=0, transport=link)
    program = f"""
import rdma_transport as rt
rt.init({cluster}, "worker:1", transport="{link}")
rt.send("w", b"x" * {LARGE})
rt.isend("w", b"y" * {LARGE})
rt.send("ending", 0)
"""
    with subprocess.Popen([sys.executable, "-c", program], stderr=subprocess.PIPE) as process:
        try:
            me.recv("ending")
            assert [bytes(me.recv("w")) for _ in range(2)] == [b"x" * LARGE, b"y" * LARGE]
            said = process.communicate(timeout=20 * SLOWNESS)[1].splitlines()
            # Many hosts refuse process_vm_readv, which is rightly warned of.
            assert [line for line in said if b"copied twice" not in line] == []
            assert process.returncode == 0
        finally:
            process.kill()


def _look(parent):
    """As rank 1 of a launcher whose rank 0 never comes, for which `init` would wait."""
    os.environ.update(RANK="1", WORLD_SIZE="2", MASTER_ADDR="127.0.0.1")
    os.environ.update(MASTER_PORT=str(*free_ports(1)), RDMA_TRANSPORT_CONNECT_TIMEOUT="1")
    nothing = {"pending": [], "buffered_bytes": 0, "peers": {}}
    assert (rt.stats(), rt.endpoints()) == (nothing, [])

    def keys():
        return [it["key"] for it in rt.stats()["pending"]]

    first = rt.Endpoint(loopback_cluster(), rank=0)
    receives = [first.irecv("first")]
    assert (keys(), rt.endpoints()) == (["first"], [first])

    second = rt.Endpoint(loopback_cluster(), rank=0)
    logging.getLogger("rdma_transport").addHandler(log := logging.handlers.BufferingHandler(99))
    assert (rt.stats(), rt.endpoints()) == (nothing, [first, second])
    assert any("2 others are open" in it.getMessage() for it in log.buffer)

    default = rt.init(loopback_cluster(), rank=0)
    receives.append(rt.irecv("default"))
    first.close(0)
    assert (keys(), rt.endpoints()) == (["default"], [second, default])
    return "looked"


def test_looking_starts_no_endpoint_and_finds_those_that_are_open(remote):
    assert remote(_look).hear() == "looked"
