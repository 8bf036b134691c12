"""The choice of device, port and GID, on invented tables."""

import dataclasses
import ipaddress
import types

import pytest

import rdma_transport as rt
from rdma_transport import _errors
from rdma_transport._cluster import pairing, rdma
from rdma_transport._settings import read_settings


def port(address, roce=2, device="mlx5_0", number=1, index=0):
    gid = ipaddress.IPv6Address(address if ":" in address else f"::ffff:{address}").packed
    return rdma.Port(gid, roce, device, number, index, mtu=4096, interface=0, problem="")


def broken(device, problem):
    return rdma.Port(bytes(16), 0, device, 1, -1, mtu=0, interface=0, problem=problem)


def roce_card(host, device="mlx5_0", network="10.0.0"):
    """Every address comes as v1 and as v2, link-local first, and the table has a hole."""
    addresses = {0: f"fe80::{host}", 2: f"fd00::{host}", 6: f"{network}.{host}"}
    return [
        port(address, roce, device, index=start + roce - 1)
        for start, address in addresses.items()
        for roce in (1, 2)
    ]


def infiniband(host, device="mlx5_4", subnet="fe80"):
    return [port(f"{subnet}::2:c903:0:{host}", roce=0, device=device)]


def attempts(caller, answerer, hosts=("127.0.0.1", "127.0.0.1")):
    """Those made with a peer that takes one lane. test_rails.py has peers that take several."""
    mine, theirs = (
        [pairing.Offer(*it) for it in enumerate(ports)]
        for ports in map(rdma.by_preference, (caller, answerer), hosts)
    )
    pairs = pairing.possible_pairs(mine, theirs, rdma.Verbs(read_settings({}, {})).match)
    return [(it.caller.route, it.answerer.route) for [it] in pairing.PlainPlan(pairs).rounds]


def addresses(pairs):
    return [(str(first.address), str(second.address)) for first, second in pairs]


@pytest.fixture
def usable(monkeypatch):
    def choose(table, **variables):
        monkeypatch.setattr(rdma, "list_ports", lambda: table)
        return rdma.usable_ports(read_settings({}, variables))

    return choose


def test_routable_roce_v2_comes_first_and_v1_last():
    pairs = attempts(roce_card(1), roce_card(2))
    assert [(one.gid_index, other.gid_index) for one, other in pairs] == [(7, 7), (3, 3), (1, 1)]
    pairs = attempts(roce_card(1)[:3], roce_card(2)[:3])
    assert [(one.gid_index, other.gid_index) for one, other in pairs] == [(1, 1), (0, 0), (2, 2)]


def test_infiniband_comes_before_roce():
    best, _ = attempts(roce_card(1) + infiniband(1), roce_card(2) + infiniband(2))[0]
    assert str(best) == "mlx5_4 port 1 GID 0 (fe80::2:c903:0:1, InfiniBand)"


def test_roce_is_taken_where_only_one_side_has_infiniband():
    pairs = attempts(roce_card(1) + infiniband(1), roce_card(2))
    assert addresses(pairs)[0] == ("10.0.0.1", "10.0.0.2")


def test_infiniband_pairs_across_subnets():
    assert len(attempts(infiniband(1), infiniband(2, subnet="2001"))) == 1


@pytest.mark.parametrize(
    ("caller", "answerer"),
    [
        (infiniband(1), roce_card(2)),
        ([port("10.0.0.1", roce=1)], [port("10.0.0.2", roce=2)]),
        ([port("10.0.0.1")], [port("fd00::2")]),
        ([port("fe80::1")], [port("fd00::2")]),
    ],
)
def test_unlike_routes_make_no_pair(caller, answerer):
    assert attempts(caller, answerer) == []


def test_ipv6_only_peer_is_reached_over_ipv6():
    pairs = attempts(roce_card(1), roce_card(2)[:4])
    assert addresses(pairs)[0] == ("fd00::1", "fd00::2")


