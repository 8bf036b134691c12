"""Programs written for gRPC, with only the protocol changed."""

import json
import os

import numpy as np
import pytest
from tf_tasks import VERBS, is_idle, kept, new_spec, tf

from support import assert_same, eventually

pytestmark = [pytest.mark.framework, pytest.mark.slow, pytest.mark.timeout(600)]

# The first is too large for one message on any link, and the second fits on all.
SHAPES = [(128, 512), (512, 2)]
SIZES = [4 * rows * columns for rows, columns in SHAPES]
STEPS = 20
# The most that requests and TensorFlow's own small tensors may add to a step's bytes.
OVERHEAD = 2000


def initial_weights():
    random = np.random.default_rng(0)
    return [random.normal(0, 0.05, shape).astype(np.float32) for shape in SHAPES]


def loss_of(weights):
    inputs = np.random.default_rng(1).normal(size=(32, 128)).astype(np.float32)
    outputs = tf.tanh(tf.matmul(inputs, weights[0])) @ weights[1]
    return tf.reduce_mean(tf.square(outputs - inputs[:, :2]))


def assert_accounted_for(task, peer, size, link="shm", sent=STEPS, received=STEPS):
    """Each step reads a variable of this size once, and sends back one gradient."""
    stats = task.stats()
    traffic = stats["peers"][peer]
    assert (traffic["transport"], stats["tensors_by_grpc"]) == (link, 0)
    for field, count in (("bytes_received", received), ("bytes_sent", sent)):
        assert count * size <= traffic[field] <= count * (size + OVERHEAD), field


# ---- A v1 Session, with a graph on each worker ----


def build_session(spec, index):
    v1 = tf.compat.v1
    setter = v1.train.replica_device_setter(cluster=spec, worker_device=f"/job:worker/task:{index}")
    with tf.Graph().as_default(), v1.device(setter):
        kept["weights"] = [v1.Variable(it, use_resource=False) for it in initial_weights()]
        kept["loss"] = loss_of(kept["weights"])
        kept["train"] = v1.train.GradientDescentOptimizer(0.05).minimize(kept["loss"])
        kept["session"] = v1.Session(kept["server"].target)
        if index == 0:
            kept["session"].run(v1.global_variables_initializer())


def run_session(*names):
    return kept["session"].run([kept[name] for name in names])


def train_sessions(tasks):
    workers = [tasks["worker:0"], tasks["worker:1"]]
    for index, worker in enumerate(workers):
        worker.run(build_session, tasks.spec, index)
    return [it.run(run_session, "loss", "train")[0] for _ in range(STEPS) for it in workers]


def test_sessions_reach_the_weights_of_grpc(cluster):
    stock = cluster("grpc", ps=2, worker=2)
    losses = train_sessions(stock)
    [expected] = stock["worker:0"].run(run_session, "weights")
    assert losses[-1] < losses[0] / 10
    for link in ("shm", "tcp"):
        tasks = cluster(environment={"RDMA_TRANSPORT_TRANSPORT": link}, ps=2, worker=2)
        assert train_sessions(tasks) == losses
        for index, size in enumerate(SIZES):
            eventually(lambda ps=tasks[f"ps:{index}"]: is_idle(ps))
            # The first worker also sends the initial values.
            for worker, count in (("worker:0", STEPS + 1), ("worker:1", STEPS)):
                eventually(lambda task=tasks[worker]: is_idle(task))
                assert_accounted_for(tasks[worker], f"ps:{index}", size, link, sent=count)
                assert_accounted_for(tasks[f"ps:{index}"], worker, size, link, received=count)
        [weights] = tasks["worker:1"].run(run_session, "weights")
        for got, wanted in zip(weights, expected, strict=True):
            assert_same(got, wanted)


# ---- tf.function ----


def train_function(spec, protocol, where):
    tf.config.experimental_connect_to_cluster(tf.train.ClusterSpec(spec), protocol=protocol)
    weights = kept["weights"] = []
    for index, values in enumerate(initial_weights()):
        with tf.device(f"/job:ps/task:{index}"):
            weights.append(tf.Variable(values))

    @tf.function
    def step():
        with tf.device(where):
            with tf.GradientTape() as tape:
                loss = loss_of(weights)
            updates = [0.05 * gradient for gradient in tape.gradient(loss, weights)]
        for weight, update in zip(weights, updates, strict=True):
            weight.assign_sub(update)
        return loss

    return [float(step()) for _ in range(STEPS)]


