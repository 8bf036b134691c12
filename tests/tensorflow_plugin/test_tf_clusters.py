"""How servers find one another, and what they say when they cannot."""

import ctypes
import logging.handlers
import socket

import pytest
from tf_tasks import VERBS, Failed, in_a_task, kept, new_spec, plugin, serve, tf

from support import eventually
from support.namespaces import Site

pytestmark = [pytest.mark.framework, pytest.mark.slow, pytest.mark.timeout(600)]

SIZE = 50_000


def port_of(spec, job):
    return int(spec[job][0].rpartition(":")[2])


def there_and_back(target=None, worker=0):
    """One tensor each way, and both tasks ask at the same moment."""
    with tf.Graph().as_default():
        made = []
        tasks = ["/job:ps/task:0", f"/job:worker/task:{worker}"]
        for task in tasks:
            with tf.device(task):
                made.append(tf.random.uniform([SIZE], 1, 2))
        least = []
        for task, tensor in zip(tasks, reversed(made), strict=True):
            with tf.device(task):
                least.append(tf.reduce_min(tensor))
        with tf.compat.v1.Session(target or kept["server"].target) as session:
            return all(1 <= it < 1.01 for it in session.run(least))


def assert_went_by_link(task, peer):
    stats = task.stats()
    assert stats["tensors_by_grpc"] == 0
    assert 4 * SIZE <= stats["peers"][peer]["bytes_received"] < 4 * SIZE + 1000


def test_the_port_is_a_thousand_above_grpcs_and_a_local_cluster_stays_local(cluster, tf_host):
    tasks = cluster(ps=1, worker=1)
    assert f"127.0.0.1:{port_of(tasks.spec, 'ps') + 1000}" in tf_host.listening()
    assert tasks["worker:0"].run(there_and_back)
    assert_went_by_link(tasks["ps:0"], "worker:0")


def occupy(port):
    kept["socket"] = socket.create_server(("127.0.0.1", port))


def test_another_port_is_taken_if_that_one_is_busy_or_another_tasks(task):
    spec = new_spec(ps=1)
    spec["worker"] = [f"localhost:{port_of(spec, 'ps') + 1000}"]
    ps, worker = task(), task()
    worker.run(occupy, port_of(spec, "worker") + 1000)
    ps.run(serve, spec, "ps:0")
    worker.run(serve, spec, "worker:0")
    assert worker.run(there_and_back)
    assert_went_by_link(worker, "ps:0")


def test_a_worker_may_list_only_itself_and_the_ps(task):
    spec = new_spec(ps=1, worker=3)
    ps, worker = task(), task()
    ps.run(serve, spec, "ps:0")
    worker.run(serve, {"ps": spec["ps"], "worker": {2: spec["worker"][2]}}, "worker:2")
    assert worker.run(there_and_back, worker=2)
    assert_went_by_link(ps, "worker:2")


def move_to(holder):
    for kind in ("net", "mnt"):
        with open(f"/proc/{holder}/ns/{kind}") as namespace:
            assert ctypes.CDLL(None).setns(namespace.fileno(), 0) == 0


def test_tasks_on_two_hosts(task, tmp_path):
    spec = {"ps": ["first:2222"], "worker": ["second:2222"]}
    with Site(tmp_path) as site:
        switch, tasks = site.switch(), {}
        for number, (job, name) in enumerate({"ps": "first", "worker": "second"}.items(), 1):
            host = site.host(name)
            switch.plug(host, "eth0", f"192.0.2.{number}/24")
            host.resolve("first", "192.0.2.1")
            host.resolve("second", "192.0.2.2")
            tasks[job] = task(RDMA_TRANSPORT_TRANSPORT="tcp")
            tasks[job].run(move_to, host.pid)
            tasks[job].run(serve, spec, f"{job}:0")
        assert tasks["worker"].run(there_and_back)
        assert_went_by_link(tasks["worker"], "ps:0")
        assert host.bytes_received("eth0") > 4 * SIZE


