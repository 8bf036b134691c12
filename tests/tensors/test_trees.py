"""rt.Tree: nested values as one transfer."""

import collections
import enum
import io
import math
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import rdma_transport as rt
from rdma_transport import collectives
from support import assert_same, pattern
from support.traffic import flush, without_verbs


def assert_same_tree(got, expected):
    assert type(got) is type(expected)
    if isinstance(expected, dict):
        assert [(type(key), key) for key in got] == [(type(key), key) for key in expected]
        assert_same_tree(list(got.values()), list(expected.values()))
    elif isinstance(expected, list | tuple):
        for one, other in zip(got, expected, strict=True):
            assert_same_tree(one, other)
    elif isinstance(expected, np.ndarray):
        assert_same(got, expected)
    else:
        assert repr(got) == repr(expected)


def checkpoint(size, seed=0):
    return {
        "model": {"w": pattern(size, seed), "b": pattern(20, seed + 1).reshape(4, 5).T},
        "state": {0: (pattern(3, seed + 2), 1e-3 + seed), "0": [None, True, -(2**70) - seed]},
        "epoch": seed,
        "rng": bytes([seed]) * 3,
        "best": np.float32(seed / 3),
    }


@pytest.mark.parametrize("size", [10, 300_000])
def test_a_tree_arrives_without_its_wrapper(pair, size):
    pair.a.send("state", rt.Tree(checkpoint(size)))
    assert_same_tree(pair.b.recv("state"), checkpoint(size))


@pytest.mark.parametrize("size", [10, 300_000])
@pytest.mark.parametrize("first", ["sender", "receiver"])
def test_the_result_has_the_tensors_of_out_and_the_plain_values_of_the_sender(pair, size, first):
    for seed in (1, 2, 3):
        mine = dict(reversed(checkpoint(size).items()))
        del mine["rng"]
        if first == "sender":
            pair.a.send("state", rt.Tree(checkpoint(size, seed)))
        receive = pair.b.irecv("state", 0, out=rt.Tree(mine))
        if first == "receiver":
            flush(pair.b, pair.a)
            pair.a.send("state", rt.Tree(checkpoint(size, seed)))
        got = receive.wait()
        assert_same_tree(got, checkpoint(size, seed))
        assert got["model"]["b"] is mine["model"]["b"] and got["state"][0][0] is mine["state"][0][0]
        assert mine["epoch"] == 0


plain = st.none() | st.booleans() | st.integers() | st.floats() | st.text() | st.binary()
arrays = st.integers(0, 9).map(lambda size: pattern(size, size))
trees = st.recursive(
    plain | arrays,
    lambda inner: (
        st.lists(inner)
        | st.lists(inner).map(tuple)
        | st.dictionaries(st.text() | st.integers(), inner)
    ),
    max_leaves=20,
)


@settings(deadline=None, suppress_health_check=list(HealthCheck))
@given(trees)
def test_any_tree_arrives_as_it_was(me, tree):
    me.send("tree", rt.Tree(tree))
    assert_same_tree(me.recv("tree"), tree)


def test_odd_plain_values_and_subclasses_of_containers(me):
    point = collections.namedtuple("point", "x y")(1, math.nan)
    tree = collections.OrderedDict(
        {np.int64(1): point, "\udc80": "\0\udc80", 10**5000: rt.Tree([])}
    )
    me.send("tree", rt.Tree(tree))
    assert_same_tree(me.recv("tree"), {1: (1, math.nan), "\udc80": "\0\udc80", 10**5000: []})


def test_a_tensor_that_appears_twice_travels_once_and_arrives_as_one(pair):
    weight = pattern(200_000)
    before = pair.b.stats()["peers"][pair.a.name]["bytes_received"]
    pair.a.send("tied", rt.Tree({"in": weight, "out": [weight[:]], "part": weight[:8]}))
    got = pair.b.recv("tied")
    assert got["in"] is got["out"][0]
    assert_same(got["in"], weight)
    assert_same(got["part"], weight[:8])
    assert pair.b.stats()["peers"][pair.a.name]["bytes_received"] - before < 1.01 * weight.nbytes


@pytest.mark.parametrize("tied", ["sent", "out"])
def test_out_must_be_tied_as_the_tensors_are(me, tied):
    one, other = pattern(5), pattern(5, 1)
    values = {"sent": [one, other], "out": [np.zeros_like(one), np.zeros_like(one)]}
    values[tied][1] = values[tied][0]
    me.send("tied", rt.Tree(values["sent"]))
    with pytest.raises(rt.TensorMismatchError, match=r"tree\[0\] tied to \[1\]"):
        me.recv("tied", out=rt.Tree(values["out"]))
    assert_same_tree(me.recv("tied"), values["sent"])


def test_a_mismatch_names_the_path_and_loses_nothing(me):
    me.send("state", rt.Tree(checkpoint(10)))
    with pytest.raises(rt.TensorMismatchError, match=r"tree\['model'\]\['w'\] is .*\(10,\)"):
        me.recv("state", out=rt.Tree(checkpoint(11)))
    with pytest.raises(rt.TensorMismatchError, match="a Tree of 3 tensors, but out is a mapping"):
        me.recv("state", out={"w": pattern(10)})
    assert_same_tree(me.recv("state"), checkpoint(10))


