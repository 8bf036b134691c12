"""A short part of the suite with verbs;ofi_rxm, in a guest, with the provider's cache on."""

import shutil
import subprocess
import sys

import ofi_programs
import pytest

from support import libfabric
from support.c_programs import ROOT, transport_suite

pytestmark = [pytest.mark.guest, pytest.mark.slow, pytest.mark.timeout(900)]

PROVIDER = "verbs;ofi_rxm"
SUITE_CASES = [
    "frames_keep_their_order",
    "two_full_lanes_both_drain",
    "puts_land_and_are_done_once",
    "a_put_to_deregistered_memory_fails_the_lane",
    "no_put_lands_after_the_receiver_has_fenced",
    "an_armed_source_is_woken_by_each_frame",
    "failure_comes_after_what_had_arrived",
    "a_forked_child_lets_go_without_harm",
]
LANE_CASES = [case for case in ofi_programs.lane_cases("verbs") if case.startswith("verbs")]
RUNS = [*(f"suite.{case}" for case in SUITE_CASES), *(f"lanes.{case}" for case in LANE_CASES)]
TRANSFERS = [
    "tests/transfers/test_other_processes.py::"
    "test_a_sender_that_wakes_after_a_time_out_does_not_touch_out",
    "tests/transfers/test_volume.py::test_sizes_around_every_limit_arrive_whole_and_no_further",
]

# Its arguments are Python, the checkout, the tests of transfers, and the runs.
SCRIPT = """
cd "$SOFTROCE_OUT"
python=$1 checkout=$2 transfers=$3
shift 3
host=$(ip -4 -o address show eth0 | sed 's|.* inet ||; s|/.*||')
for run; do
    ./${run%.*} ${run#*.} $(test ${run%.*} = suite && echo ofi) \\
        "$RDMA_TRANSPORT_OFI_PROVIDER" rxe0 $host >$run.out 2>&1
    echo $? >$run.status
done
(cd "$checkout" && "$python" -m pytest -x -p no:cacheprovider --no-skips -m ofi $transfers) \\
    >transfers.out 2>&1
echo $? >transfers.status
"""


@pytest.fixture(scope="module")
def out(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ofi_on_softroce")
    shutil.copy(transport_suite("none", "ofi"), folder / "suite")
    shutil.copy(ofi_programs.lanes("none"), folder / "lanes")
    variables = {
        **libfabric.tuning(PROVIDER),
        libfabric.VARIABLE: PROVIDER,
        "FI_MR_CACHE_MAX_COUNT": "1024",
    }
    softroce = [sys.executable, "-m", "rdma_transport.softroce", "--guest", "--timeout", "800"]
    # This process's variables are for another provider.
    unset = [f"--unset={name}" for name in libfabric.tuning("tcp")]
    env = ["env", *unset, *(f"{name}={value}" for name, value in variables.items())]
    script = ["sh", "-c", SCRIPT, "sh", sys.executable, ROOT, " ".join(TRANSFERS), *RUNS]
    subprocess.run([*softroce, "--out", folder, "--", *env, *script], check=True)
    return folder


@pytest.mark.parametrize("run", [*RUNS, "transfers"])
def test_in_the_guest(out, run):
    assert (out / f"{run}.status").read_text() == "0\n", (out / f"{run}.out").read_text()[-6000:]
