"""The work that a tensor takes on verbs, by count. One boot plays all of counts.py."""

import json
import subprocess
import sys

import pytest
import strict_card

pytestmark = [pytest.mark.guest, pytest.mark.slow, pytest.mark.timeout(700)]

with_and_without_out = pytest.mark.parametrize("into", ["out", "pool"])


@pytest.fixture(scope="module")
def counts(tmp_path_factory):
    out = tmp_path_factory.mktemp("counts")
    softroce = [sys.executable, "-m", "rdma_transport.softroce", "--guest", "--timeout", "600"]
    preload = f"LD_PRELOAD={strict_card.build_counter(out)}"
    script = ["env", preload, sys.executable, strict_card.HERE / "counts.py"]
    said = subprocess.check_output([*softroce, "--out", out, "--", *script], text=True)
    print(said)
    return json.loads(said)


@with_and_without_out
def test_under_a_tenth_of_resnet_50_is_staged_at_each_end(counts, into):
    facts = counts["state_dict"][into]
    assert facts["intact"]
    assert max(facts["staged"]) < 0.1


@with_and_without_out
@pytest.mark.parametrize("order", ["sender_first", "receiver_first"])
def test_an_ordinary_64_kib_array_takes_at_most_four_posts(counts, order, into):
    assert 1 <= counts["posts_for_64_kib"][f"{order} {into}"] <= 4


def test_a_large_array_is_written_before_its_last_segment_is_registered(counts):
    facts = counts["large_array"]
    assert facts["intact"]
    assert facts["registrations"] > 1
    assert facts["writes at last registration"] > 0


def test_a_large_isend_to_a_waiting_receiver_returns_with_writes_posted(counts):
    assert counts["large_array"]["writes at return"] > 0


def test_scattered_pages_are_unstaged_under_one_registration_at_each_end(counts):
    assert counts["pages"]["half"] == {"intact": True, "staged": [0, 0], "registrations": 2}


def test_a_few_pages_of_a_large_cache_are_staged_unless_it_is_registered(counts):
    unregistered = {"intact": True, "staged": [3 << 14] * 2, "registrations": 0}
    assert counts["pages"]["three"] == unregistered
    assert counts["pages"]["three, registered"] == unregistered | {"staged": [0, 0]}
