"""Calls that go on in the background."""

import ctypes
import gc
import json
import threading
import weakref

import numpy as np
import pytest
from calling import on_all

import rdma_transport as rt
from rdma_transport import collectives
from support import SLOWNESS, assert_same, eventually, loopback_cluster

on_shm = pytest.mark.parametrize("link", ["shm"])
LARGE = 300_000


def groups_of(everyone, members=None):
    return [collectives.Group(it, members, name="g") for it in everyone]


def start(group, name, *arguments, timeout=None):
    with group.call(timeout) as call:
        getattr(call, name)(*arguments)
    return call


def test_calls_run_in_order_and_read_their_tensors_only_in_their_turn(members):
    groups = groups_of(members())
    tensors = [np.full(2 * LARGE, it.position + 1.0)[::2] for it in groups]
    outs = np.zeros((2, 2, LARGE))
    calls = []
    for group, tensor, out in zip(groups, tensors, outs, strict=True):
        calls += [start(group, "all_reduce", tensor) for _ in range(3)]
        calls.append(start(group, "all_gather", tensor, out))
    assert [call.wait() for call in reversed(calls)] == [[]] * 8
    assert (outs == 12).all()


def _reduce_with_a_held_gil(parent, cluster, link):
    endpoint = rt.Endpoint(cluster, rank=1, transport=link)
    group, tensor = collectives.Group(endpoint, name="g"), np.ones(10 * LARGE)
    start(group, "barrier").wait()
    start(group, "barrier")
    call = start(group, "all_reduce", tensor)
    # A call through PyDLL keeps the GIL, so no Python runs until the parent kills this process.
    ctypes.PyDLL(None).sleep(600)
    call.wait()


@pytest.mark.parametrize("link", ["shm", "tcp"])
def test_a_call_needs_no_gil(endpoint, remote, link):
    cluster = loopback_cluster(2)
    remote(_reduce_with_a_held_gil, cluster, link)
    group = collectives.Group(endpoint(cluster, rank=0, transport=link), name="g")
    tensor = np.ones(10 * LARGE)
    for _ in range(2):
        start(group, "barrier").wait()
    start(group, "all_reduce", tensor).wait()
    assert (tensor == 2).all()


@on_shm
def test_positions_follow_the_order_given(members):
    def check(me):
        group = collectives.Group(me.endpoint, ["worker:2", 0, 1], name="g")
        gathered, piece = np.zeros((3, 1), int), np.zeros(2, int)
        with group.call() as call:
            call.agree("both")
            call.gather(np.array([me.rank]), list(gathered), 1)
            call.scatter(np.arange(6), piece, 0)
        call.finish()
        return group.position, gathered.ravel().tolist(), piece.tolist()

    assert on_all(members(3), check) == [
        (1, [2, 0, 1], [2, 3]),
        (2, [0, 0, 0], [4, 5]),
        (0, [0, 0, 0], [0, 1]),
    ]


@on_shm
def test_parts_may_differ_in_size(members, short_segments):
    def check(me):
        group, rank = collectives.Group(me.endpoint, name="g"), me.rank
        sizes = [700, 0, 3]
        outs, reduced = [np.zeros(it) for it in sizes], np.zeros(sizes[rank])
        rows, shuffled = np.full((sum(sizes), 2), rank), np.zeros((3 * sizes[rank], 2), int)
        with group.call() as call:
            call.all_gather(np.full(sizes[rank], rank + 1.0), outs)
            call.reduce_scatter(outs, reduced)
            call.all_to_all(rows, shuffled, sizes)
            call.all_to_all([np.full(rank, peer) for peer in range(3)], None)
            call.all_to_all([1.5 * rank] * 3, None)
        results = call.finish()
        assert_same(reduced, np.full(sizes[rank], 3.0 * (rank + 1)))
        assert_same(shuffled[:, 0], np.repeat(np.arange(3), sizes[rank]))
        assert [it.tolist() for it in results] == [[], [rank], [rank] * 2, 0, 1.5, 3]

    on_all(members(3), check)


@on_shm
def test_a_dropped_call_goes_on_and_then_lets_go_of_its_tensor(members):
    first, second = groups_of(members())
    mine, theirs = np.ones(LARGE), np.ones(LARGE)
    kept = weakref.ref(mine)
    start(first, "all_reduce", mine)
    del mine
    gc.collect()
    assert kept() is not None
    start(second, "all_reduce", theirs).wait()
    assert (theirs == 2).all()
    eventually(lambda: kept() is None)