def test_links_keep_to_the_range_of_ports_and_leave_grpc_its_own(task, tmp_path):
    spec = {"ps": ["localhost:2222"], "worker": ["localhost:2223"], "spare": ["localhost:2224"]}
    with Site(tmp_path) as site:
        host = site.host("first")
        ps, worker, spare = (task(RDMA_TRANSPORT_PORTS="2222-2226") for _ in spec)
        for it in (ps, worker, spare):
            it.run(move_to, host.pid)
        ps.run(serve, spec, "ps:0")
        worker.run(serve, spec, "worker:0")
        assert {it.rpartition(":")[2] for it in host.listening()} == {
            "2222",
            "2223",
            "2225",
            "2226",
        }
        with pytest.raises(Failed, match="no port of 2222-2226"):
            spare.run(serve, spec, "spare:0")


def keep_warnings():
    kept["log"] = logging.handlers.BufferingHandler(1000)
    kept["log"].setLevel(logging.WARNING)
    logging.getLogger("rdma_transport").addHandler(kept["log"])


def warnings_so_far():
    return [record.getMessage() for record in kept["log"].buffer]


@pytest.fixture(params=["dropped", "refused"])
def behind_a_firewall(request, task, tmp_path):
    """Starts a ps and a worker that reach each other's gRPC ports, but not their link ports."""

    def start(**variables):
        tasks = {job: task(**variables) for job in spec}
        for job, it in tasks.items():
            it.run(move_to, host.pid)
            it.run(keep_warnings)
            it.run(serve, spec, f"{job}:0")
        return host, *tasks.values()

    with Site(tmp_path) as site:
        host = site.host("first")
        # gRPC listens on every address, but the links of a loopback cluster only on 127.0.0.1.
        address = "127.0.0.2" if request.param == "refused" else "127.0.0.1"
        spec = {"ps": [f"{address}:2222"], "worker": [f"{address}:2223"]}
        if request.param == "dropped":
            host.ip("rule add pref 9 lookup local", "rule del pref 0")
            host.ip("rule add pref 1 ipproto tcp sport 3222-3223 blackhole")
        yield start


def test_where_the_link_port_is_blocked_tensors_go_by_grpc(behind_a_firewall):
    _, ps, worker = behind_a_firewall()
    for _ in range(3):
        assert worker.run(there_and_back)
    assert worker.stats()["tensors_by_grpc"] >= 3
    [warning] = worker.run(warnings_so_far)
    assert all(part in warning for part in ("ps:0 by gRPC", ":3222", "RDMA_TRANSPORT_PORTS"))
    worker.run(open_session)
    ps.kill()
    with pytest.raises(Failed) as caught:
        worker.run(pull_again)
    assert caught.value.kind == "UnavailableError"


def open_session():
    with tf.Graph().as_default():
        with tf.device("/job:ps/task:0"):
            made = tf.random.uniform([SIZE])
        with tf.device("/job:worker/task:0"):
            kept["least"] = tf.reduce_min(made)
        kept["session"] = tf.compat.v1.Session(kept["server"].target)
    pull_again()


def pull_again():
    kept["session"].run(kept["least"])


@pytest.mark.parametrize("behind_a_firewall", ["dropped"], indirect=True)
def test_a_port_that_opens_later_is_used(behind_a_firewall):
    host, _, worker = behind_a_firewall()
    worker.run(open_session)
    assert worker.stats()["peers"] == {}
    host.ip("rule del pref 1")

    def received():
        worker.run(pull_again)
        return worker.stats()["peers"].get("ps:0", {}).get("bytes_received", 0)

    eventually(lambda: received() >= 4 * SIZE, 60)


@pytest.mark.parametrize("behind_a_firewall", ["refused"], indirect=True)
def test_a_transport_that_is_insisted_on_does_not_fall_back(behind_a_firewall):
    _, _, worker = behind_a_firewall(RDMA_TRANSPORT_TRANSPORT="tcp")
    with pytest.raises(Failed) as caught:
        worker.run(there_and_back)
    assert (caught.value.kind, "has no link to" in caught.value.message) == (
        "UnavailableError",
        True,
    )


