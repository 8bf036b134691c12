"""Aborting a step."""

import numpy as np
import pytest

import rdma_transport as rt
from support import SLOWNESS, assert_same, eventually, loopback_cluster, pattern
from support.traffic import LARGE, SMALL, assert_idle, flush, offer, received, without_verbs


def assert_aborted(transfer, step, reason):
    with pytest.raises(rt.StepAbortedError) as failure:
        transfer.wait()
    assert (failure.value.step, failure.value.reason) == (step, reason)
    assert reason in str(failure.value)


@pytest.mark.parametrize("origin", [0, 1], ids=["sender", "receiver"])
def test_abort_fails_pending_and_later_transfers_at_both_ends(pair, origin):
    out = np.zeros(LARGE, np.uint8)
    transfers = [
        offer(pair.a, pair.b, "offered", out, step=3),
        pair.b.irecv("from anyone", step=3),
        pair.a.isend("announced", pattern(LARGE), step=3),
        pair.a.irecv("own", 0, step=3),
    ]
    pair[origin].abort(3, "loss is NaN")
    for transfer in transfers:
        assert_aborted(transfer, 3, "loss is NaN")
    for member in (pair.a, pair.b):
        assert_aborted(member.isend("offered", pattern(LARGE), step=3), 3, "loss is NaN")
        assert_aborted(member.irecv("later", step=3), 3, "loss is NaN")
        with pytest.raises(rt.StepAbortedError):
            member.send("later", 1, step=3)
    assert not out.any()
    assert_idle(pair.a, pair.b)


@pytest.mark.parametrize("origin", [0, 1], ids=["sender", "receiver"])
def test_abort_frees_what_the_step_held(pair, origin):
    for size in (SMALL, LARGE, LARGE):
        pair.a.send("w", pattern(size), step=3)
    flush(pair.a, pair.b)
    assert pair.a.stats()["buffered_bytes"] >= 2 * LARGE
    pair[origin].abort(3)
    assert_idle(pair.a)
    flush(pair.a, pair.b)
    assert_aborted(pair.b.irecv("w", step=3), 3, "")


@pytest.mark.parametrize("step", [0, 2**64 - 1])
def test_other_steps_and_scopes_go_on(pair, step):
    places = [
        (pair.a, pair.b, None),
        (pair.a, pair.b, 1),
        (pair.a.scope("s"), pair.b.scope("s"), step),
    ]
    receives = [receiver.irecv("w", 0, step=other) for _, receiver, other in places]
    doomed = pair.b.irecv("w", step=step)
    pair.a.abort(step)
    assert_aborted(doomed, step, "")
    for seed, (sender, _, other) in enumerate(places):
        sender.send("w", pattern(LARGE, seed), step=other)
        assert_same(receives[seed].wait(), pattern(LARGE, seed))


def test_an_abort_in_a_scope_stays_in_it(pair):
    doomed = pair.b.scope("s").irecv("w", step=1)
    pair.a.scope("s").abort(1, "why")
    assert_aborted(doomed, 1, "why")
    pair.a.send("w", 1, step=1)
    assert pair.b.recv("w", step=1) == 1


def test_abort_reaches_members_that_were_never_linked(members):
    origin, one, two = members(3)
    transfers = [one.isend("w", pattern(LARGE), 2, step=1), two.irecv("x", 1, step=1)]
    origin.abort(1, "bystander")
    for transfer in transfers:
        assert_aborted(transfer, 1, "bystander")


def test_a_member_that_starts_later_learns_of_the_abort(endpoint, link):
    cluster = loopback_cluster()
    endpoint(cluster, rank=0, transport=link).abort(1, "early")
    assert_aborted(endpoint(cluster, rank=1, transport=link).irecv("w", step=1), 1, "early")


def test_a_second_abort_keeps_the_first_reason(pair):
    pair.a.abort(1, "first")
    flush(pair.a, pair.b)
    pair.b.abort(1, "second")
    pair.a.abort(1, "third")
    for member in (pair.a, pair.b):
        assert_aborted(member.irecv("w", step=1), 1, "first")


def test_a_long_reason_is_shortened_between_characters(pair):
    pair.a.abort(1, "é" * 5000)
    with pytest.raises(rt.StepAbortedError) as failure:
        pair.b.recv("w", step=1)
    assert failure.value.reason == "é" * 510 + "..."


def test_an_abort_that_races_with_a_payload_ends_both_sides_and_frees_out(pair):
    for step in range(20 // SLOWNESS):
        tensor, out = pattern(5 * LARGE, step), np.zeros(5 * LARGE, np.uint8)
        receive = offer(pair.a, pair.b, "w", out, step=step)
        send = pair.a.isend("w", tensor, step=step)
        pair[step % 2].abort(step)
        for transfer in (receive, send):
            assert isinstance(rt.wait_any([transfer]).exception(), rt.StepAbortedError | None)
        if not receive.exception():
            assert_same(out, tensor)
        out[:] = 7
        flush(pair.a, pair.b)
        assert (out == 7).all()


@without_verbs
def test_the_last_65536_aborts_are_remembered(pair):
    for step in range(65537):
        pair.a.abort(step)
    eventually(lambda: received(pair.b, "ABORT") >= 65537)
    for member in (pair.a, pair.b):
        assert_aborted(member.irecv("w", step=1), 1, "")
        assert_aborted(member.irecv("w", step=65536), 65536, "")
    pair.a.send("w", 1, step=0)
    assert pair.b.recv("w", step=0) == 1


def test_aborts_among_many_pending_steps_end_only_their_own(members):
    me, _ = members()
    steps = range(20_000 // SLOWNESS)
    pending = [[me.irecv(key, me.rank, step=step) for key in "ab"] for step in steps]
    for step in steps[::2]:
        me.abort(step, f"step {step}")
    for step in steps:
        for key, transfer in zip("ab", pending[step], strict=True):
            if step % 2:
                me.send(key, step, me.rank, step=step)
                assert transfer.wait() == step
            else:
                assert_aborted(transfer, step, f"step {step}")
