import json
import os
import sys
from pathlib import Path

import pytest

from support.namespaces import output_of

pytestmark = [pytest.mark.framework, pytest.mark.slow, pytest.mark.timeout(900)]

RANKS = os.environ.get("TORCH_SUITE_RANKS", "2")
# In torch 2.13.0. Fewer would mean that the suite is no longer being found.
CASES_FOR_TWO_RANKS = 96


def test_every_case_of_pytorchs_own_that_applies_on_cpu(node, tmp_path):
    runner, report = Path(__file__).with_name("pytorch_suite.py"), tmp_path / "report.json"
    environment = {"TMPDIR": str(tmp_path), "GLOO_SOCKET_IFNAME": "lo"}
    process = node.start(sys.executable, runner, RANKS, report, environment=environment)
    status, printed = output_of(process, 880)
    assert status == 0, printed

    outcomes = json.loads(report.read_text())
    others = [f"{name} {kind}: {why}" for name, (kind, why) in outcomes.items() if kind != "passed"]
    assert not others, "\n".join(others)
    assert len(outcomes) >= CASES_FOR_TWO_RANKS
