"""No wait is silent: each says who and what it is waiting for."""

import asyncio
import contextlib
import itertools
import re
from concurrent.futures import ThreadPoolExecutor

import pytest
from remote_process import LARGE, PEER_TIMEOUT, SMALL, await_loss, converse, give

import rdma_transport as rt
from support import eventually, free_ports, loopback_cluster, pattern

STALL = 0.05


def stalls(caplog):
    return [message for message in caplog.messages if "has waited" in message]


@contextlib.contextmanager
def stalled(me, wait):
    """Runs the wait on another thread, until an abort of step 12 ends it."""
    with ThreadPoolExecutor(1) as thread:
        waiting = thread.submit(wait)
        try:
            yield
            assert not waiting.done()
        finally:
            me.abort(12)
        assert isinstance(waiting.exception(), rt.StepAbortedError | None)


def first_stall(me, wait, caplog):
    caplog.clear()
    with stalled(me, wait):
        return eventually(lambda: stalls(caplog))[0]


async def awaited(transfer):
    return await transfer


def test_every_wait_names_its_key_step_and_peer(endpoint, member, link, caplog):
    cluster = loopback_cluster()
    me = endpoint(cluster, rank=0, transport=link, stall_warning=STALL, max_buffered_bytes=0)
    converse(me, member(cluster, 1), 1, SMALL)
    waits = {
        "recv": lambda it: it.recv("w", 1, step=12),
        "wait": lambda it: it.irecv("w", 1, step=12).wait(),
        "wait_any": lambda it: rt.wait_any([it.irecv("w", 1, step=12)]),
        "wait_all": lambda it: rt.wait_all([it.irecv(key, 1, step=12) for key in "wx"]),
        "await": lambda it: asyncio.run(awaited(it.irecv("w", 1, step=12))),
        "send": lambda it: it.send("w", pattern(LARGE), 1, step=12),
    }
    for name, wait in waits.items():
        scope = me.scope(name)
        warning = first_stall(scope, lambda wait=wait, scope=scope: wait(scope), caplog)
        what = "send of {} to" if name == "send" else "recv of {} from"
        what = what.format(f"'w' (step 12, scope '{name}')")
        assert warning.startswith(f"worker:0: {what} worker:1 has waited")
        assert f"worker:1 is alive over {link}" in warning
        assert ("Also pending: recv of 'x'" in warning) == (name == "wait_all")
        assert ("max_buffered_bytes" in warning) == (name == "send")


def give_in(me, scope, key, size, step):
    give(me.scope(scope), key, 0, size, step=step)
    give(me, "flush", 0, SMALL)


def test_a_stall_points_to_the_nearest_miss(endpoint, member, link, caplog):
    cluster = loopback_cluster(3)
    me = endpoint(cluster, rank=0, transport=link, stall_warning=STALL)
    others = {rank: member(cluster, rank) for rank in (1, 2)}
    cases = [
        ([(1, "grad", 40), (1, "grad", 13)], "worker:1 has sent that key for step 13. Do both"),
        ([(1, "grad", None)], "worker:1 has sent that key with no step"),
        ([(2, "grad", 13), (2, "grad", 12)], "worker:2 has sent that key. Is src the right"),
        ([(1, "grads", 12)], "worker:1 has sent 'grads'. Is one key misspelt?"),
    ]
    for index, (sent, hint) in enumerate(cases):
        for size, (src, key, step) in zip((SMALL, LARGE), sent, strict=False):
            others[src].ask(give_in, str(index), key, size, step)
            me.recv("flush", src)
        scope = me.scope(str(index))
        assert hint in first_stall(scope, lambda it=scope: it.recv("grad", 1, step=12), caplog)


