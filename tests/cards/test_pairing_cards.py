"""Which cards two members link over, on invented hosts and an invented network."""

import asyncio
import collections
import dataclasses
import ipaddress
import itertools
import random
import socket

import invented_hosts as hosts
import pytest
from invented_network import Member, Network, same_rail

from rdma_transport import _errors
from rdma_transport._cluster import links
from rdma_transport._cluster.control import Garbled, encode

RAILS = hosts.INFINIBAND_RAILS
ROCE_RAILS = [f"mlx5_{number}" for number in range(1, 9)]


@pytest.fixture
def host(tmp_path, monkeypatch):
    return hosts.Host(tmp_path, monkeypatch)


@pytest.fixture
def network(monkeypatch):
    monkeypatch.setattr(_errors, "_warned", set())
    return Network(monkeypatch)


def member(host, number, rank=0, size=1, **settings):
    return Member(f"host{number}:{rank}", host.ports(number), rank, size, **settings)


def alike(names):
    return [(name, name) for name in names]


def except_for(*dead):
    return lambda one, other: same_rail(one, other) and not one.device.startswith(dead)


@pytest.mark.parametrize(
    ("build", "rails", "lanes"),
    [
        (hosts.roce_rails_and_a_management_card, ROCE_RAILS, 2),
        (hosts.infiniband_rails, RAILS, 1),
        (hosts.inner_infiniband_and_roce_rails, ROCE_RAILS, 2),
    ],
)
def test_the_rails_are_used_and_nothing_else_is_tried(host, network, caplog, build, rails, lanes):
    build(host.add_gpus())
    network.reaches = except_for("ibp")
    for rank, rail in enumerate(rails):
        link = network.link(member(host, 1, rank, 8), member(host, 2, rank, 8))
        [(standby, _)] = link.standby
        assert (link.pairs, link.lanes, link.opened) == (alike([rail]), [lanes], {rail, standby})
        assert standby in rails
    link = network.link(member(host, 1), member(host, 2))
    assert (sorted(link.pairs), link.lanes) == (alike(sorted(rails)), [lanes] * 8)
    assert (link.opened, link.seconds, caplog.messages) == (set(rails), 0, [])


@pytest.mark.parametrize("build", [hosts.roce_rails_and_a_management_card, hosts.infiniband_rails])
def test_any_two_ranks_meet_on_isolated_rails_and_load_them_evenly(host, network, caplog, build):
    build(host)
    ones, others = ([member(host, number, rank, 8) for rank in range(8)] for number in (1, 2))
    made = [network.link(*pair) for pair in itertools.product(ones, others)]
    assert list(collections.Counter(it for link in made for it in link.pairs).values()) == [8] * 8
    assert {link.probe_times for link in made} == {0}
    assert caplog.messages == []


def test_on_one_fabric_each_rank_uses_its_own_card(host, network):
    hosts.infiniband_rails(host.add_gpus())
    network.reaches = lambda *_: True
    link = network.link(member(host, 1, 0, 8), member(host, 2, 3, 8))
    assert link.pairs == [(RAILS[0], RAILS[3])]
    assert len(link.standby) == 1


@pytest.mark.parametrize(("size", "rails", "count"), [(8, "auto", 1), (8, 1, 0), (4, "auto", 0)])
def test_only_a_link_with_one_active_card_has_a_standby(host, network, size, rails, count):
    hosts.infiniband_rails(host)
    for one, other in itertools.product(range(size), repeat=2):
        link = network.link(member(host, 1, one, size, rails=rails), member(host, 2, other, size))
        assert len(link.standby) == count


def test_a_lone_process_meets_each_rank_on_that_ranks_rail(host, network):
    server = member(hosts.roce_rails_and_a_management_card(host), 1)
    for rank, rail in enumerate(ROCE_RAILS):
        assert network.link(server, member(host, 2, rank, 8)).pairs == alike([rail])
        assert network.link(member(host, 2, rank, 8), server).pairs == alike([rail])


@pytest.mark.parametrize("limits", [(2, None), (None, 2), (2, 5)])
def test_the_smaller_rails_setting_holds(host, network, limits):
    hosts.infiniband_rails(host)
    link = network.link(member(host, 1, rails=limits[0]), member(host, 2, rails=limits[1]))
    assert (len(link.pairs), len(link.opened)) == (2, 2)


def test_a_link_has_at_most_eight_cards(host, network):
    for number in range(12):
        host.add_card(f"mlx5_{number}", 400, subnet=f"10.{number}.0")
    assert network.link(member(host, 1), member(host, 2)).lanes == [2] * 8


@pytest.mark.parametrize(("size", "count"), [(1, 8), (8, 1)])
@pytest.mark.parametrize(("inner_rate", "waits"), [(400, 0), (800, 1)])
def test_ports_that_lead_nowhere_cost_one_probe_time_once(
    host, network, inner_rate, waits, size, count
):
    hosts.inner_infiniband_and_roce_rails(host, inner_rate)
    network.reaches = except_for("ibp")
    me = member(host, 1, 0, size)
    made = [network.link(me, member(host, 2 + rank, rank % size, size)) for rank in range(6)]
    assert [link.probe_times for link in made] == [waits] + [0] * 5
    for link in made:
        assert len(link.pairs) == count
        assert set(link.pairs) <= set(alike(ROCE_RAILS))


