"""The example and the benchmark, as people run them."""

import json
import re
import sys
from pathlib import Path

import pytest
from tf_tasks import ENVIRONMENT

from support.namespaces import Site, output_of

pytestmark = [pytest.mark.framework, pytest.mark.slow, pytest.mark.timeout(600)]

CHECKOUT = Path(__file__).resolve().parents[2]


@pytest.fixture
def run(tf_forker, tmp_path):
    """`tf_forker` has compiled the plug-in."""

    def run(program, *arguments, **variables):
        command = [sys.executable, CHECKOUT / program, *arguments]
        with Site(tmp_path) as site:
            process = site.host("alone").start(*command, environment={**ENVIRONMENT, **variables})
            status, printed = output_of(process, 240)
        assert status == 0, printed
        return printed

    return run


def test_the_example_trains_and_ends_cleanly(run, tmp_path):
    printed = run("examples/tensorflow_ps.py", RDMA_TRANSPORT_TRACE=f"{tmp_path}/trace")
    losses = [float(it) for it in re.findall(r"epoch \d: loss (\S+)", printed)]
    assert len(losses) == 4
    assert losses[-1] < losses[0] / 10
    [trace] = (tmp_path / "trace").glob("worker-0.*.json")
    assert "recv /job:ps/replica:0/task:0/device:CPU:0;" in trace.read_text()


def test_the_benchmark_runs(run, tmp_path):
    briefly = "--rows=resnet50,memory --links=shm --repeats=1 --seconds=0.01 --steps=10"
    run("benchmarks/tensorflow_pull.py", *briefly.split(), f"--json={tmp_path}/out.json")
    report = json.loads((tmp_path / "out.json").read_text())
    assert [(it["group"], it["row"]) for it in report["ratios"]] == [("shm", "resnet50")]
    assert list(report["resident_bytes"]) == ["grpc", "shm"]