def test_a_stall_of_a_receive_from_anyone_says_who_is_not_linked(endpoint, member, link, caplog):
    cluster = loopback_cluster(4)
    me = endpoint(cluster, rank=0, transport=link, stall_warning=STALL)
    others = {rank: member(cluster, rank) for rank in (1, 2)}
    for rank, other in others.items():
        converse(me, other, rank, SMALL)
    others[2].kill()
    await_loss(me, 2)
    warning = first_stall(me, lambda: me.recv("w", step=12), caplog)
    assert "recv of 'w' (step 12) from any member" in warning
    assert re.search("1 of 3 other members are linked; not worker:2.* worker:3", warning)


@pytest.mark.slow
@pytest.mark.parametrize("link", ["shm"])
def test_a_stall_does_not_call_a_frozen_member_alive(endpoint, member, link):
    cluster = loopback_cluster(3)
    me = endpoint(cluster, rank=0, transport=link, peer_timeout=6 * PEER_TIMEOUT)
    sleeper = member(cluster, 1)
    converse(me, sleeper, 1, SMALL)
    sleeper.freeze()

    def hint(src):
        with pytest.raises(rt.TransferTimeoutError) as raised:
            me.recv("w", src, timeout=0)
        return str(raised.value)

    eventually(lambda: re.search("silent for .* s, so it may be frozen", hint(1)))
    eventually(lambda: re.search("No heartbeat.*worker:1", hint(None)))


def test_a_stall_says_where_an_absent_member_was_sought(endpoint, link, caplog):
    cluster = loopback_cluster()
    me = endpoint(cluster, rank=0, transport=link, stall_warning=STALL)
    hint = f"worker:1 has never been reached: {cluster['worker'][1]}: nothing listens there"
    with stalled(me, lambda: me.recv("w", 1, step=12)):
        eventually(lambda: any(hint in warning for warning in stalls(caplog)))


def test_a_stall_in_close_names_the_tensor_that_is_owed(endpoint, member, link, caplog):
    cluster = loopback_cluster()
    me = endpoint(cluster, rank=0, transport=link, stall_warning=STALL)
    other = member(cluster, 1)
    converse(me, other, 1, SMALL)
    give(me, "owed", 1, step=3)
    with ThreadPoolExecutor(1) as thread:
        closing = thread.submit(me.close)
        owed = "worker:0, in close: send of 'owed' (step 3) to worker:1 has waited"
        eventually(lambda: owed in caplog.text)
        other.ask(rt.Endpoint.recv, "owed", step=3)
        closing.result()


def test_a_stall_in_check_in_names_who_is_absent(caplog):
    absent = "worker:1.* worker:2 have not checked in"

    def warnings():
        root = f"127.0.0.1:{free_ports(1)[0]}"
        with pytest.raises(rt.TransferTimeoutError, match=absent):
            rt.Endpoint(rank=0, size=3, root=root, stall_warning=1e-6, connect_timeout=0.3)
        return stalls(caplog)

    # On a busy machine the time can be up before the first warning.
    assert re.search(absent, eventually(warnings)[0])


@pytest.mark.slow
@pytest.mark.parametrize("how", ["recv", "await"])
def test_warnings_come_ever_more_rarely(endpoint, caplog, how):
    me = endpoint(loopback_cluster(), rank=0, stall_warning=STALL)
    waits = {
        "recv": lambda: me.recv("w", step=12),
        "await": lambda: asyncio.run(awaited(me.irecv("w", step=12))),
    }
    with stalled(me, waits[how]):
        eventually(lambda: len(stalls(caplog)) >= 5, 30)
    times = [float(re.search(r"has waited (\S+) s", warning)[1]) for warning in stalls(caplog)]
    assert all(later >= 1.98 * earlier for earlier, later in itertools.pairwise(times))


def test_a_wait_shorter_than_stall_warning_is_silent(endpoint, caplog):
    me = endpoint(loopback_cluster(), rank=0, stall_warning=60)
    with pytest.raises(rt.TransferTimeoutError):
        me.recv("w", timeout=0.25)
    assert not stalls(caplog)