def test_a_task_on_plain_grpc_is_served_and_asked_by_grpc(task):
    spec = new_spec(ps=1, worker=1)
    ps, worker = task(), task()
    ps.run(serve, spec, "ps:0", "grpc")
    worker.run(serve, spec, "worker:0")
    assert worker.run(there_and_back)
    stats = worker.stats()
    assert stats["tensors_by_grpc"] >= 1
    assert stats["peers"] == {}


@pytest.mark.parametrize(
    ("variable", "values", "cause"),
    [
        ("RDMA_TRANSPORT_SECRET", ("one", "another"), "different secrets"),
        ("RDMA_TRANSPORT_TRANSPORT", ("shm", "tcp"), "insists on transport"),
    ],
)
def test_a_link_that_is_refused_fails_the_step(task, variable, values, cause):
    spec = new_spec(ps=1, worker=1)
    ps, worker = (task(**{variable: value}) for value in values)
    ps.run(serve, spec, "ps:0")
    worker.run(serve, spec, "worker:0")
    with pytest.raises(Failed) as caught:
        worker.run(there_and_back)
    assert (caught.value.kind, cause in caught.value.message) == ("FailedPreconditionError", True)


@pytest.mark.parametrize(
    ("variables", "cause"),
    [
        ({"RDMA_QP_SL": "16"}, "RDMA_QP_SL must be"),
        ({"RDMA_TRANSPORT_TRANSPORT": "verbs", "RDMA_DEVICE": "mlx5_9"}, "verbs cannot be had"),
    ],
)
def test_a_bad_variable_is_named_when_the_server_is_made(task, variables, cause):
    with pytest.raises(Failed) as caught:
        task(**variables).run(serve, new_spec(ps=1), "ps:0")
    assert (caught.value.kind, cause in caught.value.message) == ("InvalidArgumentError", True)


def fail_to_serve(spec):
    occupy(port_of(spec, "ps"))
    with pytest.raises(tf.errors.UnknownError, match="Could not start gRPC server"):
        serve(spec, "ps:0")
    occupy(port_of(spec, "ps") + 1000)


def test_a_server_that_cannot_start_lets_go_of_its_port(task):
    task().run(fail_to_serve, new_spec(ps=1, worker=1))


@in_a_task
def test_a_server_may_choose_its_own_port():
    server = tf.distribute.Server({"local": ["localhost:0"]}, protocol=VERBS)
    with tf.Graph().as_default(), tf.compat.v1.Session(server.target) as session:
        assert session.run(tf.constant(2) * 3) == 6
    assert plugin.stats()["peers"] == {}


def use_resolvers_target(spec):
    resolver = tf.distribute.cluster_resolver.SimpleClusterResolver(
        tf.train.ClusterSpec(spec), rpc_layer=VERBS
    )
    target = resolver.master("worker", 0)
    assert target.startswith(f"{VERBS}://")
    tf.compat.v1.Session.reset(target)
    return there_and_back(target)


def test_a_session_takes_the_target_that_a_resolver_makes(cluster, task):
    tasks = cluster(ps=1, worker=1)
    assert task().run(use_resolvers_target, tasks.spec)
    assert_went_by_link(tasks["worker:0"], "ps:0")


def copy_holding_the_gil(spec):
    tf.config.experimental_connect_to_cluster(tf.train.ClusterSpec(spec), protocol=VERBS)
    return copy_again()


def copy_again():
    with tf.device("/job:ps/task:0"):
        remote = tf.fill([SIZE], 3.0)
    return remote._copy_to_device("/job:localhost/replica:0/task:0/device:CPU:0").numpy().max()


def test_a_first_receive_that_holds_the_gil_does_not_hang(cluster, task):
    client = task()
    assert client.run(copy_holding_the_gil, cluster(ps=1).spec) == 3
    assert client.stats()["tensors_by_grpc"] == 1
    eventually(lambda: client.stats()["peers"])
    assert client.run(copy_again) == 3
    assert client.stats()["peers"]["ps:0"]["bytes_received"] == 4 * SIZE
