"""A state of the tcp link that the public interface cannot reach at will."""

from pathlib import Path

import pytest

from support.c_programs import build, core_sources, run


@pytest.mark.slow
def test_a_link_that_is_full_to_the_last_byte_lets_its_thread_sleep():
    run(build("stalled_tcp", "address", Path(__file__).with_name("stalled_tcp.c"), *core_sources()))
