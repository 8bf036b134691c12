"""rdma_transport.ray, in one Ray instance. Each case is a function of ray_scenarios."""

import importlib.util
import subprocess
import sys

import pytest
import ray_driver

from support.namespaces import Site

pytestmark = [pytest.mark.framework, pytest.mark.slow]

TRANSPORTS = ("rdma", "rdma_zero_copy")
CASES = [
    *(("any_tensors_reach_an_actor", link, it) for link in ("shm", "tcp") for it in TRANSPORTS),
    *(("any_tensors_reach_the_driver", it) for it in TRANSPORTS),
    ("put_works_in_the_driver_and_in_actors",),
    *(("target_buffers_are_filled", it) for it in TRANSPORTS),
    ("tensors_for_a_gpu_are_allocated_tied_alike",),
    ("a_sparse_tensor_fails_its_task",),
    ("the_actors_own_cluster_is_left_alone",),
    ("the_token_is_not_shown",),
    ("the_documented_example_runs",),
    *(("a_tensor_is_freed_with_its_reference", it) for it in TRANSPORTS),
    ("snapshots_are_freed",),
    ("a_later_change_does_not_reach_readers",),
    ("zero_copy_lends_until_the_tensor_is_freed",),
    ("a_late_reader_is_told_that_the_object_is_freed",),
    ("a_frozen_source_fails_the_reader",),
    *(("abort_ends_a_fetch", linked) for linked in (True, False)),
    ("a_first_connection_to_a_frozen_source_is_given_up",),
    ("a_frozen_reader_does_not_keep_a_tensor",),
    ("a_dead_source_fails_its_readers_and_restarts",),
    ("a_dead_reader_is_forgotten_and_restarts",),
]


@pytest.fixture(scope="module")
def driver(tmp_path_factory):
    if not importlib.util.find_spec("ray"):
        pytest.skip("Ray is not installed")
    # Ray looks for a route to a public address as it starts.
    with Site(tmp_path_factory.mktemp("ray")) as site:
        host = site.host("node")
        host.resolve("node", "127.0.0.1")
        remote = host.call(ray_driver.serve)
        remote.hear(100)
        yield remote
        remote.say()
        remote.process.join(60)


@pytest.mark.parametrize("case", CASES, ids=lambda case: "-".join(map(str, case)))
def test_ray(driver, case):
    driver.say(case)
    if failure := driver.hear(100):
        pytest.fail(failure, pytrace=False)


def test_importing_without_ray_says_what_to_install():
    without_ray = "import sys; sys.modules.update(ray=None, torch=type(sys)('torch'))"
    program = f"{without_ray}; import rdma_transport.ray"
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert "pip install 'rdma_transport[ray]'" in done.stderr.splitlines()[-1]
    assert "'ray" in done.stderr.splitlines()[-1]
