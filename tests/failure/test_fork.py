"""A forked child neither uses nor harms its parent's endpoints."""

import contextlib
import gc
import os
import signal
import threading
import traceback
from pathlib import Path

import numpy as np
import pytest
from holdings import descriptors
from remote_process import LARGE, SMALL, await_link, converse, give, take

import rdma_transport as rt
from rdma_transport import _exit
from support import SLOWNESS, assert_same, eventually, free_ports, loopback_cluster, pattern
from support.stopwatch import stopwatch


def in_a_child(function):
    """Fails if the function does."""
    if not (child := os.fork()):
        signal.alarm(20 * SLOWNESS)
        try:
            function()
            os._exit(0)
        except BaseException:
            traceback.print_exc()
            os._exit(1)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 0, "see the child's stderr"


@pytest.fixture
def forker(endpoint, member, link):
    """worker:0 here, linked to worker:1, which will fork."""
    cluster = loopback_cluster()
    me = endpoint(cluster, rank=0, transport=link)
    other = member(cluster, 1)
    converse(me, other, 1)
    return me, other


def misuse_in_a_child(me):
    me.out = np.zeros(LARGE, np.uint8)
    me.shared = rt.empty(LARGE, np.uint8)
    me.shared[:] = pattern(LARGE)
    me.transfers = [me.irecv("w", 0, out=me.out), me.isend("shared", me.shared, 0)]

    def misuse():
        calls = [
            lambda: me.send("w", 1),
            lambda: me.recv("w"),
            lambda: me.scope("s").isend("w", pattern(LARGE)).wait(),
            lambda: me.irecv("w", 0).wait(),
            lambda: me.abort(1),
            lambda: rt.wait_all(me.transfers),
            lambda: rt.wait_any(me.transfers).wait(),
            *(transfer.wait for transfer in me.transfers),
        ]
        for call in calls:
            with pytest.raises(rt.TransferCancelledError, match="fork"):
                call()
        assert me.alive == []
        assert me.stats()["pending"] == []
        assert_same(me.shared, pattern(LARGE))
        me.shared[:] = 0
        for transfer in me.transfers:
            transfer.cancel()
        me.close()
        vars(me).pop("transfers").clear()
        del me.shared, me.out
        gc.collect()
        _exit._run_hooks()

    in_a_child(misuse)


def finish_transfers(me):
    assert_same(rt.wait_all(me.transfers)[0], pattern(LARGE))
    give(me, "step", 0, step=1)


def test_a_childs_endpoints_are_inert_and_its_parents_unharmed(forker, caplog):
    me, other = forker
    other.ask(misuse_in_a_child)
    other.order(finish_transfers)
    give(me, "w", 1)
    take(me, "shared", 1)
    other.outcome()
    take(me, "step", 1, step=1)
    assert "lost" not in caplog.text


def start_afresh_in_a_child(me, cluster, link):
    def start_afresh():
        with rt.Endpoint(cluster, rank=1, transport=link) as fresh:
            shared = rt.empty(LARGE, np.uint8)
            fresh.isend("echo", fresh.recv("w", out=shared)).wait()

    in_a_child(start_afresh)


def test_a_child_can_make_an_endpoint_of_its_own(forker, endpoint, link):
    me, other = forker
    cluster = loopback_cluster()
    second = endpoint(cluster, rank=0, transport=link)
    other.order(start_afresh_in_a_child, cluster, link)
    give(second, "w", 1)
    take(second, "echo", 1)
    other.outcome()
    converse(me, other, 1)


def use_the_default_in_a_child(_):
    rt.send("w", 1)

    def use():
        with pytest.raises(rt.TransferCancelledError, match="fork"):
            rt.recv("w")
        with pytest.raises(rt.ConfigError, match=r"fork.*shutdown"):
            rt.init()
        rt.shutdown()
        rt.send("w", 2)
        assert rt.recv("w") == 2

    in_a_child(use)
    return int(rt.recv("w"))


def test_a_child_must_shut_the_default_endpoint_down_to_have_its_own(remote):
    assert remote(use_the_default_in_a_child).hear() == 1


