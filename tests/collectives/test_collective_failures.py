import itertools
import threading

import ml_dtypes
import numpy as np
import pytest
from calling import assert_in_step, errors_of, on_all

import rdma_transport as rt
from rdma_transport import collectives
from rdma_transport._core import GROUP_LIMITS
from support import SLOWNESS, eventually, loopback_cluster

on_shm = pytest.mark.parametrize("link", ["shm"])
LARGE = 300_000
# Each with the words by which an error knows it.
CALLS = {
    "barrier": lambda me, x: me.barrier(),
    "all_reduce of float32 (N,) by sum": lambda me, x: me.all_reduce(x),
    "all_reduce of float32 (N,) by max": lambda me, x: me.all_reduce(x, "max"),
    "all_reduce of int32 (N,) by sum": lambda me, x: me.all_reduce(x.view("int32")),
    "all_reduce of float32 (1, N) by sum": lambda me, x: me.all_reduce(x[None]),
    "all_reduce of float32 (2,) by sum": lambda me, x: me.all_reduce(x[:2]),
    "reduce of float32 (N,) by sum to worker:0": lambda me, x: me.reduce(x),
    "reduce of float32 (N,) by sum to worker:2": lambda me, x: me.reduce(x, root=2),
    "broadcast of float32 (N,) from worker:0": lambda me, x: me.broadcast(x),
    "broadcast of float32 (N,) from worker:2": lambda me, x: me.broadcast(x, 2),
    "all_gather of float32 (N,)": lambda me, x: me.all_gather(x),
    "reduce_scatter of float32": lambda me, x: me.reduce_scatter(x),
    "all_to_all of float32 (N,)": lambda me, x: me.all_to_all(x),
}


def assert_all(errors, kind, *words):
    for error in errors:
        assert isinstance(error, kind), repr(error)
        assert all(word in str(error) for word in words), str(error)


def check_disagreement(everyone, usual, odd, length):
    tensors = [np.full(length, it.rank + 1, "float32") for it in everyone]
    last = len(everyone) - 1
    errors = errors_of(
        everyone, lambda me: CALLS[odd if me.rank == last else usual](me, tensors[me.rank])
    )
    words = [name.replace("N", str(length)) for name in (usual, odd)]
    assert_all(errors, rt.TensorMismatchError, f"worker:{last}", *words)
    assert all((tensor == rank + 1).all() for rank, tensor in enumerate(tensors))


@on_shm
@pytest.mark.parametrize("length", [6, LARGE])
def test_any_two_calls_that_differ_fail_everywhere_and_change_nothing(members, length):
    everyone = members(3)
    for usual, odd in itertools.combinations(CALLS, 2):
        check_disagreement(everyone, usual, odd, length)
    assert_in_step(everyone)


def test_a_disagreement_on_every_link(members):
    everyone = members(3)
    check_disagreement(everyone, "all_reduce of float32 (N,) by sum", "barrier", LARGE)
    assert_in_step(everyone)


@on_shm
def test_a_disagreement_at_the_foot_of_a_tree(members, monkeypatch):
    monkeypatch.setitem(GROUP_LIMITS, "fan_out", 2)
    everyone = members(7)
    check_disagreement(everyone, "all_reduce of float32 (N,) by sum", "barrier", 6)
    assert_in_step(everyone)


@on_shm
def test_one_pair_that_disagrees_in_all_to_all_fails_everyone(members):
    def call(me):
        outs = [np.empty(3 if (me.rank, rank) == (1, 0) else 2) for rank in range(3)]
        me.all_to_all([np.ones(2)] * 3, out=outs)

    everyone = members(3)
    assert_all(errors_of(everyone, call), rt.TensorMismatchError, "(2,)", "(3,)")
    assert_in_step(everyone)


BAD_CALLS = [
    (lambda me: me.all_reduce(np.ones(2), "avg"), rt.ConfigError, "op must be one of sum, mean"),
    (lambda me: me.all_reduce(np.ones(2), ["sum"]), rt.ConfigError, "op must be"),
    (lambda me: me.all_reduce(np.ones(2), "xor"), TypeError, "float64 has no 'xor'"),
    (lambda me: me.all_reduce(np.ones(2, int), "mean"), TypeError, "int64 has no 'mean'"),
    (lambda me: me.all_reduce(np.ones(2, complex), "max"), TypeError, "has no 'max'"),
    (lambda me: me.all_reduce(np.ones(2, ml_dtypes.float8_e5m2)), TypeError, "cannot be reduced"),
    (lambda me: me.all_reduce(1.5), TypeError, "in place, and this float is read-only"),
    (lambda me: me.all_reduce([1, 2]), TypeError, "one tensor here, not a list"),
    (lambda me: me.all_gather({"a": np.ones(2)}), TypeError, "one tensor here, not a dict"),
    (lambda me: me.all_reduce(np.broadcast_to(1.0, 2)), TypeError, "read-only"),
    (lambda me: me.broadcast(np.array(["a"]), 1), TypeError, "cannot be transferred"),
    (lambda me: me.broadcast(np.ones(2), 5), rt.ConfigError, "from 0 to 1, not 5"),
    (lambda me: me.reduce_scatter(1.0), rt.ConfigError, "0-d"),
    (lambda me: me.all_to_all(np.ones(3)), rt.ConfigError, "3 rows cannot be shared equally"),
    (lambda me: me.all_to_all([1]), rt.ConfigError, "each of 2 members, not 1"),
    (lambda me: me.all_to_all([1, 2], out=np.ones(2)), TypeError, "out must be a list"),
    (lambda me: me.all_gather(1.0, out=np.ones(3)), rt.TensorMismatchError, "out is float64 (3,)"),
    *(
        (lambda me, it=timeout: me.barrier(timeout=it), rt.ConfigError, "a timeout must be")
        for timeout in (-1, float("nan"), "5", True)
    ),
]


