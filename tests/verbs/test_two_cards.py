"""Two guests with two cards each. One boot plays all of two_cards.py."""

import json

import pytest
from two_guests import play_in_two_guests

pytestmark = [pytest.mark.guest, pytest.mark.slow, pytest.mark.timeout(700)]

PATH_MTU = 4096


@pytest.fixture(scope="module")
def scene(tmp_path_factory):
    return play_in_two_guests("two_cards.py", tmp_path_factory, "--nics", "2")


def test_the_doctor_verifies_each_card_and_both_together(scene):
    first, second = scene("verified")
    assert (first["status"], second["status"], second["output"]) == (0, 0, ""), first["output"]
    passed = [it for it in json.loads(first["output"])["paths"] if it["status"] == "ok"]
    between = {it["name"]: it for it in passed if it["hosts"] == ["guest0", "guest1"]}
    assert list(between) == ["verbs rxe0:1", "verbs rxe1:1", "verbs, 2 cards together"]
    one, other, both = between.values()
    assert [it["emulated"] for it in between.values()] == [True] * 3
    ports = [it["port_bytes_per_second"] for it in (one, other, both)]
    assert ports[0] + ports[1] == ports[2] > 0


def test_each_driver_carries_over_a_quarter_of_a_large_tensor(scene):
    sender, receiver = scene("striped")
    for crossing in receiver["crossings"]:
        assert crossing["intact"]
        assert min(crossing["packets"]) * PATH_MTU > receiver["size"] / 4
    assert sender["warnings"] == receiver["warnings"] == []


def test_stats_show_each_card(scene):
    sender, _ = scene("striped")
    assert [(it["device"], it["up"]) for it in sender["lanes"]] == [("rxe0", True), ("rxe1", True)]
    sent = [lane["bytes_sent"] / (2 * sender["size"]) for lane in sender["lanes"]]
    assert min(sent) > 0.25
    assert 1 <= sum(sent) < 1.01


def test_settings_narrow_the_cards_of_both_ends(scene):
    for host in scene("narrowed"):
        assert host["devices"] == {"rails": ["rxe0"], "interface": ["rxe1"], "exclusion": ["rxe1"]}
        assert host["warnings"] == []


def test_card_whose_cable_is_silent_is_left_out_with_a_warning(scene):
    for host in scene("silent_from_the_start"):
        [warning] = host["warnings"]
        assert host["devices"] == ["rxe0"]
        assert "through rxe0:1, and leaves out rxe1:1" in warning


def test_two_ranks_on_a_host_have_a_card_each_and_the_other_as_standby(scene):
    for host in scene("two_ranks_on_each_host"):
        assert host["before"] == [{"rxe0": 1, "rxe1": 0}, {"rxe0": 0, "rxe1": 1}]
        assert [sorted(cards.values()) for cards in host["unlike"]] == [[0, 1], [0, 1]]
        assert host["after"] == [{"rxe0": 1, "rxe1": 1}, {"rxe0": 0, "rxe1": 2}]


@pytest.mark.parametrize("name", ["cables_pulled", "paths_silenced"])
def test_losing_either_card_in_mid_transfer_costs_nothing_and_it_is_taken_back(scene, name):
    for host in scene(name):
        for outage in host["outages"]:
            assert outage["under_way"]
            assert outage["intact"]
            assert outage["states"] == [card != outage["card"] for card in (0, 1)]
            assert outage["lanes_down"] == [1, 2]


@pytest.mark.parametrize("name", ["cables_pulled", "paths_silenced"])
def test_each_loss_is_logged_once(scene, name):
    for host in scene(name):
        for outage in host["outages"]:
            [warning] = outage["warnings"]
            assert f"rxe{outage['card']} is down" in warning


def test_writes_held_back_on_a_lost_lane_do_not_reach_out(scene):
    sender, receiver = scene("held_back")
    assert receiver["intact"]
    assert sender["bytes_held"] > 4 * PATH_MTU
    assert not receiver["touched"]


def test_slow_card_takes_less(scene):
    sender, receiver = scene("throttled")
    slow, fast = receiver["packets"]
    assert receiver["intact"]
    assert slow < fast / 4
    assert sender["warnings"] == receiver["warnings"] == []


def test_closing_does_not_need_the_cable_of_the_handshake(scene):
    leaver, stayer = scene("closed_without_the_first_cable")
    assert stayer["intact"]
    assert "closed its endpoint" in stayer["error"]["text"]
    assert not leaver["outlasted_the_peer_timeout"]
    assert [it for it in leaver["warnings"] + stayer["warnings"] if "rxe0 is down" not in it] == []


def test_peer_is_lost_with_its_last_card(scene):
    for host in scene("both_cables_pulled"):
        assert host["error"]["class"] == "PeerLostError"
