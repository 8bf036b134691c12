"""Members close their endpoints and open new ones, each in its own time."""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import rdma_transport as rt
from rdma_transport import collectives
from support import SLOWNESS, assert_same, eventually, loopback_cluster, pattern
from support.traffic import LARGE, SMALL, received


@pytest.fixture
def reopen(endpoint, link):
    cluster = loopback_cluster()
    return lambda rank: endpoint(cluster, rank=rank, transport=link)


@pytest.fixture
def quick_and_slow(reopen):
    """Rank 0 is in its second endpoint, and rank 1 still in its first."""
    first, slow = reopen(0), reopen(1)
    first.send("w", 0)
    first.send("left over", 0)
    first.close()
    assert slow.recv("w") == 0
    return reopen(0), slow


def assert_nothing_under(me, key):
    with pytest.raises((rt.TransferTimeoutError, rt.PeerLostError)):
        me.recv(key, timeout=0)


def test_what_reached_the_old_endpoint_goes_to_the_new_one(quick_and_slow, reopen, caplog):
    quick, slow = quick_and_slow
    quick.send("w", 1)
    quick.send("w", {"a": pattern(SMALL)}, step=4)
    quick.close()
    slow.close()
    assert "1 arrived tensor was never received, beginning with 'left over'" in caplog.text

    slow = reopen(1)
    assert slow.recv("w", 0) == 1
    assert_same(slow.recv("w", step=4)["a"], pattern(SMALL))
    assert_nothing_under(slow, "left over")


def test_a_large_tensor_that_the_old_endpoint_declined_is_reported_to_both(
    quick_and_slow, reopen, caplog
):
    quick, slow = quick_and_slow
    quick.send("w", pattern(LARGE))
    quick.send("w", 2)
    eventually(lambda: received(slow, "TENSOR_WRITE") == 3)
    slow.close()
    eventually(lambda: "1 sent tensor was not delivered, beginning with 'w'" in caplog.text)

    slow = reopen(1)
    with pytest.raises(rt.PeerLostError):
        slow.recv("w", 0)
    assert slow.recv("w", 0) == 2


def test_an_endpoint_that_has_received_from_the_new_one_keeps_nothing(
    quick_and_slow, reopen, caplog
):
    quick, stayer = quick_and_slow
    quick.send("unread", 1)
    quick.send("w", 1)
    quick.close()
    assert stayer.recv("w") == 1
    stayer.close()
    assert "2 arrived tensors were never received" in caplog.text
    assert_nothing_under(reopen(1), "unread")


NEVER_OPENS_AGAIN = """
import rdma_transport as rt
slow = rt.Endpoint({cluster}, rank=1)
rt.Endpoint({cluster}, rank=0).close()
with rt.Endpoint({cluster}, rank=0) as quick:
    quick.send("early", 1)
{ending}
"""


@pytest.mark.parametrize("ending", ["slow.close()", ""])
def test_what_was_kept_is_logged_at_exit(ending):
    program = NEVER_OPENS_AGAIN.format(cluster=loopback_cluster(), ending=ending)
    said = subprocess.run(
        [sys.executable, "-c", program], capture_output=True, text=True, timeout=60 * SLOWNESS
    )
    assert said.returncode == 0
    assert "never received, beginning with tensor of 'early' from worker:0" in said.stderr


def reduce_in_vain(me):
    collectives.all_reduce(np.full(2, 100.0), endpoint=me)


def test_a_collective_takes_nothing_from_a_members_predecessor(endpoint, member, link):
    cluster = loopback_cluster()
    me, first = endpoint(cluster, rank=0, transport=link), member(cluster, 1)
    first.order(reduce_in_vain)
    eventually(lambda: received(me, "TENSOR_WRITE"))
    first.kill()
    eventually(lambda: not me.alive)

    second = endpoint(cluster, rank=1, transport=link)
    eventually(lambda: me.alive)
    mine, theirs = np.ones(2), np.full(2, 2.0)
    with ThreadPoolExecutor(1) as thread:
        other = thread.submit(collectives.all_reduce, theirs, endpoint=second)
        collectives.all_reduce(mine, endpoint=me)
        other.result()
    assert mine.tolist() == theirs.tolist() == [3, 3]


TWO_PHASES = """
import sys
import rdma_transport as rt
me = rt.init()
rt.send("w", 1) if me.rank == 0 else rt.recv("w")
if me.rank == 1:
    sys.stdin.readline()
rt.shutdown()
me = rt.init()
rt.send("w", 2) if me.rank == 0 else print(rt.recv("w", timeout=60))
"""


def test_shutdown_and_init_under_tf_config_with_one_member_slower():
    def start(index):
        config = json.dumps({"cluster": cluster, "task": {"type": "worker", "index": index}})
        pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
        command, environment = (
            [sys.executable, "-c", TWO_PHASES],
            {**os.environ, "TF_CONFIG": config},
        )
        return subprocess.Popen(command, env=environment, text=True, **pipes)

    cluster = loopback_cluster()
    with start(0) as quick, start(1) as slow:
        assert quick.communicate(timeout=60 * SLOWNESS) == ("", "")
        assert slow.communicate("\n", timeout=60 * SLOWNESS) == ("2\n", "")