@on_shm
def test_one_members_bad_argument_is_told_to_the_others(members):
    everyone = members()
    for call, kind, words in BAD_CALLS:
        other, own = errors_of(
            everyone, lambda me, call=call: call(me) if me.rank else me.barrier()
        )
        assert_all([own], kind, words)
        assert_all([other], rt.StepAbortedError | rt.TensorMismatchError, "worker:1", words)
    assert_in_step(everyone)


@on_shm
def test_a_bad_group_is_refused_and_is_no_call(members):
    everyone = members()
    for group, words in [
        ([1], "worker:0 is not in the group"),
        ([], "is not in the group"),
        ([0, "worker:0"], "twice"),
        ([0, 2], "from 0 to 1"),
        ("worker:0", "must be a list"),
        (0, "must be a list"),
    ]:
        with pytest.raises(rt.ConfigError, match=words):
            collectives.barrier(endpoint=everyone[0], group=group)
    with pytest.raises(rt.ConfigError, match="the root, worker:1, is not in the group"):
        collectives.broadcast(np.ones(1), 1, endpoint=everyone[0], group=[0])
    with pytest.raises(rt.ConfigError, match="must be an Endpoint"):
        collectives.barrier(endpoint=everyone[0].scope("mine"))
    assert_in_step(everyone)


@on_shm
@pytest.mark.parametrize("length", [6, LARGE])
def test_a_time_out_names_those_who_have_not_come(members, length):
    everyone = members(4)
    assert_in_step(everyone)

    def heard_from_first():
        return everyone[1].stats()["peers"]["worker:0"]["received"]["TENSOR_WRITE"]

    before = heard_from_first()

    def call(me):
        if me.rank == 1:
            eventually(lambda: heard_from_first() > before)
        me.all_reduce(np.ones(length), timeout=0.3 * SLOWNESS if me.rank else None)

    waited_for = "waiting for worker:2, worker:3 (as worker:1 found)"
    assert_all(errors_of(everyone[:2], call), rt.TransferTimeoutError, waited_for)
    assert_all(errors_of(everyone[2:], call), rt.TransferTimeoutError, waited_for)
    assert_in_step(everyone)


@on_shm
def test_an_interrupted_member_fails_the_call_for_the_others(members):
    class Interrupting:
        def __dlpack__(self, **_):
            raise KeyboardInterrupt

    everyone = members()
    other, own = errors_of(everyone, lambda me: me.all_gather(Interrupting() if me.rank else 1))
    assert isinstance(own, KeyboardInterrupt)
    assert_all([other], rt.StepAbortedError, "worker:1 gave up with KeyboardInterrupt")
    assert_in_step(everyone)


@on_shm
def test_a_member_that_left_because_another_was_lost_gets_no_blame(members):
    first, second, third = everyone = members(3)
    assert_in_step(everyone)
    third.close()
    for endpoint in (first, second):
        with pytest.raises(rt.PeerLostError, match="worker:2 is lost") as caught:
            collectives.barrier(endpoint=endpoint)
        assert caught.value.peer == "worker:2"
        endpoint.close()


def _reduce_until_killed(parent, cluster, link, length):
    endpoint = rt.Endpoint(cluster, rank=len(cluster["worker"]) - 1, transport=link)
    for _ in range(100_000):
        collectives.all_reduce(np.zeros(length), endpoint=endpoint)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("size", "length", "link"),
    [
        (10, 6, "shm"),
        (3, LARGE, "shm"),
        (3, LARGE, "tcp"),
        pytest.param(3, LARGE // 10, "verbs", marks=pytest.mark.verbs),
    ],
)
def test_a_killed_member_is_named_by_all_who_then_go_on(endpoint, remote, link, size, length):
    cluster = loopback_cluster(size)
    victim = remote(_reduce_until_killed, cluster, link, length)
    survivors = [endpoint(cluster, rank=rank, transport=link) for rank in range(size - 1)]
    on_all(survivors, lambda me: me.all_reduce(np.zeros(length), timeout=60 * SLOWNESS))
    killing = threading.Timer(0.05, victim.kill)
    killing.start()

    def call(me):
        for _ in range(100_000):
            me.all_reduce(np.zeros(length))

    errors = errors_of(survivors, call)
    killing.join()
    assert_all(errors, rt.PeerLostError, f"worker:{size - 1} is lost")
    assert {error.peer for error in errors} == {f"worker:{size - 1}"}
    assert_in_step(survivors, group=range(size - 1))
