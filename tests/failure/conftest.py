import contextlib

import pytest
from remote_process import Member


@pytest.fixture
def member(link):
    """`member(cluster, rank, **settings)` starts an endpoint in a process of its own."""
    with contextlib.ExitStack() as processes:

        def start(cluster, rank, **settings):
            started = Member(cluster, rank, transport=link, **settings)
            return processes.enter_context(contextlib.closing(started))

        yield start
