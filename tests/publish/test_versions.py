"""publish and fetch: which version a reader gets, and what closing waits for."""

import asyncio
import gc
import logging
import threading
import weakref

import numpy as np
import pytest

import rdma_transport as rt
from support import SLOWNESS, assert_same, eventually, pattern
from support.traffic import assert_idle, both_sizes, flush


def version(step, size=100):
    return {"w": pattern(size, step), "step": np.array(step)}


def is_told(fetch, text):
    """Whether a source has answered so. The fetch stays pending."""
    with pytest.raises(rt.TransferTimeoutError) as caught:
        fetch.wait(0.01)
    return text in str(caught.value)


@both_sizes
def test_any_number_of_readers_get_the_version(members, size):
    trainer, *readers = members(3)
    with trainer.publish("policy", version(12, size), step=12) as publication:
        assert (publication.key, publication.step) == ("policy", 12)
        for reader in (*readers, trainer, *readers):
            got = reader.fetch("policy", trainer.name)
            assert list(got) == ["w", "step"]
            assert_same(got["w"], pattern(size, 12))
            out = version(0, size)
            fetch = reader.ifetch("policy", [0], out=out)
            assert fetch.wait() is out
            assert (fetch.key, fetch.step, fetch.peer) == ("policy", 12, trainer.name)
            assert_same(out["w"], pattern(size, 12))
    assert_idle(trainer, *readers)


@pytest.mark.parametrize(
    "value",
    [3, b"bytes", np.empty((0, 3)), pattern(60).reshape(6, 10).T[::-2], np.arange(3, dtype=">i4")],
    ids=["number", "buffer", "empty", "strided", "big-endian"],
)
@pytest.mark.parametrize("copy", [False, True])
def test_publish_takes_what_send_takes(endpoint, value, copy):
    me = endpoint()
    me.send("value", value)
    me.publish("value", value, copy=copy)
    assert_same(me.fetch("value", 0), me.recv("value"))


def test_dead_and_empty_values(endpoint):
    me, out = endpoint(), np.ones(2)
    for value in (rt.DEAD, {}, rt.Tree([1, "a"]), rt.Tree(None)):
        me.publish("value", value, copy=True)
        assert me.fetch("value", 0) == (value.value if isinstance(value, rt.Tree) else value)
    me.publish("value", rt.DEAD)
    assert me.fetch("value", 0, out=out) is rt.DEAD
    assert out.all()


def test_a_reader_waits_for_the_first_version_and_for_a_newer_one(pair):
    first, newer = pair.b.ifetch("policy", 0), pair.b.ifetch("policy", 0, newer_than=1)
    eventually(lambda: is_told(first, "It has not published that key"))
    assert (first.step, pair.b.stats()["pending"][0]["op"]) == (None, "fetch")
    for step in range(2):
        assert pair.a.publish("policy", version(step)).step == step
    assert first.wait()["step"] == first.step == 0
    eventually(lambda: is_told(newer, "last version is step 1, and this needs step 2 or later"))
    pair.a.publish("policy", version(7), step=7)
    assert newer.wait()["step"] == newer.step == 7
    assert pair.b.fetch("policy", 0, newer_than=-1)["step"] == 7


def test_a_reader_that_was_waiting_gets_a_version_that_is_closed_at_once(pair):
    fetch = pair.b.ifetch("policy", 0)
    eventually(lambda: is_told(fetch, "not published"))
    state = version(3, 300_000)
    pair.a.publish("policy", state).close()
    state["w"][:] = 0
    assert_same(fetch.wait()["w"], pattern(300_000, 3))
    with pytest.raises(rt.TransferTimeoutError, match="has closed its last version, step 0"):
        pair.b.fetch("policy", 0, timeout=0.6 * SLOWNESS)
    assert_idle(pair.a, pair.b)


def test_a_time_out_of_zero_takes_a_version_that_is_there(pair):
    out = version(0, 2_000_000)
    with pytest.raises(rt.TransferTimeoutError, match="fetch of 'policy' from worker:0 timed out"):
        pair.b.fetch("policy", 0, out=out, timeout=0)
    pair.a.publish("policy", version(1, 2_000_000))
    assert pair.b.fetch("policy", 0, out=out, timeout=SLOWNESS - 1)["step"] == 1


def test_steps_rise_while_a_version_is_open(endpoint):
    me = endpoint()
    publication = me.publish("policy", 5, step=5)
    with pytest.raises(
        rt.ConfigError, match=r"'policy' cannot be published: step 5 is open.*not 5"
    ):
        me.publish("policy", 6, step=5)
    assert me.fetch("policy", 0) == 5
    publication.close()
    publication.close()
    me.publish("policy", 2, step=2).close()
    assert me.publish("policy", 3).step == me.fetch("policy", 0) == 3


def test_a_copy_is_a_snapshot(pair):
    state = version(1, 300_000)
    pair.a.publish("policy", rt.Tree([state, state["w"]]), copy=True)
    state["w"][:] = 0
    got = pair.b.fetch("policy", 0)
    assert got[1] is got[0]["w"]
    assert_same(got[1], pattern(300_000, 1))


def test_a_dropped_publication_lasts_until_a_later_step_takes_over(pair):
    weights = pattern(100_000)
    alive = weakref.ref(weights)
    pair.a.publish("policy", weights)
    del weights
    gc.collect()
    assert_same(pair.b.fetch("policy", 0), pattern(100_000))
    pair.a.publish("policy", 1)
    eventually(lambda: alive() is None)


