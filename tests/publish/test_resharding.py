"""Readers get just their own boxes, from whichever publishers hold them."""

import itertools
import sys

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import rdma_transport as rt
from support import SLOWNESS, assert_same, pattern


def received(reader):
    return {name: it["bytes_received"] for name, it in reader.stats()["peers"].items()}


def shard_of(whole, box, array=None):
    part = whole[(*box, ...)] if array is None else array
    return rt.Shard(part, [it.start for it in box], whole.shape)


@st.composite
def splits(draw, shape, count):
    """So many boxes that cover the shape. They may be uneven, empty, alike or overlapping."""
    boxes = [tuple(slice(0, extent) for extent in shape)]
    while len(boxes) < count:
        box = boxes.pop(draw(st.integers(0, len(boxes) - 1)))
        if not shape or draw(st.integers(0, 4)) == 0:
            boxes += [box, box]
            continue
        axis = draw(st.integers(0, len(shape) - 1))
        start, stop = box[axis].start, box[axis].stop
        cut = draw(st.integers(start, stop))
        for piece in (slice(start, min(cut + draw(st.booleans()), stop)), slice(cut, stop)):
            boxes.append((*box[:axis], piece, *box[axis + 1 :]))
    return draw(st.permutations(boxes))


def laid_out(draw, values):
    """The values in memory of some layout, and a function that reads them from there."""
    kind = draw(st.sampled_from(["dense", "transposed", "rows"] if values.ndim else ["dense"]))
    if kind == "rows":
        indices = draw(st.permutations(range(len(values) + 2)))[2:]
        cache = np.zeros((len(values) + 2, *values.shape[1:]), values.dtype)
        cache[indices] = values
        return rt.Rows(cache, indices), lambda: cache[indices]
    array = values.copy("C" if kind == "dense" else "F")
    return array, lambda: array


shapes = st.lists(st.integers(0, 7), max_size=4) | st.sampled_from([[300, 257], [9, 40_001]])
dtypes = st.sampled_from(["u1", "f2", "f4", "c16"])


