"""Which cards a process takes, on invented hosts."""

import ipaddress
import json

import invented_hosts as hosts
import pytest

from rdma_transport import _core
from rdma_transport._addresses import Address, Interface
from rdma_transport._cluster import cards, layout, local_ranks, rdma
from rdma_transport._cluster.local_ranks import LocalRank
from rdma_transport._members import Members
from rdma_transport._settings import read_settings
from rdma_transport.doctor import _verbs

RAILS = hosts.INFINIBAND_RAILS
ROCE_RAILS = [f"mlx5_{number}" for number in range(1, 9)]


@pytest.fixture
def host(tmp_path, monkeypatch):
    monkeypatch.setattr(_core, "survey_gpu", lambda _: pytest.fail("CUDA was started"))
    return hosts.Host(tmp_path, monkeypatch)


def share(host, rank=0, size=1, **settings):
    chooser = cards.Chooser(read_settings(settings, {}), LocalRank(rank, size))
    choices = chooser.choose(host.ports())
    return [it.card.name.removesuffix(":1") for it in choices if it.own and not it.group]


@pytest.mark.parametrize("gpus", [False, True])
@pytest.mark.parametrize(
    ("build", "rails"),
    [
        (hosts.roce_rails_and_a_management_card, ROCE_RAILS),
        (hosts.infiniband_rails, RAILS),
        (hosts.inner_infiniband_and_roce_rails, ROCE_RAILS),
    ],
)
def test_eight_ranks_take_a_rail_each_and_a_lone_process_all(host, build, rails, gpus):
    build(host.add_gpus() if gpus else host)
    assert [share(host, rank, 8) for rank in range(8)] == [[rail] for rail in rails]
    assert sorted(share(host)) == sorted(rails)