def test_rows_can_be_part_of_a_tree(pair):
    cache, out = pattern(80_000).reshape(8, -1), np.zeros((8, 10_000), pattern(1).dtype)
    pair.a.send("kv", rt.Tree({"id": "r1", "layers": [rt.Rows(cache, [5, 1])]}))
    assert pair.b.recv("kv", out=rt.Tree({"layers": [rt.Rows(out, [0, 7])]}))["id"] == "r1"
    assert_same(out[[0, 7]], cache[[5, 1]])


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ({"a": [1, {2}]}, r"tree\['a'\]\[1\]: a set is not a tensor"),
        ({"a": {1.5: 0}}, r"tree\['a'\] has the key 1.5"),
        ({True: 0}, "tree has the key True"),
        ([enum.IntEnum("Mode", "on").on], r"tree\[0\] is a Mode"),
        ((rt.DEAD,), r"tree\[0\]: DEAD cannot"),
        ([np.array(["text"])], r"tree\[0\]: "),
        ([io.StringIO], r"tree\[0\]: a type is not a tensor"),
    ],
)
def test_anything_else_is_refused_with_its_path(me, value, message):
    with pytest.raises(TypeError, match=message):
        me.send("tree", rt.Tree(value))


@pytest.mark.parametrize(
    "value", [{"a": {"b": 1}}, [1, 2], "text", {"a": [1]}, {0: 1}, {"a": None}]
)
def test_errors_for_nested_values_point_to_tree(me, value):
    with pytest.raises(TypeError, match=r"rt\.Tree"):
        me.send("tree", value)


def nested(depth):
    value = 7
    for _ in range(depth):
        value = [value]
    return value


def test_limits_are_refused_at_the_call(me):
    me.send("tree", rt.Tree(nested(100)))
    assert me.recv("tree") == nested(100)
    loop, doubling = [], [[0] * 1000]
    loop.append(loop)
    for _ in range(60):
        doubling = [doubling, doubling]
    for value, message in [
        (nested(101), "deeper than the limit of 100"),
        (loop, "contain itself"),
        (doubling, "more values than the limit"),
        ([bytes(40 << 20)] * 2, r"may take 67108864 bytes, which is passed at tree\[1\]"),
        ({"k" * 20_000: pattern(1)}, "path may take 16384 bytes"),
    ]:
        with pytest.raises(rt.ConfigError, match=message):
            me.send("tree", rt.Tree(value))
    assert me.stats()["pending"] == []


def on_each(endpoints, function):
    with ThreadPoolExecutor(len(endpoints)) as pool:
        return [it.result() for it in [pool.submit(function, each) for each in endpoints]]


def test_collectives_take_trees(members):
    def work(member):
        tied, options = np.full(2, member.rank + 1.0), {"endpoint": member}
        mine = checkpoint(100_000, member.rank)
        got = collectives.broadcast(rt.Tree(mine), root=1, **options)
        assert_same_tree(got, checkpoint(100_000, 1))
        assert got["model"]["w"] is mine["model"]["w"]
        gathered = collectives.all_gather(rt.Tree({"g": tied}), **options)
        assert gathered["g"].tolist() == [[1, 1], [2, 2], [3, 3]]
        summed = collectives.all_reduce(rt.Tree([tied, tied, member.name]), **options)
        assert summed[1] is tied and tied.tolist() == [6, 6] and summed[2] == member.name
        with pytest.raises(rt.TransportError, match="of a Tree of 1 tensors"):
            collectives.all_reduce(rt.Tree({f"g{member.rank // 2}": tied}), **options)

    on_each(members(3), work)


@pytest.mark.framework
@without_verbs
def test_training_resumes_from_a_tree_with_the_same_bits(pair, torch):
    def make(seed):
        torch.manual_seed(seed)
        model = torch.nn.Sequential(
            torch.nn.Embedding(500, 64), torch.nn.BatchNorm1d(64), torch.nn.Linear(64, 500)
        )
        model[2].weight = model[0].weight
        return model, torch.optim.AdamW(model.parameters(), lr=0.01 * seed)

    def train(model, optimizer, steps):
        for step in steps:
            words = torch.arange(32) * (step + 1) % 499
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(model(words), words + 1).backward()
            optimizer.step()

    def state_of(model, optimizer):
        return rt.Tree({"model": model.state_dict(), "optimizer": optimizer.state_dict()})

    original, fresh, in_place = make(1), make(2), make(3)
    train(*original, range(3))
    train(*in_place, range(1))
    for copy, out in ((fresh, None), (in_place, state_of(*in_place))):
        pair.a.send("checkpoint", state_of(*original))
        got = pair.b.recv("checkpoint", framework="torch", out=out)
        assert got["model"]["0.weight"] is got["model"]["2.weight"]
        copy[0].load_state_dict(got["model"])
        copy[1].load_state_dict(got["optimizer"])
    for job in (original, fresh, in_place):
        train(*job, range(3, 6))
    for model, _ in (fresh, in_place):
        for name, tensor in original[0].state_dict().items():
            assert torch.equal(model.state_dict()[name], tensor), name
