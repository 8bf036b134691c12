"""TF_CONFIG as Kubeflow and people write it."""

import json

import pytest

import rdma_transport as rt
from rdma_transport._cluster import tf_config
from support import free_ports, loopback_cluster

CLUSTER = {"worker": ["b:2", "c:3"], "chief": ["a:1"], "ps": ["[::1]:5000"]}
TASK = {"type": "worker", "index": 1}
PLAIN = json.dumps({"cluster": CLUSTER, "task": TASK})


def config(cluster=CLUSTER, **task):
    return json.dumps({"cluster": cluster, "task": task})


@pytest.mark.parametrize(
    "text",
    [
        PLAIN,
        config(type="worker", index="1"),
        config(type="worker", index=" 01 "),
        config(type="worker", index=1.0),
        config(type=" Worker ", index=1),
        config(type="worker", index=1, trial="7"),
        config({**CLUSTER, "worker": {"1": "c:3", "0": "b:2"}}, **TASK),
        config({**CLUSTER, "worker": ["grpc://b:2", " C:3 "]}, **TASK),
        config({**CLUSTER, "evaluator": [], "master": None}, **TASK),
        json.dumps({"task": TASK, "environment": "cloud", "job": {"a": [1]}, "cluster": CLUSTER}),
        json.dumps(json.loads(PLAIN), indent=2).replace("\n", "\r\n") + "\r\n",
        config(type="worker", index=1, best=float("nan"), losses=[float("nan"), float("inf")]),
        PLAIN[:-1] + ', "job": {"lr": NaN, "lr": 2}, "trial": 1, "trial": 2}',
        "\ufeff" + PLAIN,
        f"'{PLAIN}'",
        f'"{PLAIN}"',
        json.dumps(PLAIN),
    ],
)
def test_every_spelling_means_the_same_cluster(text):
    layout = tf_config.read(text)
    assert layout.members.names == ("chief:0", "ps:0", "worker:0", "worker:1")
    assert (layout.members.name, layout.members.rank) == ("worker:1", 3)
    assert [str(address) for (address,) in layout.addresses] == ["a:1", "[::1]:5000", "b:2", "c:3"]
    assert layout.identity == tf_config.read(PLAIN).identity


def test_a_sparse_job_keeps_its_indices():
    layout = tf_config.read(config({"worker": {"10": "a:1", "2": "b:1"}}, type="worker", index=10))
    assert (layout.members.names, layout.members.rank) == (("worker:2", "worker:10"), 1)


@pytest.mark.parametrize("job", ["chief", "master"])
@pytest.mark.parametrize("written", ["chief", "master"])
def test_chief_and_master_stand_for_each_other(job, written):
    text = config({job: ["a:1"], "worker": ["b:1"]}, type=written)
    assert tf_config.read(text).members.name == f"{job}:0"


def test_an_evaluator_outside_the_cluster_is_alone(monkeypatch, endpoint):
    monkeypatch.setenv("TF_CONFIG", config(type="evaluator", index=0))
    assert endpoint().members == ["evaluator:0"]


def test_an_evaluator_inside_the_cluster_is_a_member():
    layout = tf_config.read(config({**CLUSTER, "evaluator": ["e:1"]}, type="evaluator"))
    assert (layout.members.rank, len(layout.members.names)) == (1, 5)


