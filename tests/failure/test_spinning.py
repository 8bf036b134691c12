"""Whether a blocked thread spins or sleeps, by its state, which other load does not change."""

import math
import os
import subprocess
import sys
import time
from pathlib import Path

import pytest
from remote_process import SMALL, give, take

from support import eventually, loopback_cluster
from support.traffic import without_verbs

# The soft-RoCE guest has one CPU.
pytestmark = [pytest.mark.slow, without_verbs]

CPUS = sorted(os.sched_getaffinity(0))


def pin_and_close(me, cpu):
    os.sched_setaffinity(0, {cpu})
    me.close()


def own_id(_):
    return os.getpid()


def spins(process, thread=None):
    """Whether the thread is runnable at most of 20 looks."""
    stat = Path(f"/proc/{process}/task/{thread or process}/stat")
    states = []
    for _ in range(20):
        time.sleep(0.02)
        states.append(stat.read_text().rpartition(")")[2].split()[0])
    return states.count("R") > 10


def background_thread(process):
    threads = Path(f"/proc/{process}/task").iterdir()
    named = [it for it in threads if (it / "comm").read_text() == "rdma_transport\n"]
    return min(int(it.name) for it in named)


@pytest.fixture
def pinned(member):
    """Links two members, pinned to those CPUs. Returns them, and the id of the second."""
    if len(CPUS) < 2:
        pytest.skip("needs two CPUs")

    def start(cpus, spin):
        cluster = loopback_cluster()
        pair = [member(cluster, rank, spin=it) for rank, it in enumerate([0, spin])]
        for each, cpu in zip(pair, cpus, strict=True):
            each.ask(pin_and_close, CPUS[cpu])
            each.reopen()
        pair[1].order(take, "hello", 0, SMALL)
        pair[0].ask(give, "hello", 1, SMALL)
        pair[1].outcome()
        return *pair, pair[1].ask(own_id)

    return start


@pytest.mark.parametrize(
    ("cpus", "spin", "expected"),
    [
        pytest.param((0, 1), "60s", True, id="pinned apart"),
        pytest.param((1, 1), "60s", False, id="pinned together"),
        pytest.param((0, 1), 0, False, id="no spin"),
        pytest.param((1, 1), math.inf, True, id="inf overrides the masks"),
    ],
)
def test_a_wait_spins_if_it_has_a_core(pinned, cpus, spin, expected):
    sender, waiter, process = pinned(cpus, spin)
    waiter.order(take, "late", 0, SMALL)
    assert spins(process) == expected
    sender.ask(give, "late", 1, SMALL)
    waiter.outcome()


def test_a_spin_longer_than_the_interval_of_signal_checks_ends(pinned):
    sender, waiter, process = pinned((0, 1), "300ms")
    waiter.order(take, "late", 0, SMALL)
    eventually(lambda: not spins(process))
    assert not spins(process)
    sender.ask(give, "late", 1, SMALL)
    waiter.outcome()


@pytest.mark.parametrize(("spin", "expected"), [("60s", False), (math.inf, True)])
def test_the_background_thread_polls_only_under_inf(pinned, spin, expected):
    *_, process = pinned((0, 1), spin)
    assert spins(process, background_thread(process)) == expected


SLOW_ANSWERS = """
import ctypes, os, subprocess, sys, time
import rdma_transport as rt

rank = len(sys.argv) - 3
other = None if rank else subprocess.Popen([*sys.orig_argv, "other"], stdout=subprocess.DEVNULL)
with rt.Endpoint({"worker": sys.argv[1:3]}, rank=rank, timeout=20) as me:
    if rank:
        # On tcp the kernel tells the true CPU. The preloaded call would not move it.
        mask = (1 << int(os.environ["SAME_CPU"])).to_bytes(128, "little")
        assert ctypes.CDLL("libc.so.6").sched_setaffinity(0, 128, mask) == 0
    for _ in range(100):
        if rank:
            time.sleep(0.005)
            me.send("w", 1)
        else:
            me.recv("w")
sys.exit(other and other.wait())
"""


def test_a_wait_that_spins_in_vain_on_its_peers_cpu_moves_and_keeps_its_mask(tmp_path, link):
    if len(CPUS) < 2:
        pytest.skip("needs two CPUs")
    library = tmp_path / "same_cpu.so"
    source = Path(__file__).with_name("same_cpu.c")
    subprocess.run(["gcc", "-D_GNU_SOURCE", "-shared", "-fPIC", source, "-o", library], check=True)
    masks = subprocess.run(
        [sys.executable, "-c", SLOW_ANSWERS, *loopback_cluster()["worker"]],
        env=os.environ
        | {"LD_PRELOAD": str(library), "SAME_CPU": str(CPUS[0]), "RDMA_TRANSPORT_TRANSPORT": link},
        stdout=subprocess.PIPE,
        text=True,
        check=True,
        timeout=60,
    ).stdout.splitlines()
    assert masks
    assert masks == [f"{len(CPUS) - 1} 0", f"{len(CPUS)} 1"] * (len(masks) // 2)
