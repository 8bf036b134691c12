"""The frameworks whose tensors cannot be changed."""

import numpy as np
import pytest
from layouts import values

import rdma_transport as rt
from support import assert_same
from support.traffic import LARGE, without_verbs

pytestmark = pytest.mark.framework

NARROW = [
    *("bool", "int8", "int16", "int32", "uint8", "uint16", "uint32", "float16", "bfloat16"),
    *("float32", "complex64", "float8_e4m3fn", "float8_e5m2"),
]
WIDE = ["int64", "uint64", "float64", "complex128"]
ONLY_JAX = [
    *("float8_e3m4", "float8_e4m3", "float8_e4m3b11fnuz", "float8_e4m3fnuz", "float8_e5m2fnuz"),
    *("float8_e8m0fnu", "float4_e2m1fn", "int4", "uint4"),
]


@pytest.fixture
def tf():
    return pytest.importorskip("tensorflow")


@pytest.fixture
def jax():
    return pytest.importorskip("jax")


@pytest.fixture(params=["tensorflow", "jax"])
def framework(request):
    """Its name, and a function that makes its tensors."""
    module = pytest.importorskip(request.param)
    return request.param, module.constant if request.param == "tensorflow" else module.numpy.array


def assert_round_trip(me, framework, kind, name):
    for shape in [(3, 4), (), (0, 2)]:
        expected = values(shape, name)
        if name in ("float4_e2m1fn", "int4", "uint4"):
            expected = (expected.view(np.uint8) & np.uint8(15)).view(name)
        me.send("w", expected)
        tensor = me.recv("w", framework=framework)
        assert isinstance(tensor, kind)
        assert (tensor.dtype.name, tuple(tensor.shape)) == (name, shape)
        me.send("w", tensor)
        assert_same(me.recv("w"), expected)


@pytest.mark.parametrize("name", NARROW + WIDE)
def test_every_dtype_passes_through_tensorflow(tf, me, name):
    assert_round_trip(me, "tensorflow", tf.Tensor, name)


@pytest.mark.parametrize("name", NARROW + ONLY_JAX)
def test_every_narrow_dtype_passes_through_jax(jax, me, name):
    assert_round_trip(me, "jax", jax.Array, name)


@pytest.mark.parametrize("name", WIDE)
def test_jax_takes_64_bit_values_only_when_it_would_not_round_them(jax, me, name):
    tensor = values((3,), name)
    me.send("w", tensor)
    with pytest.raises(rt.TensorMismatchError, match=f"jax cannot hold {name}.*jax_enable_x64"):
        me.recv("w", framework="jax")
    assert_same(me.recv("w"), tensor)
    with jax.enable_x64():
        assert_round_trip(me, "jax", jax.Array, name)


def test_jax_does_not_round_a_receive_that_was_started_with_64_bits_on(jax, me):
    with jax.enable_x64():
        receive = me.irecv("w", framework="jax")
    me.send("w", 2**40 + 1)
    assert_same(np.asarray(receive.wait()), np.array(2**40 + 1))


@without_verbs
def test_large_tensors_and_mappings_cross_a_link(pair, framework):
    name, make = framework
    weight, bias = values((LARGE // 100, 100), np.int32), np.arange(3, dtype=np.float32)
    pair.a.send("w", {"weight": make(weight), "bias": make(bias)})
    got = pair.b.recv("w", framework=name)
    pair.b.close()
    assert type(got["weight"]) is type(make(bias))
    assert_same(np.asarray(got["weight"]), weight)
    assert_same(np.asarray(got["bias"] + 1), bias + 1)


def test_the_other_byte_order_arrives_as_the_same_values(me, framework):
    me.send("w", np.arange(3, dtype=">f4"))
    assert_same(np.asarray(me.recv("w", framework=framework[0])), np.arange(3, dtype="f4"))


def test_their_tensors_cannot_be_out(me, framework):
    out = framework[1](np.zeros(3, np.float32))
    me.send("w", np.ones(3, np.float32))
    with pytest.raises(TypeError, match="read-only"):
        me.recv("w", out=out)
    assert not np.asarray(out).any()
    assert me.recv("w").all()


def test_a_dtype_that_they_lack_stays_receivable(me, framework):
    me.send("w", np.ones(3, np.longdouble))
    with pytest.raises(rt.TensorMismatchError, match=f"{framework[0]} cannot hold"):
        me.recv("w", framework=framework[0])
    assert me.recv("w").tolist() == [1, 1, 1]


def test_a_variable_is_sent_as_it_was_when_isend_was_called(tf, me):
    variable = tf.Variable(np.ones(LARGE, np.float32))
    send = me.isend("w", variable)
    variable.assign_add(variable)
    assert_same(me.recv("w"), np.ones(LARGE, np.float32))
    send.wait()


def test_an_array_is_sent_whole_though_jax_is_told_to_reuse_it(jax, me):
    tensor = jax.numpy.ones(LARGE)
    send = me.isend("w", tensor)
    jax.jit(lambda it: it + 1, donate_argnums=0)(tensor).block_until_ready()
    assert_same(me.recv("w"), np.ones(LARGE, np.float32))
    send.wait()


def test_tensorflow_values_that_are_not_dense_numbers_are_type_errors(tf, me):
    for tensor in (
        tf.constant(["a"]),
        tf.sparse.from_dense(tf.eye(2)),
        tf.ragged.constant([[1], [2, 3]]),
        tf.IndexedSlices(tf.ones((1, 2)), tf.constant([0])),
        tf.Variable(1.0).handle,
    ):
        with pytest.raises(TypeError, match=r"cannot be transferred|not a tensor"):
            me.send("w", tensor)
    with pytest.raises(TypeError, match="cannot be transferred"):
        tf.function(lambda it: me.send("w", it), autograph=False)(tf.ones(2))
    assert me.stats()["pending"] == []


def test_jax_values_that_have_no_memory_are_type_errors(jax, me):
    deleted = jax.numpy.ones(3)
    deleted.delete()
    for tensor, message in [(deleted, "deleted"), (jax.random.key(0), "PRNGKey")]:
        with pytest.raises(TypeError, match=message):
            me.send("w", tensor)
    with pytest.raises(TypeError, match="traced"):
        jax.jit(lambda it: me.send("w", it))(jax.numpy.ones(2))
    assert me.stats()["pending"] == []
