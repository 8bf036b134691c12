import contextlib

import forking
import pytest

from support import Remote
from support.namespaces import Site


@pytest.fixture(scope="session")
def ranks():
    """`ranks("module.function", size, *arguments)` runs it on each rank of a new "rdma" group."""
    with contextlib.closing(Remote(forking.serve)) as server:

        def run(name, size, *arguments, statuses=None):
            server.say((name, size, arguments))
            found, failures = server.hear(forking.LONGEST_RUN + 20)
            assert found == (statuses or [0] * size), failures

        yield run


@pytest.fixture
def node(tmp_path):
    """torch's store and Gloo listen on every interface, so they get a host with loopback alone."""
    with Site(tmp_path) as site:
        host = site.host("node1")
        host.resolve("node1", "127.0.0.1")
        yield host
