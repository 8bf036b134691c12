"""Flat mappings, which travel as one transfer."""

import types

import ml_dtypes
import numpy as np
import pytest

import rdma_transport as rt
from support import assert_same, pattern
from support.traffic import LARGE, both_sizes, flush, offer, received


def model(size, seed=0):
    return {
        "z/weights": pattern(4 * size, seed).view(np.float32).reshape(4, -1).T,
        "": pattern(3, seed + 1),
        "step": np.array(seed, ">i8"),
        "空": np.empty((2, 0), np.complex64),
        "a/bias": pattern(14, seed + 2).view(ml_dtypes.bfloat16)[::-1],
    }


def assert_same_mapping(got, expected):
    assert list(got) == list(expected)
    for name, tensor in expected.items():
        assert_same(got[name], tensor)


@both_sizes
def test_a_mapping_arrives_as_a_dict_in_the_senders_order(pair, size):
    before = received(pair.b, "TENSOR_WRITE")
    pair.a.send("model", types.MappingProxyType(model(size)))
    got = pair.b.recv("model")
    assert type(got) is dict
    assert_same_mapping(got, model(size))
    assert received(pair.b, "TENSOR_WRITE") == before + 1
    assert all(part.flags.writeable and part.flags.aligned for part in got.values())


@both_sizes
@pytest.mark.parametrize("first", ["sender", "receiver"])
def test_an_out_mapping_is_filled_by_name_whatever_its_order(pair, size, first):
    out = dict(reversed(model(size, 7).items()))
    parts = dict(out)
    if first == "sender":
        pair.a.send("model", model(size))
    receive = pair.b.irecv("model", 0, out=out)
    if first == "receiver":
        flush(pair.b, pair.a)
        pair.a.send("model", model(size))
    assert receive.wait() is out
    assert_same_mapping(parts, dict(reversed(model(size).items())))


def test_empty_and_single_mappings_stay_mappings(pair):
    for mapping in ({}, {}, {"": np.arange(3)}, {"only": pattern(LARGE)}):
        pair.a.send("model", mapping)
    out = {}
    assert pair.b.recv("model") == {}
    assert pair.b.recv("model", out=out) is out
    assert_same_mapping(pair.b.recv("model"), {"": np.arange(3)})
    assert_same_mapping(pair.b.recv("model"), {"only": pattern(LARGE)})


def test_a_mapping_may_hold_numbers_and_buffers(pair):
    pair.a.send("model", {"rate": 0.5, "blob": b"abc"})
    expected = {"rate": np.array(0.5), "blob": np.frombuffer(b"abc", np.uint8)}
    assert_same_mapping(pair.b.recv("model"), expected)


def test_isend_keeps_the_parts_of_a_mapping_that_is_emptied(pair):
    mapping = model(LARGE)
    send = pair.a.isend("model", mapping)
    mapping.clear()
    assert_same_mapping(pair.b.recv("model"), model(LARGE))
    send.wait()


def test_one_part_outlives_the_rest(pair):
    pair.a.send("model", model(LARGE, 1))
    part = pair.b.recv("model")["a/bias"]
    pair.a.send("model", model(LARGE, 2))
    pair.b.recv("model")
    assert_same(part, model(LARGE, 1)["a/bias"])


@pytest.mark.parametrize("elements", [0, 3])
def test_a_description_longer_than_any_frame_arrives_whole(pair, elements):
    def layers(seed):
        return {f"{'layer/' * 100}{n}": pattern(elements, seed + n) for n in range(1000, 0, -1)}

    pair.a.send("model", layers(0))
    pair.a.send("model", 1)
    assert_same_mapping(pair.b.recv("model"), layers(0))
    assert pair.b.recv("model") == 1

    receive = pair.b.irecv("model", 0, out=layers(1))
    flush(pair.b, pair.a)
    pair.a.send("model", layers(2))
    assert_same_mapping(receive.wait(), layers(2))


def test_an_offered_mapping_takes_a_tensor_sent_in_another_order(pair):
    out = {"a": np.zeros(LARGE, np.uint8), "b": np.zeros(LARGE, np.uint8)}
    receive = offer(pair.a, pair.b, "model", out)
    pair.a.send("model", {"b": pattern(LARGE, 2), "a": pattern(LARGE, 1)})
    assert_same_mapping(receive.wait(), {"a": pattern(LARGE, 1), "b": pattern(LARGE, 2)})


def test_an_out_mapping_that_does_not_fit_is_untouched_and_the_error_names_the_part(pair):
    mapping = {"w": np.ones(3), "b": np.ones(2)}
    pair.a.send("model", mapping)
    for out, message in [
        ({"w": np.zeros(3)}, "lacks 'b'"),
        ({"w": np.zeros(3), "b": np.zeros(2), "c": np.zeros(1)}, "only out has 'c'"),
        ({"w": np.zeros(3), "b": np.zeros(5)}, r"'b'.*\(2,\).*\(5,\)"),
        ({"w": np.zeros(3, "i8"), "b": np.zeros(2)}, "'w'.*float64.*int64"),
        ({}, "lacks"),
    ]:
        with pytest.raises(rt.TensorMismatchError, match=message):
            pair.b.recv("model", out=out)
        assert not any(part.any() for part in out.values())
    with pytest.raises(rt.TensorMismatchError, match="a mapping of 2"):
        pair.b.recv("model", out=np.zeros(5))
    assert_same_mapping(pair.b.recv("model"), mapping)