@settings(
    deadline=None, suppress_health_check=list(HealthCheck), max_examples=max(150 // SLOWNESS, 25)
)
@given(st.data())
def reshard(cluster, data):
    draw = data.draw
    publishers, readers = (draw(st.permutations(cluster))[: draw(st.integers(1, 4))] for _ in "pr")
    wholes, published = {}, [{} for _ in publishers]
    for name in "abc"[: draw(st.integers(1, 3))]:
        shape, dtype = draw(shapes), np.dtype(draw(dtypes))
        random = np.random.default_rng(draw(st.integers(0, 99)))
        whole = np.frombuffer(random.bytes(int(np.prod(shape)) * dtype.itemsize), dtype)
        wholes[name] = whole = whole.reshape(shape)
        for state, box in zip(published, draw(splits(shape, len(publishers))), strict=True):
            state[name] = shard_of(whole, box, laid_out(draw, whole[(*box, ...)])[0])
    wanted = {name: draw(splits(whole.shape, len(readers))) for name, whole in wholes.items()}
    checks, outs = [], [{} for _ in readers]
    for (index, out), (name, whole) in itertools.product(enumerate(outs), wholes.items()):
        expected = whole[(*wanted[name][index], ...)]
        target, read = laid_out(draw, np.zeros_like(expected))
        out[name] = shard_of(whole, wanted[name][index], target)
        checks.append((read, expected))

    sources = [it.name for it in publishers]
    publications = [
        it.publish("w", state, step=1) for it, state in zip(publishers, published, strict=True)
    ]
    try:
        rt.wait_all(
            [it.ifetch("w", sources, out=out) for it, out in zip(readers, outs, strict=True)]
        )
        gathered = readers[0].fetch("w", sources)
    finally:
        for publication in publications:
            publication.close()
    for read, expected in checks:
        assert_same(read(), expected)
    assert list(gathered) == list(wholes)
    for name, whole in wholes.items():
        assert_same(gathered[name], whole)


def test_random_splits_agree_with_numpy(members):
    reshard(members(4))


def test_a_reader_receives_only_its_own_shard_and_replicas_share_the_load(members):
    *trainers, reader = members(5)
    wholes = {f"layer{index}": pattern(512 * 256, index).reshape(512, 256) for index in range(8)}
    for rank, trainer in enumerate(trainers):
        box = (slice(rank % 2 * 256, rank % 2 * 256 + 256), slice(0, 256))
        trainer.publish("w", {name: shard_of(whole, box) for name, whole in wholes.items()})
    box = (slice(0, 512), slice(64, 128))
    out = {name: shard_of(it, box, np.zeros_like(it[box])) for name, it in wholes.items()}
    out["tied"] = out.pop("layer7")
    with pytest.raises(rt.TensorMismatchError, match="'tied' is in out, but no source has it"):
        reader.fetch("w", range(4), out=out)
    del out["tied"], out["layer6"]
    before = received(reader)
    reader.fetch("w", range(4), out=out)
    for name, shard in out.items():
        assert_same(shard.tensor, wholes[name][box])
    own = sum(it.tensor.nbytes for it in out.values())
    shares = [count - before[name] for name, count in received(reader).items()]
    assert own <= sum(shares) <= 1.05 * own
    assert min(shares) > 0.2 * own


def test_a_second_fetch_gets_no_catalog_and_runs_no_python_for_each_tensor(pair):
    count = 3000 // SLOWNESS
    state = {
        f"a.long.name.of.an.expert.{index}": np.full(16, index, "f4") for index in range(count)
    }
    out = {name: rt.Shard(np.zeros(16, "f4"), [0], [16]) for name in state}
    pair.a.publish("w", state)
    pair.b.fetch("w", 0, out=out)
    state = {name: it + 1 for name, it in state.items()}
    pair.a.publish("w", state)
    before, calls = received(pair.b)["worker:0"], []
    sys.setprofile(lambda frame, event, _: event == "call" and calls.append(frame))
    try:
        pair.b.fetch("w", 0, out=out)
    finally:
        sys.setprofile(None)
    assert len(calls) < count / 10
    assert received(pair.b)["worker:0"] - before < 1.05 * 64 * count
    assert all(out[name].tensor[0] == it[0] for name, it in state.items())
    pair.a.publish("w", dict(reversed(state.items())) | {"more": 1})
    assert list(pair.b.fetch("w", 0)) == [*reversed(state), "more"]


def test_tensors_that_are_tied_in_out_are_read_once(pair):
    weight, out = pattern(100_000), np.zeros_like(pattern(100_000))
    pair.a.publish("w", {"embedding": weight, "head": weight})
    pair.b.fetch("w", 0, out={"head": out[:], "embedding": out})
    assert_same(out, weight)
    assert received(pair.b)["worker:0"] < 1.05 * weight.nbytes
    for name in ("embedding", "head"):
        pair.a.publish("w", {name: weight + len(name)})
        pair.b.fetch("w", 0, out={"head": out, "embedding": out})
        assert_same(out, weight + len(name))
    pair.a.publish("w", {"embedding": weight, "head": weight + 1})
    with pytest.raises(rt.TensorMismatchError, match="'head' is tied to another tensor in out"):
        pair.b.fetch("w", 0, out={"head": out, "embedding": out})


def test_the_trees_of_pipeline_stages_are_merged(members):
    first, second, reader = members(3)
    top, bottom = (rt.Shard(np.full(2, row), [2 * row], [4]) for row in range(2))
    first.publish("w", rt.Tree({"in": top, "out": top, "layers": {0: np.ones(1)}, "lr": 0.1}))
    second.publish("w", rt.Tree({"layers": {1: np.zeros(1)}, "in": bottom, "out": bottom, "lr": 9}))
    got = reader.fetch("w", [0, 1])
    assert got["in"] is got["out"] and got["in"].tolist() == [0, 0, 1, 1]
    assert (got["layers"], got["lr"]) == ({0: [1], 1: [0]}, 0.1)
    mine = rt.Shard(np.zeros(2, int), [1], [4])
    assert reader.fetch("w", [0, 1], out=rt.Tree({"out": mine})) == {
        "out": mine,
        "in": None,
        "layers": {0: None, 1: None},
        "lr": 0.1,
    }
    assert mine.tensor.tolist() == [0, 1]

    other = rt.Shard(np.full(2, 7), [2], [4])
    first.publish("w", rt.Tree([top, top]))
    second.publish("w", rt.Tree([bottom, other]))
    assert [it.tolist() for it in reader.fetch("w", [0, 1])] == [[0, 0, 1, 1], [0, 0, 7, 7]]
    first.publish("w", rt.Tree([[1]]))
    second.publish("w", rt.Tree([np.ones(1)]))
    with pytest.raises(rt.TensorMismatchError, match="one has a list where another has a ndarray"):
        reader.fetch("w", [0, 1])


@pytest.mark.parametrize(
    ("out", "message"),
    [
        (None, r"'w' has the box \[2:4, 0:3\], which no source holds"),
        ({"w": rt.Shard(np.zeros((2, 1)), (1, 2), (4, 3))}, r"box \[2:3, 2:3\]"),
        ({"w": np.zeros((2, 3))}, r"'w' is float64 \(4, 3\) there, but float64 \(2, 3\) in out"),
        ({"w": np.zeros((4, 3), ">f8")}, r"but big-endian float64 \(4, 3\) in out"),
        ({"b": np.zeros(1), "x\n": np.zeros(1)}, r"'x\\n' is in out, but no source has it"),
        (np.zeros((4, 3)), "the value is a mapping, but out is one tensor"),
        (rt.Tree({"b": np.zeros(1)}), "the value is a mapping, but out is a Tree"),
    ],
)
def test_what_does_not_fit_is_named_and_out_is_untouched(endpoint, out, message):
    me = endpoint()
    publication = me.publish("w", {"w": rt.Shard(np.ones((2, 3)), (0, 0), (4, 3)), "b": np.ones(1)})
    with pytest.raises(rt.TensorMismatchError, match=message):
        me.fetch("w", 0, out=out)
    assert not isinstance(out, dict) or not any(
        np.any(getattr(it, "tensor", it)) for it in out.values()
    )
    publication.close()


def test_sources_that_disagree_are_named(members):
    first, second, reader = members(3)
    first.publish("w", {"w": np.ones(3)})
    second.publish("w", {"w": np.ones(4)})
    with pytest.raises(rt.TensorMismatchError, match=r"from worker:1 failed: 'w' is .* at another"):
        reader.fetch("w", [0, 1])


@pytest.mark.framework
def test_a_dtype_that_the_framework_lacks_is_a_mismatch(endpoint):
    torch, me = pytest.importorskip("torch"), endpoint()
    me.publish("w", {"w": np.ones(2, np.longdouble)})
    with pytest.raises(rt.TensorMismatchError, match="which the framework cannot hold"):
        me.fetch("w", 0, framework="torch")
    me.publish("w", {"w": torch.ones(2, dtype=torch.bfloat16)})
    assert me.fetch("w", 0, framework="torch")["w"].dtype == torch.bfloat16


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ((np.ones(3), [2], [4]), rt.ConfigError, r"'w' in the mapping: a shard of shape \(3,\) at"),
        ((np.ones(3), [0, 0], [3, 1]), rt.ConfigError, "does not lie within"),
        ((np.ones(3), [0], [3, 1]), rt.ConfigError, "differ in length"),
        ((np.ones(3), [-1], [4]), rt.ConfigError, "offset must be from 0"),
        ((np.ones(3), [0], [2**61]), rt.ConfigError, "impossible dtype or shape"),
        ((np.ones(3), [0.5], [4]), TypeError, "offset must be an integer"),
        ((np.ones(3), "0", "4"), TypeError, "offset must be an integer"),
        (({}, [], []), TypeError, "Shard takes one tensor"),
    ],
)
def test_bad_shards_are_refused_at_the_call(endpoint, arguments, error, message):
    me = endpoint()
    with pytest.raises(error, match=message):
        me.publish("w", {"w": rt.Shard(*arguments)})
    with pytest.raises(error, match=message):
        me.ifetch("w", 0, out={"w": rt.Shard(*arguments)})


def test_a_shard_cannot_be_sent(endpoint):
    with pytest.raises(TypeError, match="a Shard is for publish and fetch"):
        endpoint().send("w", rt.Shard(np.ones(1), 0, 2))
