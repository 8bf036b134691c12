"""Every kind of tensor crosses between tasks, and a finished step leaves nothing."""

import ctypes
import gc
import os

import numpy as np
import pytest
from tf_tasks import VERBS, in_a_task, is_idle, kept, plugin, tf

from support import assert_same, eventually, pattern

pytestmark = [pytest.mark.framework, pytest.mark.slow, pytest.mark.timeout(600)]

PS, WORKER = "/job:ps/task:0", "/job:worker/task:0"
STEPS = 500
DTYPES = [
    *("bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64", "int4"),
    *("float16", "bfloat16", "float32", "float64", "complex64", "complex128"),
    *("float8_e4m3fn", "float8_e5m2", "qint8", "qint32"),
]


def session_on_two_servers():
    """Both are in this process, as in TensorFlow's tutorials."""
    spec = {"ps": ["localhost:1900"], "worker": ["localhost:1901"]}
    kept["servers"] = [tf.distribute.Server(spec, job, 0, VERBS) for job in spec]
    tf.compat.v1.disable_eager_execution()
    tf.compat.v1.disable_control_flow_v2()
    config = tf.compat.v1.ConfigProto()
    # Otherwise constants would be folded across the tasks, and never travel.
    config.graph_options.optimizer_options.opt_level = -1
    config.graph_options.rewrite_options.disable_meta_optimizer = True
    return tf.compat.v1.Session(kept["servers"][1].target, config=config)


def received():
    stats = plugin.stats()
    assert stats["tensors_by_grpc"] == 0
    return stats["peers"].get("ps:0", {}).get("bytes_received", 0)


def cross(session, values, dtype, source=PS, destination=WORKER):
    with tf.device(PS):
        fed = tf.compat.v1.placeholder(dtype)
    with tf.device(source):
        made = tf.identity(fed)
    with tf.device(destination):
        arrived = tf.identity(made)
    return np.asarray(session.run(arrived, {fed: values}))


@pytest.mark.parametrize("kind", ["shm", "tcp"])
@in_a_task
def test_numbers_of_every_type_and_shape(kind):
    os.environ["RDMA_TRANSPORT_TRANSPORT"] = kind
    session = session_on_two_servers()
    for name in DTYPES:
        dtype = tf.as_dtype(name)
        for shape in [(), (0, 3), (5, 7), (300, 400)]:
            raw = pattern(int(np.prod(shape)) * dtype.size, len(name))
            raw = raw & {"bool": 1, "int4": 7}.get(name, 255)
            values = raw.view(dtype.as_numpy_dtype).reshape(shape)
            before = received()
            assert_same(cross(session, values, dtype).view(values.dtype), values)
            assert received() - before >= values.nbytes, (name, shape)
    assert plugin.stats()["peers"]["ps:0"]["transport"] == kind


@in_a_task
def test_strings_variants_and_very_many_dimensions():
    session = session_on_two_servers()
    for strings in (b"", [], [[b"a\0b", b"\xff"], [b"", b"x" * 1_000_000]]):
        assert cross(session, np.array(strings, object), tf.string).tolist() == strings
    assert received() > 1_000_000
    with tf.device(PS):
        optional = tf.raw_ops.OptionalFromValue(components=[tf.range(5)])
        deep = tf.reshape(tf.range(2), [1] * 69 + [2])
    with tf.device(WORKER):
        [held] = tf.raw_ops.OptionalGetValue(
            optional=optional, output_types=[tf.int32], output_shapes=[[5]]
        )
        rank, flat = tf.raw_ops.Rank(input=deep), tf.reshape(deep, [2])
    assert [it.tolist() for it in session.run([held, rank, flat])] == [[0, 1, 2, 3, 4], 70, [0, 1]]


@in_a_task
def test_a_branch_that_is_not_taken_crosses_as_a_dead_tensor():
    session = session_on_two_servers()
    with tf.device(PS):
        choice = tf.compat.v1.placeholder(tf.bool, ())
        untaken, taken = tf.raw_ops.Switch(data=tf.ones([1000]), pred=choice)
    with tf.device(WORKER):
        merged, _ = tf.raw_ops.Merge(inputs=[untaken * 2, taken * 3])
    assert [session.run(merged, {choice: it}).max() for it in (False, True)] == [2, 3]
    # Four tensors crossed, and only the live two had bytes. The rest is requests.
    assert 2 * 4000 <= received() < 3 * 4000


@in_a_task
def test_a_loop_across_tasks():
    session = session_on_two_servers()

    def body(count, total):
        with tf.device(PS):
            doubled = total * 2
        return count + 1, doubled + 1

    with tf.device(WORKER):
        _, total = tf.compat.v1.while_loop(lambda count, _: count < 20, body, [0, tf.zeros([100])])
    assert set(session.run(total)) == {2**20 - 1}
    assert received() >= 20 * 400


@in_a_task
def test_tensors_on_devices_go_by_way_of_host_memory():
    """XLA's CPU device has memory of its own, as a GPU has."""
    os.environ["TF_XLA_FLAGS"] = "--tf_xla_enable_xla_devices"
    session = session_on_two_servers()
    source, destination = (f"{task}/device:XLA_CPU:0" for task in (PS, WORKER))
    for values in (np.arange(100_000, dtype=np.float32), np.zeros((0, 2), np.float32)):
        assert_same(cross(session, values, tf.float32, source, destination), values)
    assert 400_000 <= received() < 401_000


# ---- Nothing is left ----


def build_pull(spec, protocol):
    tf.config.experimental_connect_to_cluster(tf.train.ClusterSpec(spec), protocol=protocol)
    with tf.device(PS):
        variables = [tf.Variable(tf.ones([size])) for size in (10, 50_000)]

    @tf.function
    def pull():
        with tf.device(WORKER):
            return tf.add_n([tf.reduce_sum(it) for it in variables])

    kept["pull"] = pull


def pull(steps):
    return {float(kept["pull"]()) for _ in range(steps)}


def heap_in_use():
    class Counts(ctypes.Structure):
        _fields_ = [(f"field{index}", ctypes.c_size_t) for index in range(10)]

    mallinfo2 = ctypes.CDLL(None).mallinfo2
    mallinfo2.restype = Counts
    gc.collect()
    counts = mallinfo2()
    # Mapped blocks, and the rest.
    return counts.field4 + counts.field7


def growth(tasks, client, protocol):
    """Of each task's heap, for each step."""
    client.run(build_pull, tasks.spec, protocol)
    assert client.run(pull, 100) == {50_010}
    before = {name: it.run(heap_in_use) for name, it in tasks.items()}
    assert client.run(pull, STEPS) == {50_010}
    return {name: (it.run(heap_in_use) - before[name]) / STEPS for name, it in tasks.items()}


def test_steps_leave_nothing_behind(cluster, task):
    """TensorFlow's own heap grows too, so the measure is gRPC."""
    stock = growth(cluster("grpc", ps=1, worker=1), task(), "grpc")
    tasks = cluster(ps=1, worker=1)
    ours = growth(tasks, task(), VERBS)
    for name, it in tasks.items():
        eventually(lambda it=it: is_idle(it))
        # TensorFlow keeps the odd step whose clean-up overtakes its own executor.
        assert it.stats()["steps"] < STEPS / 50
        assert ours[name] < max(stock[name], 0) + 1000
