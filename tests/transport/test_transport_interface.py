"""Runs each case of suite.c on every transport."""

import subprocess

import pytest
import verbs_suite

from rdma_transport._cluster import rdma
from rdma_transport._settings import read_settings
from support import libfabric
from support.c_programs import cases_in, run, transport_suite

SEEDS = 16

pytestmark = [
    pytest.mark.slow,
    pytest.mark.parametrize("case", cases_in(verbs_suite.HERE / "cases.h", "CASE")),
]


@pytest.mark.parametrize("transport", ["shm", "tcp"])
def test_on_this_host(case, transport):
    run(transport_suite("address"), case, transport)


@pytest.mark.parametrize("mock", ["mock-streams", "mock-puts", "mock-gets"])
def test_on_a_mock(case, mock):
    run(transport_suite("address"), case, mock, SEEDS)


@pytest.mark.ofi
def test_on_ofi(case):
    run(transport_suite("address", "ofi"), case, "ofi", *libfabric.route())


@pytest.fixture(scope="module")
def with_verbs(tmp_path_factory):
    return verbs_suite.program(tmp_path_factory.mktemp("transport_suite"))


@pytest.mark.verbs
def test_on_verbs(case, with_verbs):
    settings = read_settings({})
    port = rdma.by_preference(rdma.usable_ports(settings), "127.0.0.1")[0]
    names = "pkey_index queue_depth timeout retry_count service_level mtu traffic_class"
    numbers = [getattr(settings, f"verbs_{name}") or 0 for name in names.split()]
    route = map(str, [port.device, port.port, port.gid_index, *numbers])
    # In this environment, so that the strict wrapper sees it too.
    subprocess.run([with_verbs, case, "verbs", *route], check=True)