def read_weights():
    return [weight.numpy() for weight in kept["weights"]]


# The client is in no server's cluster: TensorFlow adds it as the job "localhost".
@pytest.mark.parametrize("job", ["worker", "localhost"])
def test_a_function_with_remote_variables_reaches_the_weights_of_grpc(cluster, task, job):
    stock, stock_client = cluster("grpc", ps=2, worker=1), task()
    stock_client.start(train_function, stock.spec, "grpc", f"/job:{job}/task:0")
    tasks, client = cluster(ps=2, worker=1), task()
    losses = client.run(train_function, tasks.spec, VERBS, f"/job:{job}/task:0")
    assert losses == stock_client.result()
    assert losses[-1] < losses[0] / 10
    for index, size in enumerate(SIZES):
        eventually(lambda ps=tasks[f"ps:{index}"]: is_idle(ps))
        assert_accounted_for(tasks[f"ps:{index}"], f"{job}:0", size)
    for got, wanted in zip(client.run(read_weights), stock_client.run(read_weights), strict=True):
        assert_same(got, wanted)


# ---- ParameterServerStrategy, told everything by TF_CONFIG ----


def join_by_tf_config(spec, job, index):
    config = {"cluster": spec, "task": {"type": job, "index": index}, "rpc_layer": VERBS}
    os.environ["TF_CONFIG"] = json.dumps(config)
    resolver = tf.distribute.cluster_resolver.TFConfigClusterResolver()
    if job != "chief":
        kept["server"] = tf.distribute.Server(
            resolver.cluster_spec(), resolver.task_type, resolver.task_id, resolver.rpc_layer
        )
        return
    strategy = tf.distribute.ParameterServerStrategy(resolver)
    with strategy.scope():
        weights = [tf.Variable(values) for values in initial_weights()]

    def replica_step():
        with tf.GradientTape() as tape:
            loss = loss_of(weights)
        for weight, gradient in zip(weights, tape.gradient(loss, weights), strict=True):
            weight.assign_sub(0.03 * gradient)
        return loss

    kept["step"] = tf.function(lambda: strategy.run(replica_step))
    kept["coordinator"] = tf.distribute.coordinator.ClusterCoordinator(strategy)


def schedule(steps):
    results = [kept["coordinator"].schedule(kept["step"]) for _ in range(steps)]
    kept["coordinator"].join()
    return [float(it.fetch()) for it in results]


def start_strategy(task):
    spec = new_spec(chief=1, ps=2, worker=2)
    tasks = {(job, index): task() for job in spec for index in range(len(spec[job]))}
    for (job, index), process in tasks.items():
        process.start(join_by_tf_config, spec, job, index)
    for process in tasks.values():
        process.result()
    return spec, tasks


def test_parameter_server_strategy_trains_and_takes_back_a_restarted_worker(task):
    spec, tasks = start_strategy(task)
    chief = tasks["chief", 0]
    # Alone, or the other worker might have trained before the first loss was taken.
    losses = chief.run(schedule, 1) + chief.run(schedule, 2 * STEPS - 1)
    assert losses[-1] < losses[0] / 10
    for index, size in enumerate(SIZES):
        eventually(lambda ps=tasks["ps", index]: is_idle(ps))
        stats = tasks["ps", index].stats()
        workers = [peer for name, peer in stats["peers"].items() if name.startswith("worker")]
        assert stats["tensors_by_grpc"] == 0
        for field in ("bytes_received", "bytes_sent"):
            assert size <= sum(peer[field] for peer in workers) / (2 * STEPS) <= size + OVERHEAD

    tasks["worker", 1].kill()
    assert max(chief.run(schedule, 4)) < losses[0] / 10
    successor = task()
    successor.run(join_by_tf_config, spec, "worker", 1)

    def has_trained():
        assert max(chief.run(schedule, 10)) < losses[0] / 10
        return successor.stats()["peers"].get("ps:0", {}).get("bytes_sent", 0) >= SIZES[0]

    eventually(has_trained, 60)
