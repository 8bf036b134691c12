"""The core on the real driver, when strict_card.c makes teardown fail or the kernel seem old."""

import os
import re
import signal
import subprocess
import sys

import pytest
import strict_card

from support import SLOWNESS, free_ports

pytestmark = [pytest.mark.verbs, pytest.mark.slow]

PRELUDE = """
import os, resource, signal, sys, numpy as np, rdma_transport as rt
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
cluster = {"worker": [f"127.0.0.1:{port}" for port in sys.argv[1:]]}
a, b = (rt.Endpoint(cluster, rank=rank, transport="verbs") for rank in range(2))
a.send("link", 0)
b.recv("link")
"""

CLOSE = """
receive = b.irecv("w", 0, out=np.zeros(200_000, np.uint8))
b.close(0)
print(type(receive.exception()).__name__, flush=True)
os._exit(0)
"""

FAIL = """
receive = a.irecv("never", 1)
os.environ["STRICT_CARD_FAULTS"] = {faults!r}
try:
    a.isend("w", 0)
    receive.wait()
except rt.PeerLostError as error:
    print(error, flush=True)
os._exit(0)
"""

FORK = """
sent = np.arange(30_000)
shared = rt.empty(sent.shape, sent.dtype)
for _ in range(3):
    a.send("w", sent)
kept, idle = b.recv("w"), b.recv("w")
b.recv("w", out=shared)
del idle
assert rt._core.count_mrs() >= 3
if not (child := os.fork()):
    with rt.Endpoint() as own:
        own.send("w", sent)
        arrays = [kept, shared, own.recv("w")]
    intact = all(np.array_equal(it, sent) for it in arrays)
    kept[:] = 0
    os._exit(not intact)
print(os.waitpid(child, 0)[1], np.array_equal(kept, sent))
a.send("w", -sent)
print(np.array_equal(b.recv("w", out=kept), -sent))
"""


@pytest.fixture(scope="module")
def wrapper(tmp_path_factory):
    return strict_card.build_wrapper(tmp_path_factory.mktemp("card_faults"))


@pytest.fixture
def run(wrapper, tmp_path):
    def run(faults, program=""):
        variables = strict_card.variables(wrapper, tmp_path / "report")
        return subprocess.run(
            [sys.executable, "-c", PRELUDE + program, *map(str, free_ports(2))],
            env=os.environ | variables | {"STRICT_CARD_FAULTS": faults},
            capture_output=True,
            text=True,
            timeout=100 * SLOWNESS,
        )

    return run


@pytest.mark.parametrize(("faults", "resets"), [("no_destroy", True), ("unplugged", False)])
def test_transfers_end_once_the_queue_pair_is_reset_or_gone(run, tmp_path, faults, resets):
    ended = run(faults, CLOSE)
    assert (ended.returncode, ended.stdout) == (0, "TransferCancelledError\n"), ended.stderr
    assert bool(strict_card.read(tmp_path / "report", "reset")) == resets


def test_no_transfer_ends_while_the_card_may_still_write(run):
    ended = run("no_destroy no_reset", CLOSE)
    assert (ended.returncode, ended.stdout) == (-signal.SIGABRT, "")
    assert "can neither destroy nor reset a queue pair" in ended.stderr


@pytest.mark.parametrize(
    ("faults", "cause"),
    [("no_send", "Input/output error"), ("no_send port_down", "its port is not active")],
)
def test_a_failed_queue_pair_blames_its_port_only_if_that_is_down(run, faults, cause):
    ended = run("", FAIL.format(faults=faults))
    assert re.search(rf"posting a send failed on \S+: {cause}", ended.stdout), ended


def test_verbs_is_refused_where_a_fork_would_corrupt_it(run):
    ended = run("old_kernel no_fork_init")
    assert ended.returncode == 1
    assert "ConfigError" in ended.stderr and "RDMAV_FORK_SAFE=1" in ended.stderr


def test_a_child_has_the_received_arrays_on_a_kernel_without_copy_on_fork(run):
    ended = run("old_kernel", FORK)
    assert (ended.returncode, ended.stdout) == (0, "0 True\nTrue\n"), ended.stderr
