"""The strict wrapper catches what soft-RoCE lets pass, and as_on_a_real_card.py applies it."""

import json
import subprocess
import sys

import as_on_a_real_card
import pytest
import strict_card

from rdma_transport._cluster.rails import AMPLE_MEMLOCK
from rdma_transport._core import lockable_bytes

pytestmark = [pytest.mark.guest, pytest.mark.slow, pytest.mark.timeout(700)]
# Of both ends of a link.
QUEUE_PAIRS = 2 if lockable_bytes() < AMPLE_MEMLOCK else 4

OFFENCES = {
    "never_signalling": ["the send queue of 8 is full"],
    "never_polling": ["the send queue of 8 is full"],
    "asking_to_inline_much": [],
    "inlining_more_than_granted": ["40 bytes are too many to inline"],
    "asking_to_gather_much": ["a queue pair has more gather entries than max_sge"],
    "gathering_more_than_granted": ["a send has 2 gather entries"],
    "deep_queue_pair": ["a queue pair is deeper than max_qp_wr"],
    "deep_completion_queue": ["a completion queue of 1000 is over max_cqe"],
    "overrunning": [
        "a completion queue of 2 serves 8 slots",
        "a completion queue of 2 serves 16 slots",
        "a completion queue of 2 overran",
    ],
    "polling_after_teardown": [],
    "large_message": ["a message of 131072 bytes is over max_msg_sz"],
    "trusting_a_failed_opcode": [],
    "growing_the_completion_queue_much": ["a completion queue of 1000 is over max_cqe"],
    "deep_shared_queue": ["a shared receive queue is over max_srq_wr or max_srq_sge"],
    "sharing_without_asking": ["the card has no shared receive queues"],
    "overfilling_the_shared_queue": ["the shared receive queue of 8 is full"],
    "posting_a_shared_receive_twice": ["a shared receive is posted twice"],
    "overrunning_with_shared_receives": [
        "a completion queue of 8 serves 16 slots",
        "a completion queue of 8 overran",
    ],
}

# Its arguments are Python, the launcher and the offences.
SCRIPT = """
cd "$SOFTROCE_OUT"
python=$1 launcher=$2
shift 2
for offence; do
    ./offender rxe0 1 $offence >$offence.bare
    LD_PRELOAD=./strict_card.so ./offender rxe0 1 $offence >$offence.wrapped 2>$offence.report
done
# As root, whom no memlock limit holds back.
LD_PRELOAD=./strict_card.so RDMA_QUEUE_DEPTH=65536 "$python" transfer.py >deep.out 2>deep.report
LD_PRELOAD=./strict_card.so RDMA_DEVICE=rxe0 RDMA_DEVICE_PORT=1 RDMA_GID_INDEX=0 RDMA_PKEY=0 \\
    RDMA_QP_QUEUE_DEPTH=9 RDMA_TIMEOUT=20 RDMA_QP_RETRY_COUNT=5 RDMA_SL=3 RDMA_QP_MTU=512 \\
    RDMA_TRAFFIC_CLASS=104 "$python" transfer.py >variables.out 2>variables.report
launch() {
    name=$1
    shift
    (cd / && "$python" "$launcher" "$@") >$name.out 2>$name.err
    echo $? >$name.status
}
cp offender transfer.py "$TMPDIR"
chmod a+rx "$TMPDIR"/*
launch core "$python" "$TMPDIR/transfer.py"
launch offender "$TMPDIR/offender" rxe_wide 1 never_signalling
"""

# It sends more than the wrapper's largest message.
TRANSFER = """
import json, os, resource, numpy as np, rdma_transport as rt

cluster = {"worker": ["127.0.0.1:5000", "127.0.0.1:5001"]}
other = os.environ.get("OTHER_RDMA_DEVICE")
sent = np.arange(100_000)
with (
    rt.Endpoint(cluster, rank=0, transport="verbs") as a,
    rt.Endpoint(cluster, rank=1, transport="verbs", verbs_device=other) as b,
):
    a.send("w", sent)
    facts = {"intact": np.array_equal(b.recv("w"), sent)}
    facts["staged"] = b.stats()["peers"][a.name]["bytes_staged"]
facts["user"] = os.getuid()
facts["memlock"] = resource.getrlimit(resource.RLIMIT_MEMLOCK)
facts["capabilities"] = int(open("/proc/self/status").read().split("CapEff:")[1].split()[0], 16)
print(json.dumps(facts))
"""


@pytest.fixture(scope="module")
def out(tmp_path_factory):
    folder = tmp_path_factory.mktemp("strict_card")
    strict_card.build_wrapper(folder)
    strict_card.build_offender(folder)
    (folder / "transfer.py").write_text(TRANSFER)
    softroce = [sys.executable, "-m", "rdma_transport.softroce", "--guest", "--timeout", "600"]
    script = ["sh", "-c", SCRIPT, "sh", sys.executable, strict_card.HERE / "as_on_a_real_card.py"]
    subprocess.run([*softroce, "--out", folder, "--", *script, "nothing", *OFFENCES], check=True)
    return folder


def said(out, name):
    return (out / name).read_text().strip()


def test_correct_program_passes(out):
    assert said(out, "nothing.wrapped") == "passed"
    assert not strict_card.read(out / "nothing.report", "violation")


@pytest.mark.parametrize("offence", OFFENCES)
def test_offence_passes_on_soft_roce_and_is_caught_by_the_wrapper(out, offence):
    assert said(out, f"{offence}.bare") == "passed"
    assert said(out, f"{offence}.wrapped") == "caught"
    assert list(strict_card.read(out / f"{offence}.report", "violation")) == OFFENCES[offence]


def test_core_keeps_to_the_limits_that_the_card_reports(out):
    assert json.loads(said(out, "deep.out"))["intact"]
    assert not strict_card.read(out / "deep.report", "violation")
    assert strict_card.read(out / "deep.report", "sending") == {
        "depth 200, time-out 18, 7 retries": QUEUE_PAIRS
    }


def test_variables_reach_the_card(out):
    assert json.loads(said(out, "variables.out"))["intact"]
    assert set(said(out, "variables.report").splitlines()) == {
        "route: rxe0 GID 0, service level 3, traffic class 104",
        "connected: port MTU 4096, path MTU 512",
        "sending: depth 9, time-out 20, 5 retries",
    }


def test_routable_gid_is_picked_over_the_link_local_one(out):
    assert strict_card.read(out / "deep.report", "route") == {
        "rxe0 GID 1, service level 0, traffic class 0": QUEUE_PAIRS
    }


def test_launcher_runs_the_core_unprivileged_and_wrapped_between_two_mtus(out):
    assert said(out, "core.status") == "0", said(out, "core.err")
    assert json.loads(said(out, "core.out")) == {
        "intact": True,
        "staged": 0,
        "user": 65534,
        "memlock": [8 << 20, 8 << 20],
        "capabilities": 0,
    }
    assert "port MTU 1024, path MTU 1024" in said(out, "core.err")
    assert "port MTU 4096, path MTU 1024" in said(out, "core.err")


def test_launcher_fails_on_a_violation_that_the_command_hides(out):
    assert said(out, "offender.out") == "caught"
    assert said(out, "offender.status") == "1"
    assert "the send queue of 8 is full" in said(out, "offender.err")


def test_launcher_fails_if_the_wrapper_saw_nothing(tmp_path, capsys):
    (tmp_path / "report").touch()
    assert as_on_a_real_card.judge(tmp_path / "report") == 1
    assert "nothing was checked" in capsys.readouterr().err
