"""Runs the cases of shared_queues.c in one guest, on soft-RoCE as it is and as other cards."""

import shutil
import subprocess
import sys

import pytest
import strict_card

from support import c_programs

pytestmark = [pytest.mark.guest, pytest.mark.slow, pytest.mark.timeout(900)]

SOURCE = strict_card.HERE / "shared_queues.c"
CASES = c_programs.cases_in(SOURCE, "CASE")
# A card is "bare", or the wrapper with that fault. "strict" names none.
RUNS = [
    *((case, card) for case in CASES for card in ("bare", "strict", "no_srq")),
    ("the_completion_queue_grows", "no_resize"),
    ("lanes_that_go_leak_no_slot", "late_flush"),
    ("receives_that_the_driver_loses_refuse_no_lane", "late_flush+lost_receives"),
    ("a_broken_completion_queue_is_left", "strict"),
]

SCRIPT = """
cd "$SOFTROCE_OUT"
export ASAN_OPTIONS=verify_asan_link_order=0
for run; do
    card=${run#*.} wrapper=./strict_card.so
    [ $card = bare ] && wrapper=
    STRICT_CARD_FAULTS=$card setarch -R env LD_PRELOAD=$wrapper \\
        ./shared_queues rxe0 1 ${run%.*} >$run.out 2>$run.report
    echo $? >$run.status
done
"""


@pytest.fixture(scope="module")
def out(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shared_queues")
    strict_card.build_wrapper(folder)
    sources = c_programs.transport_sources("verbs")
    program = c_programs.build("shared_queues", "address", SOURCE, *sources)
    shutil.copy(program, folder / "shared_queues")
    softroce = [sys.executable, "-m", "rdma_transport.softroce", "--guest", "--timeout", "800"]
    script = ["sh", "-c", SCRIPT, "sh", *map(".".join, RUNS)]
    subprocess.run([*softroce, "--out", folder, "--", *script], check=True)
    return folder


@pytest.mark.parametrize(("case", "card"), RUNS)
def test_case(out, case, card):
    said, report, status = (out / f"{case}.{card}.{it}" for it in ("out", "report", "status"))
    print(said.read_text())
    assert status.read_text() == "0\n", report.read_text()[-4000:]
    assert not strict_card.read(report, "violation")
