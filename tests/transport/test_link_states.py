"""States of a link that the public interface cannot reach at will."""

from pathlib import Path

import pytest

from support.c_programs import build, core_sources, run

pytestmark = pytest.mark.slow


def program(name):
    return build(name, "address", Path(__file__).with_name(f"{name}.c"), *core_sources())


def test_a_tcp_link_that_is_full_to_the_last_byte_lets_its_thread_sleep():
    run(program("stalled_tcp"))


def test_a_peer_whose_cookie_is_half_readable_is_not_read():
    run(program("torn_cookie"))