@pytest.mark.parametrize("gpus", [False, True])
@pytest.mark.parametrize("size", [2, 3, 4, 5, 7, 16, 24])
def test_ranks_use_every_card_and_evenly(host, size, gpus):
    hosts.infiniband_rails(host.add_gpus() if gpus else host)
    shares = [share(host, rank, size) for rank in range(size)]
    assert sorted(it for cards in shares for it in cards) == sorted(RAILS * max(size // 8, 1))
    assert max(map(len, shares)) - min(map(len, shares)) <= 1
    if gpus:
        assert [cards[0] for cards in shares] == [RAILS[rank % 8] for rank in range(size)]


@pytest.mark.parametrize("size", [2, 4, 8, 16])
@pytest.mark.parametrize("placing", ["in blocks", "round-robin"])
def test_ranks_that_are_bound_to_a_socket_share_its_cards(host, size, placing):
    hosts.infiniband_rails(host)
    taken = [[], []]
    for rank in range(size):
        node = rank % 2 if placing == "round-robin" else 2 * rank // size
        host.bind(node)
        taken[node] += share(host, rank, size)
    times = max(size // 8, 1)
    assert list(map(sorted, taken)) == [sorted(RAILS[:4] * times), sorted(RAILS[4:] * times)]


def test_a_lone_process_takes_its_own_sockets_cards_first(host):
    hosts.infiniband_rails(host).bind(1)
    assert sorted(share(host)[:4]) == sorted(RAILS[4:])


@pytest.mark.parametrize(
    ("visible", "settings", "gpu"),
    [
        ("5", {}, 5),
        ("7, 6,5", {}, 6),
        ("GPU-3abc", {}, 3),
        ("2,-1,3", {}, 2),
        ("4,5,6,7", {"cuda_device": 3}, 7),
    ],
)
def test_the_gpu_is_the_one_that_cuda_would_give(host, monkeypatch, visible, settings, gpu):
    hosts.infiniband_rails(host.add_gpus())
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert share(host, 1, 8, **settings) == [RAILS[gpu]]


def test_gpus_that_a_container_hides_are_not_counted(host):
    hosts.infiniband_rails(host.add_gpus())
    for minor in (7, 6, 5):
        (host.root / f"dev/nvidia{minor}").unlink()
    assert share(host)[0] == RAILS[3]


def test_a_process_that_may_use_no_gpu_goes_by_its_cpus(host, monkeypatch):
    hosts.infiniband_rails(host.add_gpus()).bind(1)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert share(host, 0, 8) == [RAILS[4]]


def test_gpudirect_asks_cuda_and_takes_only_the_nearest_cards(host, monkeypatch):
    hosts.infiniband_rails(host.add_gpus())
    buses = sorted(it.name for it in (host.root / "sys/bus/pci/devices").iterdir())
    monkeypatch.setattr(_core, "survey_gpu", lambda at: {"devices": 8, "bus": buses[7 - at]})
    assert share(host, gpudirect=True, cuda_device=2) == [RAILS[5]]


def test_rate_comes_before_distance(host):
    host.add_card("near", 200, 0).add_card("far", 400, 7).add_card("alike", 300, 6).bind(0)
    assert sorted(share(host)) == ["alike", "far"]


def test_a_card_is_no_faster_than_its_pcie_link(host):
    host.add_card("narrow", 400, 0, width=4).add_card("wide", 400, 1)
    assert share(host) == ["wide"]


def test_another_card_comes_before_a_cards_second_port(host):
    for number in range(4):
        host.add_card(f"mlx5_{number}", 200, number // 2, function=number % 2)
    assert share(host) == ["mlx5_0", "mlx5_2", "mlx5_1", "mlx5_3"]
    assert [share(host, rank, 2) for rank in (0, 1)] == [["mlx5_0", "mlx5_1"], ["mlx5_2", "mlx5_3"]]


def test_cards_without_a_pci_device_or_a_rate_are_equals(host):
    for number in (10, 2):
        host.add_card(f"rxe{number}", "unknown", subnet=f"10.{number}.0")
    assert sorted(share(host)) == ["rxe10", "rxe2"]
    assert [share(host, rank, 2) for rank in (0, 1)] == [["rxe2"], ["rxe10"]]


def test_an_infiniband_interface_is_found_by_its_ports_guid(host, monkeypatch):
    ports = hosts.infiniband_rails(host).ports()
    host.write("sys/class/net/ib0/address", (bytes(4) + ports[3].gid).hex(":"))
    host.write("sys/class/net/eth0/address", "02:00:00:00:00:01")
    address = ipaddress.ip_address("192.0.2.1")
    monkeypatch.setattr(rdma, "list_ports", lambda: ports)
    monkeypatch.setattr(rdma, "find_interfaces", lambda name: [Interface(name, 2, address)])
    assert rdma.usable_ports(read_settings({"interface": "ib0"}, {})) == [ports[3]]
    assert rdma.usable_ports(read_settings({"interface": "eth0"}, {})) == ports


def test_the_doctor_shows_the_choice_and_its_reasons(host, monkeypatch):
    host.add_gpus().add_card("slow", 25, 8, subnet="192.0.2").add_card("inner", 400, 9)
    for rail in range(3):
        host.add_card(f"rail{rail}", 400, rail, subnet=f"10.{rail}.0")
    monkeypatch.setattr(rdma, "list_ports", host.ports)
    monkeypatch.setenv("LOCAL_RANK", "1")
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    settings = read_settings({"verbs_device": "^rail2", "transport": "tcp"}, {})
    findings = {it.check: it for it in _verbs.examine(settings)}
    assert findings["cards"].summary.splitlines() == [
        "as rank 1 of 2 on this host, with the GPU at 0002:23:00.0:",
        "rail1:1 (RoCE, 400 Gb/s, on the GPU's PCIe switch): chosen",
        "rail0:1 (RoCE, 400 Gb/s, on NUMA node 0): spare, since it is in another rank's share",
        "inner:1 (InfiniBand, 400 Gb/s, on NUMA node 1): spare, since a link uses one fabric and "
        "RoCE leads",
        "slow:1 (RoCE, 25 Gb/s, on NUMA node 0): spare, since it is slower",
        "rail2:1: left out by the settings",
    ]
    facts = json.loads(json.dumps({check: it.facts for check, it in findings.items()}))
    assert facts["verbs"]["preferred"]["device"] == "rail1"
    assert facts["cards"]["cards"]["rail1:1"] == "chosen"


# ---- Local ranks ----

SLURM = {"SLURM_LOCALID": "1", "SLURM_STEP_TASKS_PER_NODE": "8(x2),4"}


@pytest.mark.parametrize(
    ("environment", "expected"),
    [
        ({}, (0, 1)),
        ({"LOCAL_RANK": "3", "LOCAL_WORLD_SIZE": "8", **SLURM}, (3, 8)),
        ({"OMPI_COMM_WORLD_LOCAL_RANK": "2", "OMPI_COMM_WORLD_LOCAL_SIZE": "4"}, (2, 4)),
        ({**SLURM, "SLURM_NODEID": "1"}, (1, 8)),
        ({**SLURM, "SLURM_NODEID": "2"}, (1, 4)),
        ({"LOCAL_RANK": "3"}, (3, 4)),
        ({"LOCAL_RANK": "3", "LOCAL_WORLD_SIZE": "0"}, (3, 4)),
        ({"LOCAL_RANK": "-1", "LOCAL_WORLD_SIZE": "many"}, (0, 1)),
    ],
)
def test_a_lone_member_or_a_guest_goes_by_the_launcher(environment, expected):
    assert local_ranks.find(layout.alone(), environment) == expected


@pytest.mark.parametrize("environment", [{}, {"SLURM_LOCALID": "0"}])
@pytest.mark.parametrize(
    ("names", "expected"),
    [
        (["a", "b", "a", "b", "b"], (1, 3)),
        (["a", "a", "a", "b", "a"], (0, 1)),
        (["127.0.0.1", "localhost", "::1", "127.0.0.2", "a"], (3, 4)),
    ],
)
def test_members_are_counted_by_their_addresses(names, expected, environment):
    members = Members([f"worker:{rank}" for rank in range(5)], 3)
    addresses = [[Address(name, 5000 + rank)] for rank, name in enumerate(names)]
    assert local_ranks.find(layout.Layout(members, addresses, ""), environment) == expected