@on_shm
def test_a_wait_that_times_out_leaves_the_call_running(members):
    first, second = groups_of(members())
    call, ended = start(first, "barrier"), threading.Event()
    call.add_done_callback(lambda it: it is call and ended.set())
    with pytest.raises(rt.TransferTimeoutError, match=r"the wait for barrier \(call 0\)"):
        call.wait(0.01)
    assert (call.done(), call.exception()) == (False, None)
    start(second, "barrier")
    assert ended.wait(20 * SLOWNESS)
    assert (call.done(), call.exception()) == (True, None)


@on_shm
def test_a_call_that_nobody_waits_for_times_out_by_itself(members):
    early, late = members()
    first, second = groups_of([early, late])
    ended = threading.Event()
    start(first, "barrier", timeout=0.05).add_done_callback(lambda _: ended.set())
    assert ended.wait(5 * SLOWNESS)
    # This follows the abort. Until that arrives, the late member could still pass the barrier.
    early.send("after", 1)
    late.recv("after")
    with pytest.raises(rt.TransferTimeoutError, match="waiting for worker:1"):
        start(second, "barrier").wait()


@on_shm
@pytest.mark.parametrize("which", [0, 1], ids=["running", "queued"])
def test_an_abandoned_call_fails_everywhere_and_the_others_do_not(members, which):
    first, second = groups_of(members())
    mine = [start(first, "all_reduce", np.ones(LARGE)) for _ in range(3)]
    mine[which].abandon(ValueError("no more"))
    theirs = [start(second, "all_reduce", np.ones(LARGE)) for _ in range(3)]
    for calls in (mine, theirs):
        with pytest.raises(rt.StepAbortedError, match="worker:0 gave up with ValueError: no more"):
            calls.pop(which).wait()
        assert [call.wait() for call in calls] == [[], []]


@on_shm
def test_a_call_that_is_never_started_fails_the_others(members):
    first, second = groups_of(members())
    first.call()
    with pytest.raises(rt.StepAbortedError, match="worker:0 never started the call"):
        start(second, "barrier").wait()


@on_shm
def test_closing_ends_the_calls_and_refuses_later_ones(members):
    everyone = members()
    group = groups_of(everyone)[0]
    calls = [start(group, "all_reduce", np.ones(LARGE)) for _ in range(3)]
    everyone[0].close(0)
    for call in [*calls, start(group, "barrier")]:
        with pytest.raises(rt.TransferCancelledError, match="the endpoint is closed"):
            call.wait()


def test_an_orderly_close_lets_the_calls_finish(members):
    everyone = members()
    early, late = groups_of(everyone)
    for _ in range(2):
        start(early, "all_reduce", np.ones(LARGE))
    closing = threading.Thread(target=everyone[0].close)
    closing.start()
    closing.join(0.2)
    assert closing.is_alive()
    for _ in range(2):
        start(late, "all_reduce", tensor := np.ones(LARGE)).wait()
        assert_same(tensor, np.full(LARGE, 2.0))
    closing.join()


ONE = np.ones(2)
BAD_PARTS = [
    ("all_gather", (ONE, np.ones(5)), rt.TensorMismatchError, r"does not fit 2 times float64"),
    ("all_gather", (ONE, [np.ones(2)]), rt.ConfigError, "each of 2 members, not 1"),
    ("all_gather", (ONE, [np.ones(2), np.ones(2, "f")]), rt.TensorMismatchError, "float32"),
    ("all_gather", (ONE, None), rt.ConfigError, "the output must be one tensor"),
    ("gather", (ONE, [np.ones(2), np.ones(3)], 0), rt.TensorMismatchError, r"\(3,\)"),
    ("scatter", (np.ones(3), np.ones(2), 0), rt.TensorMismatchError, "does not fit"),
    ("reduce", (np.ones(2), "sum", 2), rt.ConfigError, "from 0 to 1, not 2"),
    ("reduce_scatter", (np.ones(4, "f"), np.ones(2)), rt.TensorMismatchError, "does not fit"),
    ("all_to_all", (ONE, np.ones(2), [1, 2]), rt.ConfigError, "do not add up"),
    ("all_to_all", (ONE, np.ones(2), [3, -1]), rt.ConfigError, "does not split"),
    ("all_to_all", (ONE, np.ones(2), [2, 0]), rt.TensorMismatchError, "sends itself"),
    ("all_to_all", (ONE, None), TypeError, "takes a list"),
]