def test_a_dead_rail_is_left_out_with_one_warning_and_taken_again_when_it_works(
    host, network, caplog
):
    me = member(hosts.roce_rails_and_a_management_card(host), 1)
    network.reaches = except_for("mlx5_3")
    made = [network.link(me, member(host, number)) for number in (2, 3, 4)]
    assert [(len(link.pairs), link.probe_times) for link in made] == [(7, 1), (7, 0), (7, 0)]
    [warning] = caplog.messages
    assert "leaves out mlx5_3:1: on host" in warning
    assert "a full-sized packet from mlx5_3 port 1 GID 3" in warning
    network.reaches = same_rail
    assert len(network.link(me, member(host, 5)).pairs) == 8
    assert not me.chooser.failed


def test_ranks_whose_rails_are_dead_take_different_spares(host, network):
    hosts.roce_rails_and_a_management_card(host)
    network.reaches = except_for("mlx5_1", "mlx5_5")
    for rank, spare in [(0, "mlx5_2"), (4, "mlx5_6")]:
        link = network.link(member(host, 1, rank, 8), member(host, 2, rank, 8))
        assert (link.pairs, link.probe_times) == (alike([spare]), 1)


@pytest.mark.parametrize("size", [1, 8])
def test_the_management_card_is_better_than_tcp(host, network, caplog, size):
    me = member(hosts.roce_rails_and_a_management_card(host), 1, 0, size)
    network.reaches = except_for(*ROCE_RAILS)
    made = [network.link(me, member(host, number, 0, size)) for number in range(2, 12)]
    assert [link.pairs for link in made] == [alike(["mlx5_0"])] * 10
    assert (max(link.probe_times for link in made), made[-1].probe_times) == (1, 0)
    assert "through mlx5_0:1, and leaves out mlx5_1:1" in caplog.text


@pytest.mark.parametrize(("roce", "expected"), [(1, ["ib"]), (2, ["roce0", "roce1"])])
def test_at_one_rate_the_fabric_with_more_cards_is_used_and_then_infiniband(
    host, network, roce, expected
):
    for number in range(roce):
        host.add_card(f"roce{number}", 400, subnet=f"10.{number}.0")
    host.add_card("ib", 400)
    assert network.link(member(host, 1), member(host, 2)).pairs == alike(expected)


def test_subnets_pair_cards_that_the_hosts_name_differently(host, network):
    hosts.roce_rails_and_a_management_card(host)
    other = member(host, 2)
    names = dict(zip(ROCE_RAILS, reversed(ROCE_RAILS), strict=True))
    other.ports = [
        dataclasses.replace(it, device=names.get(it.device, it.device)) for it in other.ports
    ]
    network.reaches = lambda one, other: one.gid[:15] == other.gid[:15]
    link = network.link(member(host, 1), other)
    assert (sorted(link.pairs), link.seconds) == (sorted(names.items()), 0)


def test_names_pair_routed_rails_though_one_host_lacks_a_card(host, network):
    for rail in range(4):
        host.add_card(f"mlx5_{rail}", 400, rail, subnet=f"10.{{host}}.{rail}")
    other = member(host, 2)
    other.ports = [port for port in other.ports if port.device != "mlx5_1"]
    link = network.link(member(host, 1), other)
    assert (link.pairs, link.seconds) == (alike(["mlx5_0", "mlx5_2", "mlx5_3"]), 0)


def test_crossed_cables_are_found_in_the_second_round(host, network):
    host.add_card("mlx5_0", 400, 0).add_card("mlx5_1", 400, 1)
    network.reaches = lambda one, other: not same_rail(one, other)
    link = network.link(member(host, 1), member(host, 2))
    assert (link.pairs, link.probe_times) == ([("mlx5_0", "mlx5_1"), ("mlx5_1", "mlx5_0")], 1)


def test_another_kind_of_address_is_tried_where_the_best_fails(host, network):
    host.add_card("mlx5_0", 400, subnet="10.0.0")
    network.reaches = lambda one, _: one.address.version == 6 and one.roce_version == 2
    assert [it.gid_index for it in network.link(member(host, 1), member(host, 2)).ports] == [1]


@pytest.mark.parametrize(("their_subnet", "index"), [(1, 0), (2, 1)])
def test_across_an_infiniband_router_the_gid_with_a_flid_is_taken(
    host, network, their_subnet, index
):
    ends = [member(host.add_card("mlx5_0", 400), 1), member(host, 2)]
    for number, (end, subnet) in enumerate(zip(ends, (1, their_subnet), strict=True), 1):
        gids = [f"fec0:0:{flid}:{subnet}::{number}" for flid in (0, 100 + number)]
        end.ports = [
            dataclasses.replace(end.ports[0], gid=ipaddress.ip_address(gid).packed, gid_index=at)
            for at, gid in enumerate(gids)
        ]
    assert [port.gid_index for port in network.link(*ends).ports] == [index]


