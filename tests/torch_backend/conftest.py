import contextlib
import functools

import forking
import pytest

from support import Remote
from support.namespaces import Site


def _run(server, name, size, *arguments, statuses=None):
    server.say((name, size, arguments))
    found, failures = server.hear(forking.LONGEST_RUN + 60)
    assert found == (statuses or [0] * size), failures


@pytest.fixture(scope="session")
def ranks():
    """`ranks("module.function", size, *arguments)` runs it on each rank of a new "rdma" group."""
    with contextlib.closing(Remote(forking.serve)) as server:
        yield functools.partial(_run, server)


@pytest.fixture(scope="module")
def ranks_beside_gloo(tmp_path_factory):
    """The same, on a host with loopback alone."""
    with Site(tmp_path_factory.mktemp("site")) as site:
        host = site.host("node1")
        host.resolve("node1", "127.0.0.1")
        environment = {"GLOO_SOCKET_IFNAME": "lo", "HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1"}
        yield functools.partial(_run, host.call(forking.serve, environment=environment))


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
