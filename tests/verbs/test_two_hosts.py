"""Two guests on a cable, with Ethernet MTUs 1500 and 4200. One boot plays all of two_hosts.py."""

import pytest
from two_guests import play_in_two_guests

pytestmark = [pytest.mark.guest, pytest.mark.slow, pytest.mark.timeout(700)]

PATH_MTU = 1024


@pytest.fixture(scope="module")
def scene(tmp_path_factory):
    return play_in_two_guests("two_hosts.py", tmp_path_factory, "--mtu", "1500,4200")


def fallbacks(host):
    return [warning for warning in host["warnings"] if "uses tcp" in warning]


def test_auto_picks_verbs_and_the_drivers_counter_accounts_for_the_payload(scene):
    for host in scene("plain"):
        assert (host["transport"], host["intact"], fallbacks(host)) == ("verbs", True, [])
        assert host["packets"] * PATH_MTU >= host["size"]
        assert host["tcp_segments"] < 10


def test_smaller_mtu_is_taken_both_ways(scene):
    hosts = scene("plain")
    assert [host["port_mtu"] for host in hosts] == [PATH_MTU, 4096]
    for host in hosts:
        # The next MTU up would halve the count, and the next down double it.
        assert 1 <= host["packets"] * PATH_MTU / host["size"] < 2


def test_every_path_works_between_the_two_mtus(scene):
    for host in scene("paths"):
        assert host["transport"] == "verbs"
        assert len(host["intact"]) == 16
        assert [path for path, intact in host["intact"].items() if not intact] == []


def test_tensors_arrive_intact_under_packet_loss(scene):
    for host in scene("lossy"):
        assert host["transport"] == "verbs"
        assert host["dropped"] > 20
        assert len(host["intact"]) == 26
        assert [case for case, intact in host["intact"].items() if not intact] == []


def test_auto_falls_back_where_full_sized_packets_are_dropped_and_says_why_once(scene):
    for host in scene("narrow"):
        assert host["dropped"] > 0
        assert (host["transports"], host["intact"]) == (["tcp", "tcp"], [True, True])
        [warning] = fallbacks(host)
        assert "a full-sized packet from rxe0 port 1 GID 1" in warning
        assert "RDMA_MTU" in warning


def test_lower_mtu_on_one_side_mends_such_a_path(scene):
    for host in scene("lowered"):
        assert (host["transport"], host["intact"]) == ("verbs", True)


def test_insisting_on_verbs_raises_on_both_sides_of_a_path_broken_one_way(scene):
    for host in scene("insisting"):
        assert host["error"]["class"] == "ConfigError"
        assert "on worker:1, a full-sized packet" in host["error"]["text"]


def test_cable_cut_in_mid_transfer_loses_the_peer(scene):
    sender, receiver = scene("cut")
    assert 0 < receiver["packets"] * PATH_MTU < receiver["size"]
    for host, peer in ((sender, "worker:1"), (receiver, "worker:0")):
        assert host["error"]["class"] == "PeerLostError"
        assert peer in host["error"]["text"]
        assert host["seconds"] < 3 * host["peer_timeout"]


def test_peers_link_again_once_the_cable_is_back(scene):
    for host in scene("cut"):
        assert (host["transport_afterwards"], host["intact_afterwards"]) == ("verbs", True)
