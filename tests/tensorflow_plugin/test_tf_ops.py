"""send and recv for tf.Tensors."""

import threading

import numpy as np
import pytest
from tf_tasks import in_a_task, plugin, tf

import rdma_transport as rt
from support import assert_same, eventually, loopback_cluster, pattern

pytestmark = [pytest.mark.framework, pytest.mark.slow, pytest.mark.timeout(600)]


def two_endpoints(**settings):
    cluster = loopback_cluster()
    return [rt.Endpoint(cluster, rank=rank, timeout=60, **settings) for rank in range(2)]


@pytest.mark.parametrize("transport", ["shm", "tcp"])
@in_a_task
def test_tensors_go_to_and_from_numpy_eagerly_and_in_functions(transport):
    a, b = two_endpoints(transport=transport)

    def double():
        plugin.send("y", plugin.recv("x", dtype=tf.float32, endpoint=b) * 2, endpoint=b)

    for run in (double, tf.function(double)):
        for shape in [(), (0, 2), (3, 4), (1000, 1000)]:
            values = np.arange(np.prod(shape, dtype=int), dtype=np.float32).reshape(shape)
            a.send("x", values)
            run()
            assert_same(a.recv("y"), np.asarray(values * 2))


@in_a_task
def test_types_that_numpy_lacks_and_the_default_endpoint():
    for tensor in (
        tf.constant([[b"a\0", b""]]),
        tf.constant([1.5, 2], tf.bfloat16),
        tf.constant([1, 2], tf.qint8),
    ):
        plugin.send("to myself", tensor)
        got = plugin.recv("to myself", dtype=tensor.dtype)
        assert (got.dtype, got.numpy().tolist()) == (tensor.dtype, tensor.numpy().tolist())


@in_a_task
def test_a_function_keeps_the_order_and_takes_its_step_from_a_tensor():
    a, b = two_endpoints()

    @tf.function(input_signature=[tf.TensorSpec((), tf.int64)])
    def count(step):
        for number in range(10):
            plugin.send("n", step + number, "worker:1", step=step, endpoint=a.scope("mine"))

    for step in (7, 2**40):
        count(step)
    for step in (2**40, 7):
        got = [int(b.scope("mine").recv("n", step=step)) for _ in range(10)]
        assert got == list(range(step, step + 10))
    with pytest.raises(tf.errors.InvalidArgumentError, match="a step must be from 0 up"):
        count(-1)
    a.send("last", 1.0, step=2**64 - 1)
    key = rt.Key("last", src=0, step=2**64 - 1)
    assert plugin.recv(key, dtype=tf.float64, endpoint=b) == 1


@in_a_task
def test_a_variable_may_change_as_soon_as_send_returns():
    a, b = two_endpoints()
    values = pattern(1 << 20)
    variable = tf.Variable(values)
    plugin.send("w", variable, endpoint=a)
    variable.assign_add(tf.ones_like(variable))
    assert_same(plugin.recv("w", dtype=tf.uint8, endpoint=b).numpy(), values)


@in_a_task
def test_waiting_receives_hold_none_of_tensorflows_threads():
    tf.config.threading.set_inter_op_parallelism_threads(1)
    a, b = two_endpoints()
    receive = tf.function(lambda: plugin.recv("x", dtype=tf.int32, endpoint=b) + 1)
    receive.get_concrete_function()
    results = []
    threads = [threading.Thread(target=lambda: results.append(int(receive()))) for _ in range(3)]
    for thread in threads:
        thread.start()
    eventually(lambda: len(b.stats()["pending"]) == 3)
    tf.function(lambda: [plugin.send("x", number, endpoint=a) for number in range(3)] and None)()
    for thread in threads:
        thread.join()
    assert sorted(results) == [1, 2, 3]


@in_a_task
def test_failures_become_statuses_and_lose_nothing():
    from tensorflow.python.eager.cancellation import CancellationManager

    a, b = two_endpoints(max_buffered_bytes=1000)

    def receive(dtype=tf.float32, **options):
        return plugin.recv("x", "worker:0", dtype=dtype, endpoint=b, **options)

    late = r"recv of 'x' \(step 3\) from worker:0 failed: it timed out after 0.1 s"
    with pytest.raises(tf.errors.DeadlineExceededError, match=late):
        receive(step=3, timeout=0.1)
    with pytest.raises(tf.errors.DeadlineExceededError, match="send of 'big' to worker:1"):
        plugin.send("big", tf.zeros([1 << 20]), endpoint=a, timeout=0.1)

    manager = CancellationManager()
    function = manager.get_cancelable_function(tf.function(receive).get_concrete_function())
    waiting = lambda: eventually(lambda: b.stats()["pending"])  # noqa: E731
    threading.Thread(target=lambda: (waiting(), manager.start_cancel())).start()
    with pytest.raises(tf.errors.CancelledError):
        function()
    assert a.stats()["pending"] == b.stats()["pending"] == []

    a.send("x", np.arange(3))
    with pytest.raises(tf.errors.InvalidArgumentError, match="is int64, but dtype is float32; it"):
        receive()
    assert receive(tf.int64).numpy().tolist() == [0, 1, 2]
    for unheld, name in ((rt.DEAD, "DEAD"), ({"a": np.float32(1)}, "a mapping")):
        a.send("x", unheld)
        with pytest.raises(tf.errors.InvalidArgumentError, match=f"what came is {name}"):
            receive()
    hollow = tf.make_tensor_proto(0.0, shape=[1 << 20]).SerializeToString()
    a.send("x", {"TensorProto": np.frombuffer(hollow, np.uint8)})
    a.send("x", np.float32(1))
    with pytest.raises(tf.errors.InvalidArgumentError, match="TensorProto that cannot be read"):
        receive(tf.string)
    assert receive() == 1

    a.abort(5, "a bad batch")
    with pytest.raises(tf.errors.AbortedError, match="a bad batch"):
        receive(step=5)
    traced = tf.function(receive).get_concrete_function()
    a.close()
    with pytest.raises(tf.errors.UnavailableError, match="the peer was lost"):
        traced()
    b.close()
    with pytest.raises(tf.errors.CancelledError, match="the endpoint is closed"):
        traced()


@in_a_task
def test_bad_arguments_are_named():
    a, _ = two_endpoints()
    for options, cause in (
        ({"dst": "worker:7"}, "is not a member"),
        ({"step": -1}, "a step must be an integer"),
        ({"step": tf.constant(1.0)}, "a step must be one integer"),
        ({"step": tf.constant([1, 2])}, "a step must be one integer"),
        ({"timeout": -1}, "a timeout must be"),
        ({"endpoint": "worker:0"}, "endpoint must be an Endpoint"),
        ({"key": ""}, "a key must have"),
        ({"key": rt.Key("x", step=1), "step": tf.constant(1)}, "the call gives one too"),
    ):
        with pytest.raises(rt.ConfigError, match=cause):
            plugin.send(**{"key": "x", "tensor": 1, "endpoint": a, **options})


def trace_a_receive():
    with tf.Graph().as_default() as graph:
        name = plugin.recv("x", dtype=tf.float32).name
    return graph.as_graph_def().SerializeToString(), name


def run_graph(encoded, name):
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        tf.import_graph_def(tf.compat.v1.GraphDef.FromString(encoded), name="")
        with pytest.raises(tf.errors.FailedPreconditionError, match="only in the process that"):
            session.run(name)


def test_a_graph_from_another_process_is_refused(task):
    task().run(run_graph, *task().run(trace_a_receive))