def test_scopes_have_publications_of_their_own(pair):
    pair.a.scope("x").publish("yz", 1)
    pair.a.scope("xy").publish("z", 2)
    assert [pair.b.scope("x").fetch("yz", 0), pair.b.scope("xy").fetch("z", 0)] == [1, 2]
    with pytest.raises(rt.TransferTimeoutError):
        pair.b.fetch("z", 0, timeout=0)


def test_a_fetch_is_a_transfer(pair):
    async def fetch():
        return await pair.b.ifetch("policy", 0, newer_than=0)

    cancelled, called = pair.b.ifetch("other", 0, out=np.zeros(3)), threading.Event()
    cancelled.add_done_callback(lambda _: called.set())
    assert cancelled.cancel() and called.wait(20 * SLOWNESS)
    assert isinstance(cancelled.exception(), rt.TransferCancelledError)
    pair.b.ifetch("dropped", 0)
    pair.a.publish("policy", 7, step=1)
    with pair.b.completion_queue() as queue:
        queue.add(pair.b.ifetch("policy", 0))
        assert rt.wait_all([*queue.wait(), pair.b.isend("x", 1)]) == [7, None]
    assert asyncio.run(fetch()) == 7
    assert_idle(pair.a, pair.b)


def test_fetches_that_end_early_leave_nothing_behind(pair):
    weights = pattern(300_000)
    for step in range(60):
        publication = pair.a.publish("policy", weights[: 100 if step % 2 else None])
        fetches = [pair.b.ifetch(key, 0) for key in ("policy", "other", "policy")]
        flush(pair.b, pair.a)
        del fetches
        publication.close(0 if step % 3 else None)
    for member in (pair.a, pair.b):
        eventually(lambda member=member: member._engine.subjects() == [])


def test_a_fetch_is_served_past_a_backlog_of_unexpected_tensors(pair):
    for step in range(14_000 // SLOWNESS):
        pair.b.send("unwanted", 0, step=step)
    pair.a.publish("policy", 7)
    assert pair.b.fetch("policy", 0) == 7


def test_all_sources_must_have_the_step(members):
    *trainers, reader = members(3)

    def publish(rank, step):
        shard = rt.Shard(np.full(2, step), offset=[2 * rank], shape=[4])
        return trainers[rank].publish("policy", shard, step=step)

    publish(0, 5), publish(1, 4)
    out = np.zeros(4, int)
    fetch = reader.ifetch("policy", [0, 1], out=out)
    eventually(lambda: is_told(fetch, "last version is step 4, and the other sources need step 5"))
    assert fetch.peer == "worker:1" and not out.any()
    publish(1, 6)
    eventually(lambda: is_told(fetch, "last version is step 5"))
    publish(0, 6)
    assert fetch.wait().tolist() == [6] * 4 and fetch.step == 6


def test_a_source_that_lags_holds_up_no_other_for_long_and_may_go_back(members, caplog):
    *trainers, reader = members(3)
    publication = trainers[0].publish("policy", 9, step=9)
    trainers[1].publish("policy", 3, step=3)
    fetch = reader.ifetch("policy", [0, 1])
    eventually(lambda: is_told(fetch, "need step 9"))
    with caplog.at_level(logging.WARNING):
        publication.close()
    assert "cut off" not in caplog.text
    trainers[0].publish("policy", 3, step=3)
    assert fetch.wait() == 3


def test_closing_an_endpoint_serves_those_under_way_and_fails_the_others(pair):
    served, waiting = pair.b.ifetch("policy", 0), pair.b.ifetch("other", 0)
    eventually(lambda: is_told(served, "not published"))
    publication = pair.a.publish("policy", pattern(2_000_000))
    pair.a.close()
    assert_same(served.wait(), pattern(2_000_000))
    with pytest.raises(rt.PeerLostError, match="fetch of 'other' from worker:0 failed: worker:0"):
        waiting.wait()
    publication.close()
    with pytest.raises(rt.TransferCancelledError, match="closed"):
        pair.a.publish("policy", 1)
    with pytest.raises(rt.TransferCancelledError, match="closed"):
        pair.a.fetch("policy", 1)


def test_a_fetch_from_a_member_that_never_starts_times_out(members):
    reader, trainer = members()
    trainer.close()
    with pytest.raises(rt.TransferTimeoutError, match="worker:1 has never been reached"):
        reader.fetch("policy", 1, timeout=0.1)
    assert reader._engine.subjects() == []


def test_a_guest_fetches_and_leaves(endpoint, link):
    trainer = endpoint(transport=link)
    trainer.publish("policy", version(1, 100_000))
    for _ in range(3):
        with endpoint(transport=link) as reader:
            name = reader.connect(trainer.listen("127.0.0.1:0"))
            waiting = reader.ifetch("other", name)
            assert_same(reader.fetch("policy", name)["w"], pattern(100_000, 1))
            reader.disconnect(name)
            for error in (waiting.exception(), reader.ifetch("policy", name).exception()):
                assert isinstance(error, rt.PeerLostError) and error.peer == name
    eventually(lambda: not trainer.stats()["peers"])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"src": None}, "needs a src"),
        ({"src": []}, "list is empty"),
        ({"src": [0, "worker:0"]}, "names worker:0 twice"),
        ({"src": "worker:9"}, "worker:9"),
        ({"key": ""}, "1 to 16384 bytes"),
        ({"key": 1}, "must be text"),
        ({"newer_than": -2}, "a step must be"),
        ({"newer_than": 2**64 - 1}, "no step is newer"),
        ({"framework": "other"}, "framework must be"),
    ],
)
def test_bad_arguments_are_refused_at_the_call(endpoint, arguments, message):
    me = endpoint()
    with pytest.raises(rt.ConfigError, match=message):
        me.ifetch(**{"key": "policy", "src": 0, **arguments})
    assert me.stats()["pending"] == []
