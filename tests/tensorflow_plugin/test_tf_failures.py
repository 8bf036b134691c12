"""Steps that are cancelled or fail, and tasks that die."""

import os
import signal
import threading

import numpy as np
import pytest
from tf_tasks import VERBS, Failed, is_idle, kept, tf

from support import eventually

pytestmark = [pytest.mark.framework, pytest.mark.slow, pytest.mark.timeout(600)]

PS, WORKER = "/job:ps/task:0", "/job:worker/task:0"
SIZE = 100_000


def connect(address):
    """`pull` waits on the worker for a tensor that the ps makes only after `feed`."""
    v1 = tf.compat.v1
    with tf.Graph().as_default():
        with tf.device(PS):
            queue = tf.queue.FIFOQueue(4, tf.float32, shapes=[()], shared_name="queue")
            kept["value"] = v1.placeholder(tf.float32, ())
            kept["feed"] = queue.enqueue(kept["value"])
            made = tf.fill([SIZE], tf.debugging.check_numerics(queue.dequeue(), "not a number"))
        with tf.device(WORKER):
            kept["pull"] = tf.reduce_max(made)
        kept["session"] = v1.Session(f"{VERBS}://{address}")


def feed(value):
    kept["session"].run(kept["feed"], {kept["value"]: value})


def pull(seconds=0):
    options = tf.compat.v1.RunOptions(timeout_in_ms=int(1000 * seconds))
    return kept["session"].run(kept["pull"], options=options)


def step_runs(client, value=7.0):
    client.run(feed, value)
    return client.run(pull) == value


@pytest.fixture(params=["shm", "tcp"])
def job(request, cluster, task):
    """The ps, the worker and a client of the ps, after one step."""
    tasks = cluster(environment={"RDMA_TRANSPORT_TRANSPORT": request.param}, ps=1, worker=1)
    client = task()
    client.run(connect, tasks.spec["ps"][0])
    assert step_runs(client)
    return tasks, client


def await_request(ps):
    eventually(lambda: ps.stats()["waiting_requests"] == 1)


def failure_of(client):
    with pytest.raises(Failed) as caught:
        client.result()
    return caught.value


def test_a_step_is_cancelled_while_its_request_waits(job):
    tasks, client = job
    client.start(pull, 5)
    await_request(tasks["ps:0"])
    [waiting] = tasks["worker:0"].stats()["pending"]
    assert (waiting["op"], waiting["peer"]) == ("recv", "ps:0")
    assert waiting["key"].startswith("/job:ps/replica:0/task:0/device:CPU:0;")
    assert failure_of(client).kind == "DeadlineExceededError"
    eventually(lambda: all(map(is_idle, tasks.values())))
    assert step_runs(client)


def test_an_error_at_the_producer_reaches_the_client(job):
    tasks, client = job
    other = tasks["worker:0"]
    other.run(connect, tasks.spec["worker"][0])
    client.start(pull)
    await_request(tasks["ps:0"])
    other.run(feed, np.nan)
    failure = failure_of(client)
    assert (failure.kind, "not a number" in failure.message) == ("InvalidArgumentError", True)
    eventually(lambda: all(map(is_idle, tasks.values())))
    assert step_runs(client)


def test_a_worker_is_killed_while_its_request_waits_and_restarts(job):
    tasks, client = job
    client.start(pull)
    await_request(tasks["ps:0"])
    tasks["worker:0"].kill()
    assert failure_of(client).kind == "UnavailableError"
    eventually(lambda: is_idle(tasks["ps:0"]))
    tasks.start("worker:0")
    client.run(connect, tasks.spec["ps"][0])
    assert step_runs(client)
    assert 0 <= tasks["worker:0"].stats()["peers"]["ps:0"]["bytes_received"] - 4 * SIZE < 1000


# ---- With no master between them, so that only the plug-in can end the wait ----


def connect_eagerly(spec):
    tf.config.experimental_connect_to_cluster(tf.train.ClusterSpec(spec), protocol=VERBS)


def receive_unsent(wrong_incarnation=False, cancel_after=None):
    """Waits here for a tensor of a step that the ps never begins."""
    from tensorflow.python.eager import cancellation

    here, there = (f"/job:{job}/replica:0/task:0/device:CPU:0" for job in ("localhost", "ps"))
    incarnation = kept["incarnation"] + wrong_incarnation

    @tf.function
    def receive():
        with tf.device(here):
            return tf.raw_ops.Recv(
                tensor_type=tf.float32,
                tensor_name="unsent",
                send_device=there,
                send_device_incarnation=incarnation,
                recv_device=here,
            )

    manager = cancellation.CancellationManager()
    function = manager.get_cancelable_function(receive.get_concrete_function())

    def cancel():
        eventually(cancel_after.exists, 60)
        manager.start_cancel()

    if cancel_after:
        threading.Thread(target=cancel).start()
    return function()


