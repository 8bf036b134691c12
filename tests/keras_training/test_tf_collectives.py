"""`all_reduce` and `broadcast_variables` of rdma_transport.tensorflow."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from keras_ranks import keras, on_ranks, rtf, tf
from numpy.testing import assert_array_equal

import rdma_transport as rt
from rdma_transport import collectives
from support import loopback_cluster

pytestmark = [pytest.mark.framework, pytest.mark.slow]

both_modes = pytest.mark.parametrize("graph", [False, True], ids=["eager", "graph"])


def compiled(function, graph):
    return tf.function(function, autograph=False) if graph else function


def slices(values, indices, rows=4):
    values = tf.constant(values, tf.float32, shape=(len(indices), 1))
    return tf.IndexedSlices(values, tf.constant(indices, tf.int32), tf.constant([rows, 1]))


@both_modes
@on_ranks(2)
def test_a_structure_is_reduced_with_one_collective_for_each_dtype(rank, graph):
    def make(scale):
        dtypes = ["float32", "bfloat16", "int64", "float32", "complex64", "float16", "float32"]
        shapes = [(3, 5), (), (7,), (0, 2), (2,), (3,), (300_001,)]
        tensors = [
            tf.cast((np.arange(np.prod(shape)).reshape(shape) + 1) * scale, dtype)
            for dtype, shape in zip(dtypes, shapes, strict=True)
        ]
        return {"tensors": tensors, "pair": (None, tf.constant(scale))}

    def reduce(given):
        result = rtf.all_reduce(given)
        assert result["tensors"][0].shape == (3, 5)
        return result

    reduce, given = compiled(reduce, graph), make(rank + 1)
    # Earlier results are kept, so a buffer that was reused too soon would show.
    results = [reduce(make((rank + 1) * scale)) for scale in (2, 4)]
    with pytest.MonkeyPatch.context() as patch:
        calls, plain = [], collectives.all_reduce
        patch.setattr(collectives, "all_reduce", lambda *a, **k: calls.append(plain(*a, **k)))
        results.append(reduce(given))
    assert len(calls) == 6
    for got, scale in zip([*results, given], (6, 12, 3, rank + 1), strict=True):
        tf.nest.assert_same_structure(got, given)
        for one, wanted in zip(tf.nest.flatten(got), tf.nest.flatten(make(scale)), strict=True):
            if wanted is None:
                assert one is None
            else:
                assert_array_equal(one.numpy(), wanted.numpy(), strict=True)


@on_ranks(2)
def test_shapes_may_be_unknown_when_a_function_is_traced(rank):
    reduce = tf.function(
        lambda x: rtf.all_reduce(x, "max"), input_signature=[tf.TensorSpec(None, tf.int32)]
    )
    assert reduce(rank).numpy().tolist() == 1
    assert reduce([[rank, -rank]]).numpy().tolist() == [[1, 0]]


@both_modes
@on_ranks(2)
def test_slices_are_gathered_unless_another_member_has_a_dense_tensor(rank, graph):
    sparse = slices([2, 4, 6], [3, 0, 3]) if rank else slices([8], [0])
    empty = slices([2], [1]) if rank else slices([], [])
    mixed = sparse if rank else tf.ones((4, 1))
    reduce = compiled(lambda *given: rtf.all_reduce(given, "mean"), graph)
    sparse, empty, mixed = reduce(sparse, empty, mixed)
    assert (sparse.indices.dtype, sparse.indices.numpy().tolist()) == (tf.int32, [0, 3, 0, 3])
    assert_array_equal(sparse.values, [[4], [1], [2], [3]])
    assert_array_equal(tf.convert_to_tensor(empty), [[0], [1], [0], [0]])
    assert_array_equal(tf.convert_to_tensor(mixed), [[2.5], [0.5], [0.5], [4.5]])


def late(value, delayed):
    """The same value, some milliseconds later if `delayed`."""
    if not delayed:
        return value
    work = tf.random.uniform((400, 400))
    return value + tf.cast(tf.reduce_sum(work @ work) < 0, value.dtype)


def late_gradient(value):
    return tf.custom_gradient(lambda it: (it, lambda gradient: late(gradient, True)))(value)


@pytest.mark.parametrize("place", ["function", "nested", "loop", "backward"])
@on_ranks(2)
def test_independent_reductions_run_in_the_order_written(rank, place):
    """Each rank has another input ready first, and the shapes cannot tell them apart."""
    ones = [tf.Variable(1.0), tf.Variable(1.0)]

    def reduce(index):
        value = late(ones[index] * 10.0**index, index == rank)
        return rtf.all_reduce(value)

    def loop():
        def body(index, results):
            value = 10.0 ** tf.cast(index, tf.float32)
            value = tf.cond(index == rank, lambda: late(value, True), lambda: value)
            return index + 1, results.write(index, rtf.all_reduce(value))

        start = (0, tf.TensorArray(tf.float32, 2))
        return tf.while_loop(lambda index, _: index < 2, body, start)[1].stack()

    @tf.function(autograph=False)
    def forward():
        sums = [rtf.all_reduce(one) for one in ones]
        sums[rank] = late_gradient(sums[rank])
        return sums[0] + 10 * sums[1]

    def backward():
        with tf.GradientTape(persistent=True) as tape:
            total = forward()
        return tape.gradient(total, ones)

    run = {
        "function": compiled(lambda: [reduce(0), reduce(1)], True),
        "nested": compiled(lambda: [compiled(reduce, True)(it) for it in (0, 1)], True),
        "loop": compiled(loop, True),
        "backward": backward,
    }[place]
    for _ in range(5):
        assert_array_equal(run(), [2, 20])


@on_ranks(2)
def test_gradients_taken_in_different_orders_are_an_error(rank):
    one = tf.Variable(1.0)
    with tf.GradientTape(persistent=True) as tape:
        sums = [rtf.all_reduce(one), rtf.all_reduce(one)]
    with pytest.raises(rt.TensorMismatchError, match=r"the gradient of all_reduce by sum \(call"):
        tape.gradient(sums[rank], one)


@both_modes
@on_ranks(2)
def test_the_gradient_is_the_same_reduction_of_the_members_gradients(rank, graph):
    x, unused = tf.Variable([1.0, 2.0]), tf.Variable(1.0)

    def gradient(op):
        with tf.GradientTape() as tape:
            reduced, *_ = rtf.all_reduce([x * (rank + 1), unused, None], op)
            loss = tf.reduce_sum(reduced * (10 if rank else 2))
        return tape.gradient(loss, x)

    gradient = compiled(gradient, graph)
    assert_array_equal(gradient("sum"), [12 * (rank + 1)] * 2)
    assert_array_equal(gradient("mean"), [6 * (rank + 1)] * 2)
    with pytest.raises(rt.ConfigError, match="has a gradient only for dense tensors' sum or mean"):
        gradient("max")


@on_ranks(2)
def test_gradients_pass_through_loops_and_branches_and_have_gradients(rank):
    variable = tf.Variable(1.0)

    def body(index, value):
        return index + 1, tf.cond(index > 0, lambda: rtf.all_reduce(value), lambda: value)

    def gradient():
        with tf.GradientTape() as tape:
            _, result = tf.while_loop(lambda index, _: index < 3, body, (0, variable * 1))
        return tape.gradient(result, variable)

    assert compiled(gradient, True)() == 4
    with tf.GradientTape() as outer:
        with tf.GradientTape() as inner:
            loss = rtf.all_reduce(variable**2) ** 2
        first = inner.gradient(loss, variable)
    assert (first, outer.gradient(first, variable)) == (16, 48)


@both_modes
@on_ranks(2)
def test_variables_get_the_roots_values(rank, graph):
    variables = [
        tf.Variable(np.full((2, 3), rank + 0.5, np.float32)),
        tf.Variable(bool(rank)),
        keras.Variable(np.int64(2**40 + rank), dtype="int64"),
        keras.Variable(np.full(5, rank), dtype="bfloat16"),
    ]
    compiled(lambda: rtf.broadcast_variables(variables, root=1), graph)()
    for variable, wanted in zip(variables, [1.5, True, 2**40 + 1, 1], strict=True):
        assert_array_equal(variable.numpy(), wanted)


@both_modes
@on_ranks(2)
def test_members_that_differ_are_told_how_and_can_go_on(rank, graph):
    one = tf.ones(())
    cases = [
        ([tf.ones((2, 3) if rank else (3, 2))], None, r"float32 \(3, 2\) on worker:0, but float32"),
        ([one, one if rank else None], None, r"tensor 1 .* is None on worker:0, but float32 \(\)"),
        ([one] * (rank + 1), None, "has 1 tensors on worker:0, but 2 on worker:1"),
        ([one], "ab"[rank], "worker:0 called all_reduce for a by sum, but worker:1 called .* b"),
    ]
    reduce = compiled(lambda given, name: rtf.all_reduce(given, name=name), graph)
    for given, name, cause in cases:
        with pytest.raises(tf.errors.OpError if graph else rt.TensorMismatchError, match=cause):
            reduce(given, name)
    assert reduce(one, None) == 2


@on_ranks(1)
def test_a_group_of_another_endpoint_leaves_out_the_other_members(rank):
    def reduce(endpoint):
        variable = tf.Variable(float(endpoint.rank))
        options = {"endpoint": endpoint, "group": [1, "worker:2"], "timeout": 30}
        mean = rtf.all_reduce(variable, "mean", **options)
        rtf.broadcast_variables([variable], **options)
        return float(mean), float(variable)

    cluster = loopback_cluster(3)
    with (
        rt.Endpoint(cluster, rank=1) as one,
        rt.Endpoint(cluster, rank=2) as another,
        ThreadPoolExecutor() as threads,
    ):
        assert list(threads.map(reduce, [one, another])) == [(1.5, 1.0)] * 2


@on_ranks(2)
def test_bad_arguments_are_refused_when_a_function_is_traced(rank):
    one, variable = tf.ones(2), tf.Variable(1.0)
    cases = [
        (lambda: rtf.all_reduce(one, "average"), rt.ConfigError, "op must be one of"),
        (lambda: rtf.all_reduce(tf.ones(2, tf.int32), "mean"), TypeError, "int32"),
        (lambda: rtf.all_reduce("text"), TypeError, "not a tensor of string"),
        (lambda: rtf.all_reduce([None]), rt.ConfigError, "was given no tensor"),
        (lambda: rtf.all_reduce(tf.sparse.eye(2)), TypeError, "SparseTensor must be made dense"),
        (lambda: rtf.all_reduce(slices([1], [0]), "max"), rt.ConfigError, "by sum or mean"),
        (lambda: rtf.all_reduce(tf.IndexedSlices(one, [0, 1])), rt.ConfigError, "dense_shape"),
        (lambda: rtf.all_reduce(one, endpoint=0), rt.ConfigError, "must be an Endpoint"),
        (lambda: rtf.all_reduce(one, group="worker:0"), rt.ConfigError, "must be a list"),
        (lambda: rtf.broadcast_variables([]), rt.ConfigError, "Has the model been built"),
        (lambda: rtf.broadcast_variables([variable, one]), TypeError, "takes variables"),
    ]
    for call, kind, cause in cases:
        with pytest.raises(kind, match=cause):
            compiled(call, True).get_concrete_function()
    with pytest.raises(rt.ConfigError, match="XLA cannot compile"):
        tf.function(lambda: rtf.all_reduce(one), jit_compile=True)()
    with (
        tf.distribute.OneDeviceStrategy("CPU").scope(),
        pytest.raises(rt.ConfigError, match=r"under a tf\.distribute strategy"),
    ):
        rtf.all_reduce(one)


@on_ranks(1)
def test_one_process_alone_gets_its_own_values_even_under_xla(rank):
    variable = tf.Variable(3.0)
    rtf.broadcast_variables([variable])
    assert tf.function(lambda: rtf.all_reduce(variable, "mean"), jit_compile=True)() == 3
    with pytest.raises(rt.ConfigError):
        rtf.broadcast_variables([variable], root=1)