def test_addresses_of_the_handshake_come_first():
    caller = roce_card(1) + roce_card(1, "mlx5_1", "10.1.0")
    answerer = roce_card(2) + roce_card(2, "mlx5_1", "10.2.0")
    pairs = attempts(caller, answerer, hosts=("10.1.0.1", "10.2.0.2"))
    assert addresses(pairs)[0] == ("10.1.0.1", "10.2.0.2")


def test_rails_that_the_hosts_number_differently_are_matched_within_the_attempts():
    def rails(host, networks):
        return [port(f"10.{it}.0.{host}", device=f"mlx5_{at}") for at, it in enumerate(networks)]

    pairs = attempts(rails(1, [1, 2, 3, 4]), rails(2, [4, 3, 2, 1]))
    assert addresses(pairs)[1] == ("10.1.0.1", "10.1.0.2")


def test_ports_that_cannot_be_used_are_passed_over(usable):
    table = [broken("efa0", "no such queue pairs"), broken("mlx5_0", "down"), *infiniband(1)]
    assert usable(table) == infiniband(1)


def test_error_says_what_is_wrong_with_each_port(usable):
    with pytest.raises(rt.ConfigError, match=r"efa0 port 1: odd; mlx5_0 port 1: down"):
        usable([broken("efa0", "odd"), broken("mlx5_0", "down")])


def test_variables_narrow_the_choice(usable):
    second_port = port("10.2.0.1", device="mlx5_1", number=2, index=3)
    table = [*roce_card(1), *roce_card(1, "mlx5_1", "10.1.0"), second_port]
    assert usable(table, RDMA_DEVICE="mlx5_1") == table[6:]
    assert usable(table, RDMA_DEVICE="mlx5_1", RDMA_DEVICE_PORT="2") == [second_port]
    assert usable(table, RDMA_DEVICE="mlx5_0", RDMA_GID_INDEX="0") == [table[0]]


@pytest.mark.parametrize(
    ("text", "kept"),
    [
        ("mlx5_1", ["mlx5_1:1", "mlx5_1:2"]),
        ("mlx5_0,mlx5_1:2", ["mlx5_0:1", "mlx5_1:2"]),
        ("^mlx5_1", ["mlx5_0:1", "mlx5_10:1"]),
        ("^mlx5_7", ["mlx5_0:1", "mlx5_1:1", "mlx5_1:2", "mlx5_10:1"]),
        ("^mlx5_7,mlx5_0:2,mlx5_1", ["mlx5_0:1", "mlx5_10:1"]),
        ("^mlx5_0,mlx5_1:1", ["mlx5_1:2", "mlx5_10:1"]),
    ],
)
def test_devices_are_listed_or_excluded_by_their_whole_names(usable, text, kept):
    places = [("mlx5_0", 1), ("mlx5_1", 1), ("mlx5_1", 2), ("mlx5_10", 1)]
    table = [port("10.0.0.1", device=device, number=number) for device, number in places]
    assert [f"{it.device}:{it.port}" for it in usable(table, RDMA_DEVICE=text)] == kept


@pytest.mark.parametrize(
    ("variables", "complaint"),
    [
        ({"RDMA_DEVICE": "mlx5_0,mlx_1"}, "with device mlx_1; this host has mlx5_0"),
        ({"RDMA_DEVICE": "mlx5-0"}, r"with device mlx5-0;.*; did you mean mlx5_0\?"),
        ({"RDMA_DEVICE": "^mlx5_0"}, r"no active RDMA port with device \^mlx5_0; this host has"),
        ({"RDMA_DEVICE": "mlx5_9"}, "with device mlx5_9; this host has mlx5_0:1"),
        ({"RDMA_GID_INDEX": "4"}, r"with gid_index 4;.* GID 7 \(10.0.0.1, RoCE v2\)"),
        ({"RDMA_GID_INDEX": "three"}, "RDMA_GID_INDEX must be an integer from 0 to 255"),
        ({"RDMA_DEVICE_PORT": "0"}, "RDMA_DEVICE_PORT must be an integer from 1 to 255"),
        ({"RDMA_MTU": "1500"}, "RDMA_MTU must be one of 256, 512, 1024, 2048, 4096"),
        ({"RDMA_SL": "1", "RDMA_QP_SL": "2"}, "RDMA_SL and RDMA_QP_SL mean the same"),
    ],
)
def test_bad_variable_is_named(usable, variables, complaint):
    with pytest.raises(rt.ConfigError, match=complaint):
        usable(roce_card(1), **variables)


