"""A program ends without calling `close`."""

import contextlib
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from remote_process import await_loss

import rdma_transport as rt
from support import SLOWNESS, assert_same, eventually, loopback_cluster

pytestmark = pytest.mark.slow
# These differ above the link, and starting an interpreter is slow in a guest.
without_verbs = pytest.mark.parametrize("link", ["shm", "tcp"])


@pytest.fixture
def program(endpoint, link):
    """Returns an endpoint here, and the program, once it has sent its tensors."""
    with contextlib.ExitStack() as running:

        def start(ending):
            cluster = loopback_cluster()
            me = endpoint(cluster, rank=0, transport=link)
            script = Path(__file__).with_name("exiting.py")
            process = subprocess.Popen(
                [
                    sys.executable,
                    "-Wd",
                    "-Xfaulthandler",
                    script,
                    json.dumps(cluster),
                    link,
                    ending,
                ],
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                text=True,
                process_group=0,
            )
            running.enter_context(process)
            running.callback(lambda: process.poll() is None and os.killpg(process.pid, 9))
            me.send("link", 0)
            assert process.stdout.readline() == "sent\n", process.stderr.read()
            return me, process

        yield start


def complaints(process):
    errors = process.communicate(timeout=20 * SLOWNESS)[1]
    return [line for line in errors.splitlines() if "copied" not in line]


def await_goodbye(me, process):
    """So that delivery must happen during the exit."""
    eventually(lambda: me.stats()["peers"]["worker:1"]["received"]["GOODBYE"])
    assert process.poll() is None


def assert_delivered_quietly(me, process, last_key):
    await_goodbye(me, process)
    assert me.recv("small") == 7
    for key in ("large", last_key):
        assert_same(me.recv(key), np.arange(100_000))
    assert (complaints(process), process.returncode) == ([], 0)
    await_loss(me, 1)
    with pytest.raises(rt.PeerLostError, match="it closed its endpoint"):
        me.recv("more")


def test_an_exit_with_transfers_in_flight_delivers_and_is_quiet(program, caplog):
    assert_delivered_quietly(*program("exit"), "borrowed")
    assert not [message for message in caplog.messages if "lost" in message]


@without_verbs
@pytest.mark.parametrize("ending", ["return", "child returns", "atexit"])
def test_an_exit_delivers_what_is_sent_after_the_main_thread_has_ended(program, ending):
    assert_delivered_quietly(*program(ending), "late")


@without_verbs
@pytest.mark.parametrize("ending", ["status 256", "console", "generator"])
def test_what_only_looks_like_a_failure_delivers(program, ending):
    assert_delivered_quietly(*program(ending), "late")


def assert_abandoned(me, process):
    said = "\n".join(complaints(process))
    assert process.returncode == 1
    assert "RuntimeError: the loss is NaN" in said
    assert "1 sent tensor was not delivered, beginning with 'large'" in said
    assert me.recv("small") == 7
    with pytest.raises(rt.PeerLostError):
        me.recv("large")


def test_an_uncaught_exception_does_not_wait_for_the_receiver(program):
    assert_abandoned(*program("raise"))


@without_verbs
@pytest.mark.parametrize("ending", ["give up", "child raises", "child gives up"])
def test_nor_does_a_failing_sys_exit_or_child_of_multiprocessing(program, ending):
    assert_abandoned(*program(ending))


@without_verbs
def test_ctrl_c_ends_an_exit_that_waits_for_its_receiver(program):
    me, process = program("return")
    await_goodbye(me, process)
    process.send_signal(signal.SIGINT)
    assert "not delivered, beginning with 'large'" in "\n".join(complaints(process))
    assert process.returncode >= 0


@without_verbs
def test_an_exit_stops_waiting_when_the_receiver_leaves(program):
    me, process = program("return")
    await_goodbye(me, process)
    me.close(0)
    complaints(process)
    assert process.returncode == 0
