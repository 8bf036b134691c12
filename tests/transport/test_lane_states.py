"""States of one transport's lanes, or of a poller, that the common suite cannot reach."""

from pathlib import Path

import pytest

from support.c_programs import build, run, transport_sources

pytestmark = pytest.mark.slow


def program(*stems, wrap=()):
    sources = [Path(__file__).with_name(f"{stem}.c") for stem in stems]
    return build(stems[0], "address", *sources, *transport_sources(), wrap=wrap)


def test_a_tcp_lane_that_is_full_to_the_last_byte_lets_its_thread_sleep():
    run(program("stalled_tcp"))


def test_a_peer_whose_cookie_is_half_readable_is_not_read():
    run(program("torn_cookie", wrap=("sendmsg",)))


def test_shm_gives_no_memory_to_a_peer_that_fails_a_check():
    run(program("shm_connecting", wrap=("sendmsg", "geteuid")))


def test_idle_sources_among_many_are_armed_and_still_heard():
    run(program("many_sources"))


def test_the_mock_reorders_repeats_and_drops_by_its_seed():
    run(program("unruly_mock", "mock"))
