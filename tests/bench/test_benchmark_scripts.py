"""The scripts in benchmarks/, with the contenders that need no installing."""

import importlib
import json
import subprocess
import sys
from pathlib import Path

import pytest

from rdma_transport.bench import _workloads
from rdma_transport.bench._results import Result
from support.namespaces import why_no_namespaces

SCRIPTS = Path(__file__).resolve().parents[2] / "benchmarks"


@pytest.fixture
def script(tmp_path):
    if why_no_namespaces():
        pytest.skip(why_no_namespaces())

    def run(name, arguments):
        briefly = ["--repeats=1", "--seconds=0.01", f"--json={tmp_path}/out.json"]
        command = [sys.executable, SCRIPTS / name, *arguments.split(), *briefly]
        outcome = subprocess.run(command, capture_output=True, text=True)
        assert outcome.returncode == 0, outcome.stderr
        return json.loads((tmp_path / "out.json").read_text())

    return run


def test_a_ratio_is_against_the_best_rival_and_repeat_by_repeat(monkeypatch):
    monkeypatch.syspath_prepend(SCRIPTS)
    scores = importlib.import_module("harness.scores")
    times = {"ours": [1, 2, 4], "lucky once": [0.1, 9, 9], "best": [3, 3, 3]}
    runs = {
        name: {"row": [Result.of(_workloads.latency(8), [time], {}) for time in repeats]}
        for name, repeats in times.items()
    }
    for target, met in ((1.5, True), (1.6, False)):
        [ratio] = scores.against_best(runs, "", "row", "ours", ["lucky once", "best"], target)
        assert (ratio.rival, ratio.repeats, ratio.met) == ("best", [3, 1.5, 0.75], met)


@pytest.mark.slow
def test_compare_runs_ours_and_the_limits(script):
    report = script("compare.py", "--rows=8B,1MiB --contenders=ours,memcpy2,sockets")
    both = ["8 B latency", "1 MiB stream"]
    assert {name: list(rows) for name, rows in report["runs"].items()} == {
        "rdma_transport (shm)": both,
        "memcpy x2 (shm)": both[1:],
        "rdma_transport (tcp)": both,
        "raw sockets (tcp)": both,
    }


@pytest.mark.slow
def test_further_runs_the_checks_that_need_no_peer(script):
    report = script("further.py", "empty,plain,memory --rows=1MiB --links=shm --size=8MiB")
    assert [ratio["rival"] for ratio in report["ratios"]] == ["memcpy x2", "isend, out="]
    assert len(report["extra_bytes"]["shm"]) == 2


@pytest.mark.slow
@pytest.mark.ofi
def test_ofi_runs_against_the_plain_loop(script):
    [ratio] = script("ofi.py", "--rows=1MiB")["ratios"]
    assert ratio["rival"] == "plain libfabric"


@pytest.mark.slow
def test_serving_runs_our_cases(script):
    report = script("serving.py", "--contenders=ours --links=shm")
    assert {name: len(cases) for name, cases in report["runs"]["shm"].items()} == {
        "rdma_transport": 4,
        "37,000 tensors": 5,
    }
    assert 1 <= report["bytes"]["shm"]["received_over_shard"] <= 1.05
    assert 0 < report["bytes"]["shm"]["publisher_extra_bytes"] < 64 << 20
