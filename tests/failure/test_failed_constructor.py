"""An endpoint that cannot be made says why, and keeps no port, thread or descriptor."""

import itertools
import signal
import socket
import subprocess
import sys
import threading

import pytest
from holdings import holdings

import rdma_transport as rt
from support import SLOWNESS, eventually, free_ports


def fail_at_each_thread(_, port, folder, failure):
    def make():
        return rt.Endpoint({"worker": [f"127.0.0.1:{port}"]}, rank=0, trace=folder)

    def start(thread):
        if next(starts) != target:
            really_start(thread)
        elif failure is RuntimeError:
            raise RuntimeError("can't start new thread")
        else:
            really_start(thread)
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    signal.signal(signal.SIGINT, signal.default_int_handler)
    make().close()
    before, errors = holdings(), []
    really_start, threading.Thread.start = threading.Thread.start, start
    for target in range(4):  # noqa: B007
        starts = itertools.count()
        try:
            make().close()
        except failure as error:
            errors.append(error)
        # While the traceback still holds the constructor's frames.
        socket.create_server(("127.0.0.1", port)).close()
    assert len(errors) >= 3
    errors.clear()
    eventually(lambda: holdings() == before)


@pytest.mark.parametrize("failure", [RuntimeError, KeyboardInterrupt])
def test_a_thread_that_cannot_start_or_ctrl_c_leaves_nothing_open(remote, tmp_path, failure):
    remote(fail_at_each_thread, *free_ports(1), str(tmp_path), failure).hear()


def fail_to_check_in(_, port, failure):
    def start(thread):
        if failure is KeyboardInterrupt:
            really_start(thread)
        raise failure

    before = holdings()
    really_start, threading.Thread.start = threading.Thread.start, start
    with pytest.raises(failure) as kept:
        rt.Endpoint(rank=0, size=2, root=f"127.0.0.1:{port}")
    socket.create_server(("127.0.0.1", port)).close()
    eventually(lambda: holdings() == before)
    del kept


@pytest.mark.parametrize("failure", [RuntimeError, KeyboardInterrupt])
def test_nor_does_either_at_the_start_of_check_in(remote, failure):
    remote(fail_to_check_in, *free_ports(1), failure).hear()


def close_with_no_threads(_, port):
    def refuse(thread):
        raise RuntimeError("can't create new thread at interpreter shutdown")

    me = rt.Endpoint({"worker": [f"127.0.0.1:{port}"]}, rank=0)
    threading.Thread.start = refuse
    me.close()
    socket.create_server(("127.0.0.1", port)).close()


def test_closing_needs_no_new_thread(remote):
    remote(close_with_no_threads, *free_ports(1)).hear()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("patch", "outcome"),
    [
        ("import gevent.monkey, eventlet", "1"),
        ("import gevent.monkey as it; it.patch_all()", "gevent has monkey-patched threading"),
        ("import gevent.monkey as it; it.patch_all(thread=False)", "gevent has monkey-patched"),
        ("import eventlet; eventlet.monkey_patch()", "eventlet has monkey-patched thread"),
        ("import eventlet; eventlet.monkey_patch(thread=False)", "eventlet has monkey-patched"),
    ],
)
def test_green_threads_are_refused_at_once(patch, outcome):
    program = f"""{patch}
import rdma_transport as rt
try:
    print(rt.init().size)
except rt.ConfigError as error:
    print(error)
"""
    command = [sys.executable, "-Wignore", "-c", program]
    ran = subprocess.run(command, capture_output=True, text=True, timeout=30 * SLOWNESS)
    assert (ran.stderr, ran.returncode) == ("", 0)
    assert ran.stdout.startswith(outcome)
