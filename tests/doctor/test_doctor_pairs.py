"""The doctor under a launcher, whose variables the tests set for processes on loopback."""

import itertools
import json
import re
import secrets
from concurrent.futures import ThreadPoolExecutor

import pytest
from consulting import checked, finding_of, findings_of, launch, tf_configs

from rdma_transport.doctor import _cluster, _pairs
from rdma_transport.doctor._finding import Finding
from support import free_ports, loopback_cluster


@pytest.mark.parametrize("size", [1, 2, 3, 8, 13])
def test_each_pair_meets_once_and_nobody_waits_in_a_circle(size):
    queues = [list(_pairs.partners(rank, size)) for rank in range(size)]
    met = []
    while ready := [
        (rank, queue[0])
        for rank, queue in enumerate(queues)
        if queue and rank < queue[0] and queues[queue[0]][0] == rank
    ]:
        met += ready
        for rank in itertools.chain(*ready):
            queues[rank].pop(0)
    assert sorted(met) == list(itertools.combinations(range(size), 2))


def test_the_roll_call_names_the_member_that_alone_has_verify(endpoint):
    cluster = loopback_cluster()
    ends = [endpoint(cluster, rank=rank) for rank in range(2)]

    def call(me):
        return _pairs.call_the_roll(me, [1 - me.rank], 20, verifies=me.rank == 1)[1 - me.rank]

    with ThreadPoolExecutor(2) as pool:
        for why in pool.map(call, ends):
            assert "the options differ: worker:1 has --verify, and worker:0 does not" in why


def report_at_rank_0(results):
    (status, output), *others = results
    assert others == [(0, "")] * len(others)
    return checked(json.loads(output), status)


def assert_measured(report, link):
    names = [member["name"] for member in report["members"]]
    expected = [[*pair] for pair in itertools.combinations(names, 2)]
    assert [pair["members"] for pair in report["pairs"]] == expected
    for pair in report["pairs"]:
        assert (pair["status"], pair["link"]) == ("ok", link)
        assert pair["latency_seconds"] > 0
        assert pair["bytes_per_second"] > 0


@pytest.mark.slow
def test_every_pair_is_measured_over_its_link(link):
    size = 3
    addresses = loopback_cluster(size)["worker"]
    cluster = {"ps": addresses[:1], "worker": addresses[1:]}
    report = report_at_rank_0(launch(tf_configs(cluster, RDMA_TRANSPORT_TRANSPORT=link), "--json"))
    assert [member["name"] for member in report["members"]] == ["ps:0", "worker:0", "worker:1"]
    assert finding_of(report, "launcher", 1)["summary"] == f"TF_CONFIG, rank 1 of {size}"
    assert_measured(report, link)


def open_mpi(size):
    job = {"PMIX_NAMESPACE": secrets.token_hex(8), "OMPI_COMM_WORLD_LOCAL_SIZE": str(size)}
    job["OMPI_COMM_WORLD_SIZE"] = str(size)
    return [job | {"OMPI_COMM_WORLD_RANK": str(rank)} for rank in range(size)]


@pytest.mark.slow
def test_the_text_gives_each_pairs_figures_and_repeats_nothing():
    (_, text), other = launch(open_mpi(2))
    assert other == (0, "")
    assert re.search(r"ok +worker:0 - worker:1 +shm +[\d.]+ us +[\d.]+ GB/s", text)
    assert "Open MPI, rank 1 of 2" in text
    assert text.count(" network ") == 1


@pytest.mark.slow
@pytest.mark.framework
def test_it_checks_in_through_torchs_store():
    job = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_ports(1)[0]), "WORLD_SIZE": "2"}
    report = report_at_rank_0(launch([job | {"RANK": rank} for rank in "01"], "--json"))
    assert finding_of(report, "launcher")["facts"]["name"] == "RANK and WORLD_SIZE"
    assert_measured(report, "shm")


@pytest.mark.slow
def test_an_absent_member_is_named_and_the_rest_are_still_measured():
    cluster = loopback_cluster(3)
    first, _, last = tf_configs(cluster)
    report = report_at_rank_0(launch([first, last], "--json", "--timeout", "4"))
    assert [pair["status"] for pair in report["pairs"]] == ["problem", "ok", "problem"]
    assert f"{cluster['worker'][1]}: nothing listens there" in report["pairs"][0]["error"]
    assert "no answer in 4 s" in finding_of(report, "report", 1)["summary"]


@pytest.mark.slow
def test_a_check_in_that_fails_names_who_is_absent():
    ((status, output),) = launch(open_mpi(2)[:1], "--json", "--timeout", "0.2")
    report = checked(json.loads(output), status)
    assert "worker:1 has not checked in" in finding_of(report, "check-in")["summary"]
    assert findings_of(report, "verbs")


@pytest.mark.slow
def test_members_that_cannot_link_each_report_why():
    one, other = tf_configs(loopback_cluster())
    environments = [one | {"RDMA_TRANSPORT_SECRET": "a"}, other | {"RDMA_TRANSPORT_SECRET": "b"}]
    reports = [
        checked(json.loads(output), status)
        for status, output in launch(environments, "--json", "--timeout", "4")
    ]
    assert not any(report["healthy"] for report in reports)
    assert any("different secrets" in report["pairs"][0]["error"] for report in reports)


def test_tcp_between_two_members_that_have_rdma_is_a_problem():
    ports, insisting = (
        Finding("verbs", "ok", ""),
        Finding("settings", "ok", "", "", {"transport": 1}),
    )
    members = {"a": [ports], "b": [ports], "c": [], "d": [ports, insisting]}
    report = {
        "members": [_cluster.report_of(*it, [])["members"][0] for it in members.items()],
        "pairs": [{"members": ["a", name], "link": "tcp"} for name in "dcb"],
    }
    pairs = _cluster.judge_pairs(report, list(members))
    assert [pair["status"] for pair in pairs] == ["problem", "ok", "ok"]
    assert "RDMA_DEVICE" in pairs[0]["fix"]


def test_a_changed_tensor_ends_the_meeting_at_both_ends(members):
    a, b = members()

    def echo_wrongly():
        scope = b.scope("rdma_transport.doctor")
        scope.send("pong", ~scope.recv("ping", step=1), step=1)
        return _pairs.measure(b, {})

    with ThreadPoolExecutor(1) as thread:
        echoing = thread.submit(echo_wrongly)
        for (pair,) in (_pairs.measure(a, {}), echoing.result()):
            assert "came back changed" in pair["error"]
