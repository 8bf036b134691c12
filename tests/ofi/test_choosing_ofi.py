"""When `auto` takes ofi, and what is said when it cannot. The EFA cards are invented."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

import rdma_transport as rt
from rdma_transport._cluster import ofi, topology
from rdma_transport._settings import read_settings
from support import libfabric, loopback_cluster

pytestmark = [pytest.mark.ofi, pytest.mark.slow]


def invent_cards(root, **drivers):
    for name, driver in drivers.items():
        card = root / "sys/class/infiniband" / name
        (card / "device").mkdir(parents=True)
        (root / "sys/bus/pci/drivers" / driver).mkdir(parents=True, exist_ok=True)
        (card / "device/driver").symlink_to(f"../../../../bus/pci/drivers/{driver}")
        (card / "ports/1").mkdir(parents=True)
        (card / "ports/1/rate").write_text("100 Gb/sec (4X EDR)\n")


def link(root, **settings):
    command = [sys.executable, Path(__file__).with_name("two_members.py"), root]
    return json.loads(subprocess.check_output([*command, json.dumps(settings)]))


def test_efa_cards_are_known_by_their_driver(tmp_path, monkeypatch):
    invent_cards(tmp_path, rdmap16s27="efa", efa_0="efa", mlx5_0="mlx5_core")
    monkeypatch.setattr(topology, "ROOT", tmp_path)
    assert ofi.efa_devices() == ["efa_0", "rdmap16s27"]


def test_tcp_takes_the_handshakes_address_where_it_lists_none(monkeypatch):
    """These are the answers of libfabric 2.6 on a host with loopback alone."""
    listed = {
        "": [ofi.Port("tcp", 0, "tcp", "", None)],
        "127.0.0.1": [ofi.Port("tcp", 4, "lo", "127.0.0.1", None)],
    }
    monkeypatch.setattr(ofi, "_list_ports", lambda _, host="": listed[host])
    settings = read_settings({"ofi_provider": "tcp"})
    assert ofi.usable_ports(settings, "127.0.0.1") == listed["127.0.0.1"]


@pytest.mark.parametrize("trait", ["", "no-write", "old-kernel"])
def test_auto_takes_efa_without_a_word(as_efa, monkeypatch, tmp_path, trait):
    monkeypatch.setenv("STRICT_EFA", trait)
    invent_cards(tmp_path, efa_0="efa")
    outcome = link(tmp_path)
    assert outcome["peer"]["transport"] == "ofi"
    copied = outcome["peer"]["bytes_staged"] > 10 << 20
    assert copied == (trait != "")
    # An old kernel lets only the library's own memory be registered, and that is said.
    assert bool(outcome["warnings"]) == (trait == "old-kernel")


@pytest.mark.parametrize("trait", ["two-cards", "two-cards no-write"])
def test_two_efa_cards_are_bonded(as_efa, monkeypatch, tmp_path, trait):
    monkeypatch.setenv("STRICT_EFA", trait)
    invent_cards(tmp_path, efa_0="efa", efa_1="efa")
    outcome = link(tmp_path)
    rails = {rail["device"]: rail["bytes_sent"] for rail in outcome["peer"]["lanes"]}
    assert sorted(rails) == ["efa_0-rdm", "efa_1-rdm"]
    assert sum(rails.values()) >= 20 << 20
    assert "no-write" in trait or min(rails.values()) > 0
    assert outcome["warnings"] == []


def test_without_an_efa_card_auto_never_loads_libfabric(as_efa, tmp_path):
    outcome = link(tmp_path)
    assert (outcome["peer"]["transport"], outcome["loaded"]) == ("tcp", False)


def test_a_path_that_passes_nothing_falls_back_with_its_cause(as_efa, monkeypatch, tmp_path):
    monkeypatch.setenv("STRICT_EFA", "blocked")
    invent_cards(tmp_path, efa_0="efa")
    outcome = link(tmp_path, peer_timeout=12)
    assert outcome["peer"]["transport"] == "tcp"
    assert 1 <= len(outcome["warnings"]) <= 2
    for warning in outcome["warnings"]:
        assert "slower than ofi" in warning
        assert "datagram from efa_0 (efa) had no answer" in warning
        assert "security group" in warning


def test_a_libfabric_that_lacks_the_card_falls_back_with_its_cause(tmp_path):
    invent_cards(tmp_path, efa_0="efa")
    outcome = link(tmp_path, ofi_provider="efa")
    assert outcome["peer"]["transport"] == "tcp"
    assert 1 <= len(outcome["warnings"]) <= 2
    assert "the kernel has efa_0, but libfabric" in outcome["warnings"][0]


@pytest.mark.parametrize(
    ("provider", "complaint"),
    [
        ("efa", "this host has no EFA device"),
        ("EFA", "this host has no EFA device"),
        ("shm", "the provider must work between hosts"),
        ("tpc", "no device for the provider 'tpc'"),
    ],
)
def test_insisting_on_an_unusable_provider_is_refused_at_once(provider, complaint):
    with pytest.raises(rt.ConfigError, match=f"transport ofi cannot be had: .*{complaint}"):
        rt.Endpoint(loopback_cluster(), rank=0, transport="ofi", ofi_provider=provider)


def doctor():
    command = [sys.executable, "-m", "rdma_transport.doctor", "--json"]
    report = json.loads(subprocess.run(command, capture_output=True).stdout)
    return {finding["check"]: finding for finding in report["members"][0]["findings"]}


def test_the_doctor_lists_the_devices_and_tries_one(monkeypatch):
    assert "ofi" not in doctor()
    monkeypatch.setenv("RDMA_TRANSPORT_TRANSPORT", "ofi")
    findings = doctor()
    assert findings["ofi"]["facts"]["provider"] == libfabric.route()[0]
    assert (findings["ofi"]["status"], findings["trial"]["status"]) == ("ok", "ok")


def test_the_doctor_gives_the_fix_for_a_blocked_path(as_efa, monkeypatch):
    monkeypatch.setenv("RDMA_TRANSPORT_TRANSPORT", "ofi")
    monkeypatch.setenv("RDMA_TRANSPORT_PEER_TIMEOUT", "12")
    monkeypatch.setenv("STRICT_EFA", "blocked")
    trial = doctor()["trial"]
    assert trial["status"] == "problem"
    assert trial["fix"].startswith("let the security group")


def test_the_doctor_gives_the_fix_for_a_misspelt_provider(monkeypatch):
    monkeypatch.setenv("RDMA_TRANSPORT_TRANSPORT", "ofi")
    monkeypatch.setenv(libfabric.VARIABLE, "tpc")
    finding = doctor()["ofi"]
    assert finding["status"] == "problem"
    assert finding["fix"].startswith(f"correct or unset {libfabric.VARIABLE}")