@pytest.mark.parametrize(
    "text", ["", " \n", "{}", '{"environment": "cloud"}', config({}, type="worker", index=0)]
)
def test_without_a_cluster_it_describes_nothing(text):
    assert tf_config.read(text) is None


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (str(json.loads(PLAIN)), "not JSON.*double quotes"),
        (PLAIN[:-1] + ",}", "not JSON.*near"),
        (PLAIN[:40], "not JSON"),
        pytest.param("[" * 100_000, "nested too deeply", id="deep"),
        pytest.param("1" * 5000, "too long a number", id="long"),
        ("[]", "must be a JSON object"),
        ('{"cluster": ["a:1"]}', "cluster in TF_CONFIG must be a JSON object"),
        (PLAIN.replace("cluster", "Cluster"), "'Cluster', which must be written 'cluster'"),
        (config(type="chief").replace("cluster", "clusters"), "under 'clusters', but no 'cluster'"),
        (json.dumps(CLUSTER), "addresses under 'worker', but no 'cluster'"),
        (config(type="chief").replace("cluster", "sparseCluster"), "enableDynamicWorker"),
        (PLAIN.replace('"chief"', '"worker"'), "'worker' twice"),
        (PLAIN.replace('"index"', '"index": 0, "index"'), "'index' twice"),
        (PLAIN[:-1] + ', "task": {}}', "'task' twice"),
        ('{"cluster": {"worker": {"0": "a:1", "0": "b:1"}}}', "'0' twice"),
        (config(type="worker", index=float("nan")), "index.*not nan"),
        (config(), "needs a task"),
        (config(index=0), "needs a type, one of chief, ps, worker"),
        (config(type="worker"), "needs an index: worker has 2 tasks"),
        (config(type="worker", index=2), "is worker:2, but its cluster has chief:0"),
        (config(type="wroker", index=0), "is wroker:0, but"),
        (config(type="worker", index=-1), "index.*from 0 up, not -1"),
        (config(type="worker", index=True), "index.*not True"),
        (config(type="worker", index="$INDEX"), r"index.*not '\$INDEX'"),
        (config({}, **TASK), "names task 1, but has no cluster"),
        (config({"worker": "a:1,b:1"}, **TASK), "worker in TF_CONFIG must be a list"),
        (config({"worker": ["a:1,b:1"]}, **TASK), "worker:0 in TF_CONFIG must be host:port"),
        (config({"worker": ["a:1", "b"]}, **TASK), "worker:1 in TF_CONFIG must be host:port"),
        (config({"worker": ["a:1", "::1:5000"]}, **TASK), "IPv6 address in brackets"),
        (config({"worker": ["a:1", "A:1"]}, **TASK), "both have the address a:1"),
        (config({"worker": {"1": "a:1", "01": "b:1"}}, **TASK), "appears twice"),
    ],
)
def test_what_is_malformed_or_ambiguous_names_its_cause(text, cause):
    with pytest.raises(rt.ConfigError, match=cause):
        tf_config.read(text)


@pytest.fixture
def as_the_worker(monkeypatch):
    ps, worker = ([f"127.0.0.1:{port}"] for port in free_ports(2))
    monkeypatch.setenv("TF_CONFIG", config({"worker": worker, "ps": ps}, type="worker", index=0))


def test_it_wins_over_the_launcher_that_started_its_wrapper(as_the_worker, monkeypatch, endpoint):
    monkeypatch.setenv("OMPI_COMM_WORLD_RANK", "0")
    monkeypatch.setenv("OMPI_COMM_WORLD_SIZE", "2")
    assert endpoint().name == "worker:0"


@pytest.mark.parametrize(
    ("rank", "size"), [("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"), ("RANK", "WORLD_SIZE")]
)
def test_a_cluster_of_one_under_a_launcher_of_several_is_refused(rank, size, monkeypatch, endpoint):
    monkeypatch.setenv("TF_CONFIG", config(loopback_cluster(1), type="worker"))
    monkeypatch.setenv(rank, "0")
    monkeypatch.setenv(size, "2")
    with pytest.raises(rt.ConfigError, match="rank 0 of 2: unset TF_CONFIG"):
        endpoint()
    monkeypatch.setenv(size, "1")
    assert endpoint().size == 1
    monkeypatch.setenv(size, "2")
    monkeypatch.setenv("TF_CONFIG", config(type="evaluator", index=0))
    assert endpoint().size == 1


def test_with_torchrun_too_it_is_ambiguous(as_the_worker, monkeypatch, endpoint):
    monkeypatch.setenv("TORCHELASTIC_RUN_ID", "none")
    with pytest.raises(rt.ConfigError, match="both TF_CONFIG and torchrun"):
        endpoint()


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [({"name": "ps:0"}, "contradicts name='ps:0'"), ({"jobs": {"a": 2}}, "jobs and store do not")],
)
def test_arguments_may_not_contradict_it(as_the_worker, endpoint, arguments, cause):
    with pytest.raises(rt.ConfigError, match=cause):
        endpoint(**arguments)
