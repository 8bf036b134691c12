"""Each rule of the strict wrapper catches an offender."""

import subprocess
import sys

import as_on_efa
import ofi_programs
import pytest

from support.c_programs import attempt, run

pytestmark = [pytest.mark.ofi, pytest.mark.slow]

# The offence, the trait of the host, and the complaint.
OFFENCES = [
    ("old_api", "", "API version 1.17 emulates RDMA"),
    ("unnamed_fabric", "", "the fabric is efa-direct"),
    ("no_context_mode", "", "no device is offered"),
    ("no_local_mode", "", "no device is offered"),
    ("asking_for_long_data", "", "no device is offered"),
    ("asking_for_order", "", "no device is offered"),
    ("waiting", "", "no queue is given"),
    ("local_caps", "", "would use shared memory"),
    ("small_queue", "", "a completion queue of 23 can overrun"),
    ("no_context", "", "has no context"),
    ("one_context", "", "a context is in use twice"),
    ("touching_a_context", "", "a context was changed"),
    ("no_descriptor", "", "has no descriptor"),
    ("short_region", "", "outside its region"),
    ("wrong_access", "", "not registered for this use"),
    ("closing_a_busy_region", "", "closed while it is in use"),
    ("too_few_receives", "", "finds no receive posted"),
    ("short_receive", "", "longer than its receive"),
    ("long_send", "", "over the MTU"),
    ("long_data", "", "over 32 bits"),
    ("fencing", "", "has a fence"),
    ("weak_completion", "", "complete before it is visible"),
    ("unknown_writer", "", "was not inserted"),
    ("nothing", "no-write", "the card cannot write"),
    ("forking", "old-kernel", "a fork without fork safety"),
]


@pytest.mark.parametrize(("offence", "trait", "complaint"), OFFENCES)
def test_an_offender_is_stopped(as_efa, monkeypatch, offence, trait, complaint):
    monkeypatch.setenv("STRICT_EFA", trait)
    outcome = attempt(ofi_programs.offender(), offence)
    assert outcome.returncode != 0
    assert complaint in outcome.stdout


def test_a_lawful_user_passes_and_sees_sends_and_writes_out_of_order(as_efa):
    sends, writes = map(int, run(ofi_programs.offender(), "nothing").split())
    assert sends > 0
    assert writes > 0


def test_a_violation_fails_a_command_that_ignores_it():
    ignoring = ["sh", "-c", '"$0" long_send 2>/dev/null; true', ofi_programs.offender()]
    command = [sys.executable, as_on_efa.__file__, *ignoring]
    outcome = subprocess.run(command, capture_output=True, text=True)
    assert outcome.returncode == 1
    assert "over the MTU" in outcome.stderr
