"""Calls that a signal handler, or another thread, makes during `init` and `shutdown`."""

import itertools
import logging
import math
import signal
import socket
import sys
import threading
import types

import numpy as np
import pytest
from holdings import holdings
from remote_process import LARGE

import rdma_transport as rt
from support import SLOWNESS, eventually, free_ports, loopback_cluster

INTERRUPTED = {"_default", "_endpoint", "_threads", "_cancellation"}


def once_waiting(call, where="handler"):
    """Makes the call at the next stall warning. The list returned gets its outcome."""
    outcomes = []

    def record(*_):
        try:
            outcomes.append(call())
        except rt.TransportError as error:
            outcomes.append(error)

    def trigger(entry):
        if "has waited" in entry.getMessage():
            logging.getLogger("rdma_transport").removeFilter(trigger)
            if where == "handler":
                signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)
            else:
                threading.Thread(target=record).start()

    signal.signal(signal.SIGUSR1, record)
    logging.getLogger("rdma_transport").addFilter(trigger)
    return outcomes


def assert_free(port):
    socket.create_server(("127.0.0.1", port)).close()


def check_in(rank, port, make=rt.init, **settings):
    return make(rank=rank, size=2, root=f"127.0.0.1:{port}", stall_warning=0.01, **settings)


def shut_down_during_init(_, port, where, meeting):
    once_waiting(rt.shutdown, where)
    with pytest.raises(rt.TransferCancelledError, match="shutdown"):
        if meeting == "store":
            store = types.SimpleNamespace(set=(values := {}).__setitem__, get=values.get)
            rt.init(rank=0, size=2, store=store, stall_warning=0.01)
        else:
            check_in(int(meeting == "client"), port)
    assert_free(port)
    assert rt.init().size == 1


@pytest.mark.parametrize("where", ["handler", "thread"])
@pytest.mark.parametrize("meeting", ["root", "client", "store"])
def test_shutdown_cancels_init(remote, where, meeting):
    remote(shut_down_during_init, *free_ports(1), where, meeting).hear()


def exit_during_init(_, port):
    once_waiting(lambda: (rt.shutdown(), sys.exit(0)))
    with pytest.raises(SystemExit):
        check_in(0, port)
    assert_free(port)


def test_a_handler_can_shut_down_and_exit_during_init(remote):
    remote(exit_during_init, *free_ports(1)).hear()


def look_during_init(_, port):
    def look():
        assert rt.stats() == {"pending": [], "buffered_bytes": 0, "peers": {}}
        threading.Thread(target=check_in, args=(1, port, rt.Endpoint), daemon=True).start()
        rt.init()

    outcomes = once_waiting(look)
    assert check_in(0, port) is rt.init()
    assert isinstance(outcomes[0], rt.ConfigError)
    assert "interrupted the init" in str(outcomes[0])


def test_during_init_a_handler_gets_empty_stats_and_cannot_init(remote):
    remote(look_during_init, *free_ports(1)).hear()


def interrupt_shutdown(parent, cluster, link, call):
    def start():
        return rt.init(cluster, rank=1, transport=link, timeout=math.inf, stall_warning=0.01)

    def interrupt():
        assert [it["key"] for it in rt.stats()["pending"]] == ["w"]
        parent.say("interrupted")
        return {"init": start, "shutdown": rt.shutdown, "close": first.close}[call]()

    first = start()
    rt.send("w", np.ones(LARGE, np.uint8))
    outcomes = once_waiting(interrupt)
    rt.shutdown()
    assert "closed" in repr(first)
    if call == "init":
        assert outcomes == [rt.init()] != [first]
        assert "closed" not in repr(rt.init())
    else:
        assert outcomes == [None]


@pytest.mark.parametrize("call", ["init", "shutdown", "close"])
def test_a_handler_that_interrupts_shutdown_loses_no_tensor(endpoint, remote, link, call):
    cluster = loopback_cluster()
    me = endpoint(cluster, rank=0, transport=link)
    other = remote(interrupt_shutdown, cluster, link, call)
    assert other.hear() == "interrupted"
    assert me.recv("w").sum() == LARGE
    other.hear()


def at_each_line(interrupt, work, check):
    """Runs `work` again and again, interrupted one line of the package later each time."""
    for target in itertools.count():
        lines = itertools.count()

        def trace(frame, event, _, target=target, lines=lines):
            if frame.f_globals["__name__"].rpartition(".")[2] not in INTERRUPTED:
                return None
            if event == "line" and next(lines) == target:
                interrupt()
            return trace

        sys.settrace(trace)
        try:
            work()
        finally:
            sys.settrace(None)
        check()
        if next(lines) <= target:
            return target


def call_at_each_line(_, cluster, call):
    def start():
        return rt.init(cluster, rank=0, timeout=10 * SLOWNESS)

    def allowing(errors, function):
        try:
            function()
        except errors as error:
            assert "init" in str(error)

    def work():
        allowing(rt.TransferCancelledError, start)
        rt.shutdown()

    def check():
        rt.shutdown()
        assert_free(int(cluster["worker"][0].rpartition(":")[2]))

    work()
    before = holdings()
    interrupt = rt.shutdown if call == "shutdown" else lambda: allowing(rt.ConfigError, start)
    assert at_each_line(interrupt, work, check) > 50
    eventually(lambda: holdings() == before)


@pytest.mark.parametrize("call", ["shutdown", "init"])
def test_a_call_between_any_two_lines_of_init_and_shutdown_leaves_nothing_open(remote, call):
    remote(call_at_each_line, loopback_cluster(), call).hear(60)


def ctrl_c_at_each_line(_, port):
    def interrupt():
        raise KeyboardInterrupt

    def work():
        try:
            made.append(rt.Endpoint({"worker": [f"127.0.0.1:{port}"]}, rank=0))
        except KeyboardInterrupt:
            assert_free(port)

    def check():
        while made:
            made.pop().close()

    made = []
    work()
    check()
    before = holdings()
    assert at_each_line(interrupt, work, check) > 20
    eventually(lambda: holdings() == before)


def test_ctrl_c_between_any_two_lines_of_the_constructor_leaves_nothing_open(remote):
    remote(ctrl_c_at_each_line, *free_ports(1)).hear(60)
