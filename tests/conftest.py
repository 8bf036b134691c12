"""Fixtures that run one suite on every link."""

import contextlib
import functools
import itertools
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

import rdma_transport as rt
from rdma_transport._cluster import keys, rdma
from rdma_transport._settings import read_settings
from support import SLOWNESS, Pair, Remote, libfabric, loopback_cluster

TEST_TIME = 120


def _use_another_home(config):
    """It shows all that the real one has, but takes the key file in its place."""
    real = Path(os.path.expanduser("~"))
    home = tempfile.TemporaryDirectory(prefix="home-")
    config.add_cleanup(home.cleanup)
    with contextlib.suppress(OSError):
        for path in real.iterdir():
            if not path.name.startswith(keys.HOME_FILE):
                Path(home.name, path.name).symlink_to(path)
    os.environ.setdefault("XDG_CACHE_HOME", str(real / ".cache"))
    os.environ["HOME"] = home.name


def pytest_configure(config):
    _use_another_home(config)
    os.environ.update(libfabric.tuning(libfabric.PROVIDER))
    # A shell starts a background job with Ctrl-C ignored, which the tests' children inherit.
    signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_addoption(parser):
    parser.addoption("--no-skips", action="store_true", help="count a skipped test as a failure")


@functools.cache
def _why_no_verbs():
    try:
        rdma.usable_ports(read_settings({}))
    except rt.ConfigError as error:
        return str(error)
    return None


@functools.cache
def _why_no_guest():
    command = [sys.executable, "-m", "rdma_transport.softroce", "--guest", "--check"]
    check = subprocess.run(command, capture_output=True, text=True)
    return check.stdout + check.stderr if check.returncode else None


def pytest_collection_modifyitems(items):
    for item in items:
        if not item.get_closest_marker("timeout"):
            item.add_marker(pytest.mark.timeout(TEST_TIME * SLOWNESS))


def pytest_runtest_setup(item):
    needs = {"verbs": _why_no_verbs, "ofi": libfabric.why_not, "guest": _why_no_guest}
    for marker, why_not in needs.items():
        if item.get_closest_marker(marker) and why_not():
            pytest.skip(why_not())


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.skipped and item.config.getoption("--no-skips"):
        report.outcome = "failed"
        report.longrepr = f"skipped, which --no-skips forbids: {report.longrepr}"
    return report


@pytest.fixture(autouse=True)
def _provider_under_test(request, monkeypatch):
    if request.node.get_closest_marker("ofi"):
        monkeypatch.setenv(libfabric.VARIABLE, libfabric.PROVIDER)


@pytest.fixture(
    params=[
        *("shm", "tcp"),
        pytest.param("verbs", marks=pytest.mark.verbs),
        pytest.param("ofi", marks=pytest.mark.ofi),
    ]
)
def link(request):
    return request.param


@pytest.fixture
def endpoint():
    """Makes endpoints that are closed after the test."""
    # verbs/as_on_a_real_card.py names a device with another MTU. Other processes use RDMA_DEVICE.
    other = os.environ.get("OTHER_RDMA_DEVICE")
    devices = itertools.cycle([{"verbs_device": other} if other else {}, {}])
    with contextlib.ExitStack() as endpoints:

        def make(*arguments, **settings):
            patient = {"timeout": 20 * SLOWNESS, "peer_timeout": 30 * SLOWNESS}
            made = rt.Endpoint(*arguments, **{**patient, **next(devices), **settings})
            endpoints.callback(made.close, 0)
            return made

        yield make


@pytest.fixture
def members(endpoint, link):
    """`members(3, **settings)` makes worker:0 to worker:2. They are not linked yet."""

    def make(size=2, **settings):
        cluster = loopback_cluster(size)
        return [endpoint(cluster, rank=rank, transport=link, **settings) for rank in range(size)]

    return make


@pytest.fixture
def pair(members, link):
    """worker:0 and worker:1, already linked."""
    a, b = members()
    a.send("link", 0)
    b.recv("link")
    assert b.stats()["peers"][a.name]["transport"] == link
    return Pair(a, b, link)


@pytest.fixture
def remote():
    """Starts processes that are killed after the test."""
    with contextlib.ExitStack() as processes:
        yield lambda *call: processes.enter_context(contextlib.closing(Remote(*call)))
