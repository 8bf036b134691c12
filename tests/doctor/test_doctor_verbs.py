"""What the doctor says of RDMA devices: made-up ones, and then the one that is there."""

import ipaddress
import resource
import socket

import pytest
from consulting import consult, finding_of, problems_of

from rdma_transport._cluster import ofi, rdma
from rdma_transport._settings import read_settings
from rdma_transport.doctor import _trial, _verbs
from rdma_transport.doctor._finding import Finding


def port(address="::ffff:192.0.2.1", index=3, roce=2, mtu=4096, problem="", device="mlx5_0"):
    gid, interface = ipaddress.IPv6Address(address).packed, socket.if_nametoindex("lo")
    return rdma.Port(gid, roce, device, 1, index, mtu, interface if roce else 0, problem)


@pytest.fixture
def examine(monkeypatch, tmp_path):
    """The findings, by check, on a host with those ports."""

    def examine(ports, *, memlock=resource.RLIM_INFINITY, devices=("mlx5_0",), **settings):
        for device in devices:
            (tmp_path / device).mkdir(exist_ok=True)
        monkeypatch.setattr(rdma, "SYSFS", tmp_path)
        monkeypatch.setattr(rdma, "list_ports", lambda: ports)
        monkeypatch.setattr(resource, "getrlimit", lambda _: (memlock, memlock))
        monkeypatch.setattr(_verbs, "_may_lock_any_amount", lambda: False)
        monkeypatch.setattr(_trial, "check", lambda *_: Finding("trial", "ok", ""))
        return {it.check: it for it in _verbs.examine(read_settings(settings, {}))}

    return examine


def test_every_port_is_listed_and_the_routable_one_is_preferred(examine):
    down = port(problem="the port is not active", device="mlx5_1")
    findings = examine([port("fe80::1", 0, roce=1), port("fe80::1", 1), port(), down])
    assert findings["verbs"].summary.splitlines() == [
        "mlx5_0 port 1 GID 0 (fe80::1, RoCE v1) on lo, MTU 4096",
        "mlx5_0 port 1 GID 1 (fe80::1, RoCE v2) on lo, MTU 4096",
        "mlx5_0 port 1 GID 3 (192.0.2.1, RoCE v2) on lo, MTU 4096, preferred",
        "mlx5_1 port 1: the port is not active",
    ]
    assert {finding.status for finding in findings.values()} == {"ok"}


def test_a_card_that_is_down_is_named_among_the_cards(examine):
    finding = examine([port(), port(problem="the port is not active", device="mlx5_1")])["cards"]
    assert finding.status == "ok"
    assert finding.summary.splitlines()[-1] == "mlx5_1:1: left out, since the port is not active"


@pytest.mark.parametrize("efa", [[], ["efa_0"]])
@pytest.mark.parametrize("transport", ["ofi", "tcp", "shm"])
def test_no_advice_is_given_for_verbs_if_another_transport_is_set(
    examine, monkeypatch, transport, efa
):
    monkeypatch.setattr(ofi, "efa_devices", lambda: efa)
    finding = examine([], devices=efa, transport=transport)["verbs"]
    summary = f"not used, since the transport setting insists on {transport}"
    assert (finding.status, finding.summary, finding.fix) == ("note", summary, "")


def test_an_efa_device_is_left_to_ofi(examine, monkeypatch):
    monkeypatch.setattr(ofi, "efa_devices", lambda: ["efa_0"])
    finding = examine([], devices=["efa_0"])["verbs"]
    assert (finding.summary, finding.fix) == ("no port for verbs; EFA devices go by ofi", "")


def test_under_ofi_memlock_matters_and_the_choice_of_verbs_is_not_shown(examine):
    findings = examine([port(), port(device="mlx5_1")], memlock=8 << 20, transport="ofi")
    assert {check: it.status for check, it in findings.items()} == {
        "verbs": "ok",
        "memlock": "problem",
    }


def test_infiniband_needs_neither_an_address_nor_jumbo_frames(examine):
    findings = examine([port("fe80::1", 0, roce=0, mtu=2048)])
    assert set(findings) == {"verbs", "trial", "memlock"}


def test_a_gid_that_cannot_be_routed_and_a_small_mtu_are_noted(examine):
    findings = examine([port("fe80::1", 0, mtu=1024)])
    assert "give lo an IP address" in findings["gid"].fix
    assert "1024" in findings["mtu"].summary
    assert "4200 or more on lo" in findings["mtu"].fix


@pytest.mark.parametrize(
    ("ports", "settings", "fix"),
    [
        ([], {}, "ibverbs-providers"),
        ([port(problem="the port is not active")], {}, "check the cable"),
        ([port(problem="the port has no address")], {}, "an IP address"),
        ([port(problem="it cannot be opened")], {}, "/dev/infiniband/uverbs"),
        ([port(problem="iWARP needs rdma_cm")], {}, "RDMA_TRANSPORT_TRANSPORT=tcp"),
        ([port()], {"verbs_device": "mlx4_0"}, "unset RDMA_DEVICE"),
        ([], {"transport": "verbs", "devices": ()}, "load the card's driver"),
    ],
)
def test_a_device_that_cannot_be_used_is_a_problem_with_its_own_fix(examine, ports, settings, fix):
    finding = examine(ports, **settings)["verbs"]
    assert finding.status == "problem"
    assert fix in finding.fix


def test_nothing_about_verbs_is_a_problem_where_it_is_not_wanted_or_not_there(examine):
    absent = examine([], devices=(), memlock=64 << 10)
    unwanted = examine([port(problem="the port is not active")], memlock=64 << 10, transport="tcp")
    for findings in (absent, unwanted):
        assert (findings["verbs"].status, findings["memlock"].status) == ("note", "ok")


def test_a_small_memlock_limit_is_a_problem(examine):
    finding = examine([port()], memlock=8 << 20)["memlock"]
    assert (finding.status, finding.facts) == ("problem", {"bytes": 8 << 20})
    assert "ulimit -l unlimited" in finding.fix
    assert examine([port()], memlock=64 << 30)["memlock"].status == "ok"


@pytest.mark.verbs
def test_the_device_that_is_there_is_described_as_sysfs_has_it_and_carries_a_tensor(capsys):
    report = consult(capsys)
    best = finding_of(report, "verbs")["facts"]["preferred"]
    entry = rdma.SYSFS / f"{best['device']}/ports/{best['port']}/gids/{best['gid_index']}"
    gid = ipaddress.IPv6Address(entry.read_text().strip())
    assert best["gid"] == str(gid.ipv4_mapped or gid)
    assert best["mtu"] in (256, 512, 1024, 2048, 4096)
    assert finding_of(report, "trial")["status"] == "ok"
    assert {problem["check"] for problem in problems_of(report)} <= {"memlock"}


@pytest.mark.verbs
def test_a_setting_that_the_device_refuses_fails_the_trial(capsys, monkeypatch):
    monkeypatch.setenv("RDMA_PKEY", "60000")
    finding = finding_of(consult(capsys), "trial")
    assert finding["status"] == "problem"
    assert "partition table" in finding["summary"]
    assert "RDMA_PKEY" in finding["fix"]