def fork_during_init(_, port):
    def check_in():
        with contextlib.suppress(rt.TransportError):
            rt.init(rank=0, size=2, root=f"127.0.0.1:{port}")

    def use():
        rt.send("w", 2)
        assert rt.recv("w") == 2
        assert rt.stats()["peers"] == rt.init().stats()["peers"]

    threading.Thread(target=check_in, daemon=True).start()
    eventually(lambda: any("check-in" in it.name for it in threading.enumerate()))
    in_a_child(use)


def test_a_child_can_init_though_a_thread_of_its_parent_was_in_init(remote):
    remote(fork_during_init, *free_ports(1)).hear()


def leave_a_child_behind(me):
    ready, say_ready = os.pipe()
    if not (child := os.fork()):
        signal.alarm(60 * SLOWNESS)
        os.write(say_ready, b".")
        signal.pause()
    os.read(ready, 1)
    return child


def test_a_child_that_outlives_its_parent_holds_neither_link_nor_port(endpoint, member, link):
    cluster = loopback_cluster()
    me = endpoint(cluster, rank=0, transport=link)
    first = member(cluster, 1)
    converse(me, first, 1, SMALL)
    orphan = first.ask(leave_a_child_behind)
    try:
        with stopwatch() as waited, pytest.raises(rt.PeerLostError):
            first.process.kill()
            me.recv("w", 1)
        assert waited.running < 2 * SLOWNESS
        first.kill()
        second = member(cluster, 1)
        await_link(me, 1)
        converse(me, second, 1, SMALL)
    finally:
        os.kill(orphan, signal.SIGKILL)


@contextlib.contextmanager
def traffic(me):
    """Has the member at the other end echo tensors, on a thread, until the block ends."""
    stop, rounds, out = threading.Event(), [], np.empty(LARGE, np.uint8)

    def run():
        try:
            while not (stop.is_set() and rounds):
                echo = me.irecv("echo", 0, out=out if len(rounds) % 2 else None)
                me.isend("w", tensor := pattern(LARGE, len(rounds)), 0).wait()
                rounds.append(np.array_equal(echo.wait(), tensor))
        except rt.TransportError as error:
            rounds.append(error)
        me.send("w", rt.DEAD, 0)

    thread = threading.Thread(target=run)
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join()
    assert set(rounds) == {True}, set(rounds)


def echo(me):
    while (tensor := me.recv("w", 1, timeout=60 * SLOWNESS)) is not rt.DEAD:
        me.send("echo", tensor, 1)


def fork_during_traffic(me):
    def touch_everything():
        rt.empty(LARGE, np.uint8)[:] = 1
        with pytest.raises(rt.TransferCancelledError):
            me.send("w", pattern(LARGE))

    with traffic(me):
        for _ in range(50 // SLOWNESS):
            in_a_child(touch_everything)


@pytest.mark.slow
def test_forks_in_the_midst_of_traffic_change_no_byte(forker):
    me, other = forker
    other.order(fork_during_traffic)
    echo(me)
    other.outcome()


def load_data(me):
    import torch

    samples = rt.empty((64, 1000))
    samples[:] = np.arange(64)[:, None]
    dataset = torch.utils.data.TensorDataset(torch.from_numpy(samples))
    loader = torch.utils.data.DataLoader(dataset, 8, num_workers=2, multiprocessing_context="fork")
    with traffic(me):
        for _ in range(2):
            for (batch,) in loader:
                me.send("batch", batch, 0)


@pytest.mark.slow
@pytest.mark.framework
@pytest.mark.parametrize("link", ["shm", "tcp"])
def test_a_forked_data_loader_harms_nothing(forker, caplog):
    me, other = forker
    other.order(load_data)
    echo(me)
    other.outcome()
    batches = np.concatenate([me.recv("batch") for _ in range(16)])
    assert_same(batches, np.tile(np.arange(64, dtype=np.float32)[:, None], (2, 1000)))
    assert "lost" not in caplog.text


def count_heaps_in_a_child(me):
    def count():
        # Its own heap is left, which it has never mapped.
        assert sum("heap" in it for it in descriptors()) <= 1
        assert "transport.heap" not in Path("/proc/self/maps").read_text()

    me.recv("w", 0)
    in_a_child(count)


@pytest.mark.parametrize("link", ["shm"])
def test_a_child_does_not_keep_a_peers_heap_alive(forker):
    me, other = forker
    other.order(count_heaps_in_a_child)
    me.isend("w", rt.empty(LARGE, np.uint8), 1).wait()
    other.outcome()