@on_shm
def test_parts_that_do_not_fit_are_refused_and_the_others_hear_of_it(members):
    first, second = groups_of(members())
    for name, arguments, kind, words in BAD_PARTS:
        with pytest.raises(kind, match=words):
            start(first, name, *arguments)
        with pytest.raises(rt.TransportError, match=words):
            start(second, "barrier").wait()


@on_shm
def test_a_trace_names_the_collective(members, tmp_path):
    everyone = members(trace=str(tmp_path))
    on_all(everyone, lambda me: me.all_reduce(np.ones(3), "max"))
    for endpoint in everyone:
        endpoint.close()
    for path in tmp_path.iterdir():
        events = [it for it in json.loads(path.read_text()) if it.get("cat") == "collective"]
        assert [(it["ph"], it["name"]) for it in events] == [
            (phase, "all_reduce of float64 (3,) by max") for phase in "be"
        ]
    assert len(list(tmp_path.iterdir())) == 2


@on_shm
def test_members_that_list_a_group_in_different_orders_are_told(members):
    a, b = members()
    calls = [
        start(collectives.Group(endpoint, order, name="g"), "all_reduce", np.ones(2))
        for endpoint, order in ((a, [0, 1]), (b, [1, 0]))
    ]
    for call in calls:
        with pytest.raises(rt.TensorMismatchError, match="group's members, or in their order"):
            call.wait()


@on_shm
def test_a_list_of_parts_and_one_tensor_agree_only_if_their_parts_do(members):
    first, second = groups_of(members())
    outs = np.zeros((2, 4))
    listed = start(first, "reduce_scatter", [np.ones(4)] * 2, outs[0])
    start(second, "reduce_scatter", np.ones(8), outs[1]).wait()
    assert (listed.wait(), outs.min()) == ([], 2)
    start(first, "reduce_scatter", [np.ones(4)] * 2, outs[0]).done()
    with pytest.raises(rt.TensorMismatchError, match="in parts of 2"):
        start(second, "reduce_scatter", np.ones(4), np.zeros(2)).wait()


@on_shm
def test_a_refusal_that_is_caught_still_fails_the_call(members):
    first, second = groups_of(members())
    with first.call() as call, pytest.raises(rt.ConfigError):
        call.all_reduce(np.ones(2), "avg")
    for failed in (call, start(second, "all_reduce", np.ones(2))):
        with pytest.raises(rt.StepAbortedError, match="op must be"):
            failed.wait()


@on_shm
def test_a_call_may_be_abandoned_while_it_is_being_filled(members):
    call = groups_of(members())[0].call()

    class Abandoning:
        def __dlpack__(self, **options):
            call.abandon(ValueError("enough"))
            return ONE.__dlpack__(**options)

        __dlpack_device__ = ONE.__dlpack_device__

    with call:
        call.all_to_all([Abandoning(), ONE], None)
    with pytest.raises(rt.StepAbortedError, match="enough"):
        call.wait()


@on_shm
def test_results_can_be_collected_again(members):
    calls = [start(it, "all_to_all", [ONE, 2 * ONE], None) for it in groups_of(members())]
    for _ in range(2):
        assert [it.tolist() for it in calls[1].wait()] == [[2, 2]] * 2


@on_shm
def test_dead_does_not_pass_for_a_part(members):
    everyone = members()
    first, second = groups_of(everyone)
    everyone[0].scope("rdma_transport.collectives:g").send("small", rt.DEAD, step=0)
    calls = [start(it, "broadcast", np.ones(2)) for it in (first, second)]
    with pytest.raises(rt.TensorMismatchError, match="worker:0 sent what is not an array"):
        calls[1].wait()


@on_shm
def test_a_dropped_call_that_fails_is_reported(members, caplog):
    start(groups_of(members())[0], "barrier", timeout=0.05)
    eventually(lambda: "nobody waited for: barrier (call 0) failed" in caplog.text)


@on_shm
def test_a_tensor_of_several_slices_is_staged_whole(members):
    whole = np.arange(3 * 400_001, dtype=">f8").reshape(3, -1).T
    tensors = [whole.copy("K"), whole.copy("K")]
    groups = groups_of(members())
    for call in [start(it, "all_reduce", tensors[it.position]) for it in groups]:
        call.wait()
    assert all((it == 2 * whole).all() for it in tensors)
