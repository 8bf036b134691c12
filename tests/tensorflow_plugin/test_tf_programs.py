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

    def run(*arguments, **variables):
        command = [sys.executable, *arguments]
        with Site(tmp_path) as site:
            process = site.host("alone").start(*command, environment={**ENVIRONMENT, **variables})
            status, printed = output_of(process, 240)
        assert status == 0, printed
        return printed

    return run


def test_the_example_trains_and_ends_cleanly(run, tmp_path):
    printed = run(CHECKOUT / "examples/tensorflow_ps.py", RDMA_TRANSPORT_TRACE=f"{tmp_path}/trace")
    losses = [float(it) for it in re.findall(r"epoch \d: loss (\S+)", printed)]
    assert len(losses) == 4
    assert losses[-1] < losses[0] / 10
    [trace] = (tmp_path / "trace").glob("worker-0.*.json")
    assert "recv /job:ps/replica:0/task:0/device:CPU:0;" in trace.read_text()


def test_the_benchmark_runs(run, tmp_path):
    briefly = ["--rows=ResNet", "--contenders=shm", "--repeats=1", "--seconds=0.01"]
    command = ["-m", "benchmarks", "tensorflow", f"--results={tmp_path}", *briefly]
    run(*command, PYTHONPATH=str(CHECKOUT))
    runs = json.loads((tmp_path / "tensorflow.json").read_text())["runs"]
    assert list(runs) == ["rdma_transport (shm)"]