def learn_incarnation(address):
    with tf.compat.v1.Session(f"grpc://{address}", graph=tf.Graph()) as session:
        [device] = [it for it in session.list_devices() if it.name.startswith("/job:ps")]
    # The op's attribute is signed.
    kept["incarnation"] = (device.incarnation + 2**63) % 2**64 - 2**63


@pytest.fixture
def lone_receiver(cluster, task):
    tasks, client = cluster(ps=1), task(RDMA_TRANSPORT_PEER_TIMEOUT="5")
    client.run(connect_eagerly, tasks.spec)
    client.run(learn_incarnation, tasks.spec["ps"][0])
    return tasks, client


def copy_from_ps(value):
    with tf.device(PS):
        remote = tf.fill([SIZE], value)
    return remote.numpy().max()


def test_a_request_for_a_step_that_never_begins_leaves_nothing(lone_receiver, tmp_path):
    tasks, client = lone_receiver
    ps = tasks["ps:0"]
    assert client.run(copy_from_ps, 2.0) == 2
    before = ps.stats()["steps"]
    client.start(receive_unsent, cancel_after=tmp_path / "now")
    await_request(ps)
    assert ps.stats()["steps"] == before + 1
    (tmp_path / "now").touch()
    assert failure_of(client).kind == "CancelledError"
    eventually(lambda: is_idle(ps) and is_idle(client) and ps.stats()["steps"] == before)
    assert client.run(copy_from_ps, 3.0) == 3


def test_a_request_for_an_earlier_incarnation_is_refused(lone_receiver):
    _, client = lone_receiver
    client.start(receive_unsent, wrong_incarnation=True)
    failure = failure_of(client)
    assert (failure.kind, "has restarted" in failure.message) == ("AbortedError", True)


def looks_like_a_lost_ps(message):
    from tensorflow.python.distribute.coordinator import cluster_coordinator

    return cluster_coordinator._is_ps_failure(tf.errors.UnavailableError(None, None, message))


def test_a_killed_producer_fails_the_receive_and_is_linked_again(lone_receiver):
    tasks, client = lone_receiver
    client.start(receive_unsent)
    await_request(tasks["ps:0"])
    tasks["ps:0"].kill()
    failure = failure_of(client)
    assert (failure.kind, "the peer was lost" in failure.message) == ("UnavailableError", True)
    assert client.run(looks_like_a_lost_ps, failure.message)
    tasks.start("ps:0")
    client.run(connect_eagerly, tasks.spec)
    assert client.run(copy_from_ps, 3.0) == 3
    assert client.stats()["peers"]["ps:0"]["bytes_received"] == 4 * SIZE


def test_a_frozen_producer_fails_the_receive_and_is_linked_again(lone_receiver):
    tasks, client = lone_receiver
    client.start(receive_unsent)
    await_request(tasks["ps:0"])
    os.kill(tasks["ps:0"].pid, signal.SIGSTOP)
    failure = failure_of(client)
    os.kill(tasks["ps:0"].pid, signal.SIGCONT)
    assert (failure.kind, "peer_timeout" in failure.message) == ("UnavailableError", True)
    eventually(lambda: is_idle(tasks["ps:0"]))
    assert client.run(copy_from_ps, 3.0) == 3
    assert client.stats()["peers"]["ps:0"]["bytes_received"] == 4 * SIZE


def fail_eagerly():
    with tf.device(PS):
        tf.debugging.check_numerics(tf.fill([2], np.nan), "not a number").numpy()


def finish_eager_ops():
    """TensorFlow's executor hears of a remote failure later, and would give it to the next op."""
    from tensorflow.python.eager import context

    try:
        context.async_wait()
    except tf.errors.InvalidArgumentError as error:
        assert "not a number" in error.message


def test_the_step_that_eager_ops_share_outlives_errors_and_updates(lone_receiver):
    tasks, client = lone_receiver
    assert client.run(copy_from_ps, 1.0) == 1
    with pytest.raises(Failed, match="not a number"):
        client.run(fail_eagerly)
    client.run(finish_eager_ops)
    assert client.run(copy_from_ps, 2.0) == 2
    client.run(connect_eagerly, tasks.spec)
    assert client.run(copy_from_ps, 3.0) == 3
    # If the failed op's result was asked for in time, the answer was a status, which has bytes too.
    assert 0 <= client.stats()["peers"]["ps:0"]["bytes_received"] - 3 * 4 * SIZE < 1000
