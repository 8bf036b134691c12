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
def site(tmp_path):
    with Site(tmp_path) as made:
        yield made


@pytest.fixture
def node(site):
    """torch's store and Gloo listen on every interface, so they get a host with loopback alone."""
    host = site.host("node1")
    host.resolve("node1", "127.0.0.1")
    return host