@pytest.mark.parametrize(("room", "lanes"), [(1, [1]), (2, [1, 1]), (3, [2, 1]), (4, [2, 2])])
@pytest.mark.parametrize("short", [0, 1], ids=["caller", "answerer"])
def test_lanes_that_cannot_be_had_are_done_without(host, network, short, room, lanes):
    host.add_card("rxe0", 10, subnet="10.0.0").add_card("rxe1", 10, subnet="10.1.0")
    ends = [member(host, 1), member(host, 2)]
    ends[short].room = room
    assert network.link(*ends).lanes == lanes


@pytest.mark.parametrize(("rails", "lanes"), [("auto", [1]), (2, [1, 1])])
@pytest.mark.parametrize("lockable", [(8 << 20, 1 << 40), (1 << 40, 8 << 20)])
def test_where_locked_memory_is_scarce_a_peer_gets_one_lane(
    host, network, caplog, lockable, rails, lanes
):
    host.add_card("rxe0", 10, subnet="10.0.0").add_card("rxe1", 10, subnet="10.1.0")
    network.lockable = iter(lockable)
    link = network.link(member(host, 1, rails=rails), member(host, 2, rails=rails))
    assert (link.lanes, link.standby) == (lanes, [])
    assert ("'ulimit -l' leaves under 64 MiB" in caplog.text) == (rails == "auto")


def test_both_fall_back_if_one_cannot_make_its_bond(host, network, caplog):
    ends = [member(hosts.infiniband_rails(host), 1), member(host, 2)]
    ends[1].can_bond = False
    assert network.link(*ends).kind == "tcp"
    assert "on host2:0, no memory for a bond" in caplog.text


@pytest.mark.parametrize("seconds_for_each_route", [0, 1])
def test_tcp_is_reached_in_time_where_no_card_works(host, network, caplog, seconds_for_each_route):
    def refuse_slowly(lane):
        network.now += seconds_for_each_route

    me = member(hosts.inner_infiniband_and_roce_rails(host), 1)
    network.reaches, network.work = lambda *_: False, refuse_slowly
    link = network.link(me, member(host, 2))
    assert link.kind == "tcp"
    assert link.seconds < links.linking_time(me.settings)
    assert "uses tcp to host" in caplog.text


@pytest.mark.parametrize("seed", range(40))
def test_both_ends_agree_on_any_hosts_and_find_a_rail_that_works(host, network, seed):
    chance = random.Random(seed)
    for number in range(chance.randint(1, 12)):
        subnet = chance.choice([None, f"10.{number}.0", f"10.{{host}}.{number}"])
        host.add_card(f"mlx5_{number}", chance.choice([25, 400]), number % 8, subnet=subnet)
    names = sorted({port.device for port in host.ports()})
    network.reaches = except_for(*(it for it in names if it[-1] != "0" and chance.random() < 0.6))
    ends = [member(host, number, *chance.choice([(0, 1), (0, 4), (3, 4)])) for number in (1, 2)]
    for _ in range(3):
        link = network.link(*ends)
        assert link.kind == "verbs"
        assert all(one == other for one, other in link.pairs)
        ends.reverse()


# ---- What a peer may send ----


def answer(network, me, *messages):
    """Negotiates with a peer that sends those steps, whatever it hears."""

    async def play():
        mine, theirs = socket.socketpair()
        with theirs:
            for fields in messages:
                theirs.sendall(encode("step", problem="", **fields))
            theirs.shutdown(socket.SHUT_WR)
            return await network.negotiate(me, mine, False)

    return asyncio.run(play())


def test_a_peer_that_does_not_ask_for_rails_gets_one_plain_lane(host, network):
    me = member(hosts.roce_rails_and_a_management_card(host), 1)
    routes = [{"gid": host.ports(2)[7].gid.hex(), "roce": 2}]
    steps = [{"address": it} for it in ("00", "", "")]
    kind, lane = answer(network, me, {"routes": routes}, *steps)
    assert (kind, lane.port.device, network.lanes) == ("verbs", "mlx5_1", [lane])


ROUTE = {"gid": "00" * 16, "roce": 0, "card": "a", "rate": 1, "own": True, "failed": False}


@pytest.mark.parametrize(
    ("name", "messages"),
    [
        *(("rails", [{"routes": [ROUTE], "rails": it}]) for it in (0, -1, "2", 1.5, None)),
        *(
            (name, [{"routes": [{**ROUTE, name: value}], "rails": 8}])
            for name in ("gid", "roce", "prefix", "card", "rate", "own", "failed")
            for value in (-1, [], 2**64)
        ),
        *(
            ("lanes", [{"routes": [ROUTE], "rails": 2**63}, {"lanes": lanes}])
            for lanes in ([], [{"problem": "", "address": ""}] * 2, [1], None)
        ),
    ],
)
def test_a_malformed_step_ends_the_call_and_leaves_no_lane(host, network, name, messages):
    with pytest.raises(Garbled, match=name):
        answer(network, member(hosts.infiniband_rails(host), 1), *messages)
    assert all(lane.closed for lane in network.lanes)