@pytest.mark.parametrize(
    ("text", "absent", "hint"),
    [
        ("rxe0,ib7", "ib7", ""),
        ("rxe0:2,rxe1", "rxe0:2", ""),
        ("rxe", "rxe", "; a prefix such as rxe does not match, so give each name in full"),
    ],
)
def test_absent_device_or_port_is_refused_with_each_port_once(usable, text, absent, hint):
    with pytest.raises(rt.ConfigError) as error:
        usable(roce_card(1, "rxe0") + roce_card(1, "rxe1"), RDMA_DEVICE=text)
    assert str(error.value) == (
        f"there is no RDMA port with device {absent}; this host has rxe0:1, rxe1:1{hint}"
    )


def test_port_of_a_device_that_cannot_be_opened_is_not_called_absent(usable):
    closed = dataclasses.replace(broken("mlx5_0", "it cannot be opened"), port=0)
    with pytest.raises(rt.ConfigError, match=r"no active RDMA port .* it cannot be opened"):
        usable([closed], RDMA_DEVICE="mlx5_0:1")


@pytest.mark.parametrize(
    ("text", "down"),
    [
        (None, None),
        ("^mlx5_1", None),
        ("mlx5_0", None),
        ("mlx5_0,mlx5_1", "mlx5_1 port 1: down"),
        ("mlx5_0:1,mlx5_0:2,mlx5_1", "mlx5_0 port 2: down; mlx5_1 port 1: down"),
    ],
)
def test_port_that_is_down_is_logged_once_if_it_is_named(monkeypatch, caplog, text, down):
    second_port = dataclasses.replace(broken("mlx5_0", "down"), port=2)
    table = [*roce_card(1), second_port, broken("mlx5_1", "down")]
    monkeypatch.setattr(rdma, "list_ports", lambda: table)
    monkeypatch.setattr(_errors, "_warned", set())
    for _ in range(2):
        rt.Endpoint(transport="verbs", verbs_device=text).close()
    expected = [f"verbs_device names a port that is left out: {down}"] if down else []
    assert caplog.messages == expected


def test_error_lists_the_device_that_was_asked_for_among_many(usable):
    table = [it for card in range(8) for it in roce_card(1, f"mlx5_{card}", f"10.{card}.0")]
    with pytest.raises(rt.ConfigError, match=r"mlx5_7 port 1 GID 7 .* and 32 more"):
        usable(table, RDMA_DEVICE="mlx5_7", RDMA_GID_INDEX="5")


@pytest.mark.parametrize(("address", "kept"), [("10.1.0.1", slice(10, 12)), ("9.9.9.9", slice(12))])
def test_interface_narrows_the_choice_if_it_has_rdma(usable, monkeypatch, address, kept):
    interface = types.SimpleNamespace(name="eth1", address=ipaddress.ip_address(address))
    monkeypatch.setattr(rdma, "find_interfaces", lambda _: [interface])
    table = roce_card(1) + roce_card(1, "mlx5_1", "10.1.0")
    assert usable(table, RDMA_TRANSPORT_INTERFACE="eth1") == table[kept]


def test_device_that_libibverbs_cannot_see_is_explained(usable, monkeypatch, tmp_path):
    monkeypatch.setattr(rdma, "SYSFS", tmp_path)
    with pytest.raises(rt.ConfigError, match="this host has no RDMA device"):
        usable([])
    (tmp_path / "mlx5_0").mkdir()
    with pytest.raises(rt.ConfigError, match=r"the kernel has mlx5_0.*ibverbs-providers"):
        usable([])
