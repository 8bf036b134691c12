"""Two guests with two soft-RoCE cards each. One boot plays all of cards_in_guests.py."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = [pytest.mark.guest, pytest.mark.slow, pytest.mark.timeout(500)]


@pytest.fixture(scope="module")
def scene(tmp_path_factory):
    """`scene(name)` gives the cards of each end of each link, and the warnings about cards."""
    out = tmp_path_factory.mktemp("cards_in_guests")
    softroce = [sys.executable, "-m", "rdma_transport.softroce", "--timeout", "400", "--out", out]
    script = [sys.executable, Path(__file__).with_name("cards_in_guests.py")]
    subprocess.run([*softroce, "--hosts", "2", "--nics", "2", "--", *script], check=True)

    def read(name):
        one, other = (json.loads((out / f"{name}-{host}.json").read_text()) for host in (0, 1))
        warnings = [it for it in one["warnings"] + other["warnings"] if " has waited " not in it]
        return one["cards"] | other["cards"], warnings

    return read


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("no setting", ["rxe0", "rxe1"]),
        ("rails", ["rxe0"]),
        ("interface", ["rxe1"]),
        ("exclusion", ["rxe1"]),
    ],
)
def test_both_cards_are_used_unless_a_setting_says_otherwise(scene, name, expected):
    cards, warnings = scene(name)
    assert (list(cards.values()), warnings) == ([expected, expected], [])


def test_two_ranks_on_each_host_have_a_card_each_and_all_meet(scene):
    cards, warnings = scene("two ranks")
    assert (len(cards), warnings) == (12, [])
    assert (cards["worker:0 worker:2"], cards["worker:1 worker:3"]) == (["rxe0"], ["rxe1"])
    for ends, [card] in cards.items():
        assert cards[" ".join(reversed(ends.split()))] == [card]


def test_a_card_whose_cable_is_silent_is_left_out_with_a_warning(scene):
    cards, warnings = scene("silent cable")
    assert list(cards.values()) == [["rxe0"], ["rxe0"]]
    assert ["through rxe0:1, and leaves out rxe1:1" in it for it in warnings] == [True, True]
