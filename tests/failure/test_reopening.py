"""Members close their endpoints and open new ones, each in its own time."""

import asyncio
import json
import os
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from remote_process import await_link

import rdma_transport as rt
from rdma_transport import collectives
from rdma_transport._cluster import links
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


def test_transfers_that_the_old_endpoint_left_waiting_go_on_with_the_new_one(
    quick_and_slow, reopen
):
    quick, slow = quick_and_slow
    sizes = [SMALL, LARGE, SMALL, LARGE]
    answer = quick.irecv("answer", 1, out=np.zeros(LARGE, np.uint8))
    for seed, size in enumerate(sizes[:3]):
        quick.send("w", pattern(size, seed))
    eventually(lambda: received(slow, "BUFFER_REQUEST") == 2)
    slow.close()
    quick.send("w", pattern(sizes[3], 3))

    slow = reopen(1)
    for seed, size in enumerate(sizes):
        assert_same(slow.recv("w", 0), pattern(size, seed))
    slow.send("answer", pattern(LARGE))
    assert_same(answer.wait(), pattern(LARGE))
    slow.close()
    with pytest.raises(rt.PeerLostError):
        quick.recv("answer", 1)


def test_a_member_that_never_opens_again_is_waited_for_until_connect_timeout(endpoint, link):
    cluster = loopback_cluster()
    slow = endpoint(cluster, rank=1, transport=link)
    endpoint(cluster, rank=0, transport=link).close()
    quick = endpoint(cluster, rank=0, transport=link, connect_timeout=2 * SLOWNESS)
    receive = quick.irecv("w", 1)
    eventually(lambda: quick.alive and slow.alive)
    slow.close()
    with pytest.raises(rt.TransferTimeoutError, match=r"connect_timeout.*not opened the next"):
        receive.wait()


def test_an_old_endpoint_that_has_sent_to_the_new_one_leaves_at_once(
    quick_and_slow, reopen, caplog
):
    quick, slow = quick_and_slow
    quick.send("w", pattern(LARGE))
    eventually(lambda: received(slow, "BUFFER_REQUEST"))
    slow.send("w", 1)
    slow.close()
    assert quick.recv("w", 1) == 1
    with pytest.raises(rt.PeerLostError):
        quick.recv("w", 1)
    eventually(lambda: "1 sent tensor was not delivered, beginning with 'w'" in caplog.text)
    with pytest.raises(rt.PeerLostError):
        reopen(1).recv("w", 0)


def test_a_member_may_be_several_endpoints_ahead(reopen):
    slow = reopen(1)
    for value in range(4):
        with reopen(0) as quick:
            quick.send("w", value)
    for value in range(4):
        assert slow.recv("w", 0) == value
        slow.close()
        slow = reopen(1)


def test_rounds_of_collectives_with_an_endpoint_for_each(reopen):
    def take_part(rank):
        sums = []
        for turn in range(6):
            with reopen(rank) as me:
                size = LARGE if turn % 3 else SMALL
                sums.append(collectives.all_reduce(np.full(size, turn, np.uint8), endpoint=me)[0])
                if turn % 2 == rank:
                    time.sleep(0.1)
        return sums

    with ThreadPoolExecutor(2) as threads:
        assert list(threads.map(take_part, (0, 1))) == [[0, 2, 4, 6, 8, 10]] * 2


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


BURST, BURST_SIZE = 120, 8000 if SLOWNESS > 1 else 64_000


def close(me):
    me.close()


def link_to_the_slow_one(me):
    me.answer = me.irecv("answer", 1)
    await_link(me, 1)


def send_burst(me):
    for seed in range(BURST):
        me.send("w", pattern(BURST_SIZE, seed), 1)


def take_burst(me):
    for seed in range(BURST):
        assert_same(me.recv("w", 0), pattern(BURST_SIZE, seed))


def test_what_had_not_left_the_sender_when_the_old_endpoint_closed_is_not_lost(member):
    cluster = loopback_cluster()
    quick, slow = member(cluster, 0), member(cluster, 1)
    quick.ask(close)
    quick.reopen()
    quick.ask(link_to_the_slow_one)
    slow.ask(await_link, 0)
    # More than the link holds is sent, and the sender's next event is the last GOODBYE.
    slow.freeze()
    quick.ask(send_burst)
    quick.freeze()
    slow.thaw()
    slow.order(close)
    time.sleep(0.3 * SLOWNESS)
    quick.thaw()
    slow.outcome()
    slow.reopen()
    slow.ask(take_burst)


def test_a_link_that_is_made_during_close_loses_nothing(quick_and_slow, reopen, monkeypatch):
    quick, slow = quick_and_slow
    negotiate, agreed = links.Negotiation.run, threading.Event()

    async def attach_late(negotiation):
        outcome = await negotiate(negotiation)
        if negotiation._me.name == slow.name and not agreed.is_set():
            agreed.set()
            await asyncio.sleep(0.2)
        return outcome

    monkeypatch.setattr(links.Negotiation, "run", attach_late)
    quick.send("w", 1)
    agreed.wait(20 * SLOWNESS)
    slow.close()
    assert reopen(1).recv("w", 0, timeout=5 * SLOWNESS) == 1
