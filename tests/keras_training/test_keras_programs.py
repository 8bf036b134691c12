"""The examples, the benchmark and other programs, as people run them."""

import json
import re
import shutil
import sys
from pathlib import Path

import pytest
from keras_ranks import ENVIRONMENT, keras, rtk

from support.namespaces import Site, output_of

pytestmark = [pytest.mark.framework, pytest.mark.slow, pytest.mark.timeout(300)]

CHECKOUT = Path(__file__).resolve().parents[2]


@pytest.fixture
def run(tmp_path):
    def run(*command, **variables):
        with Site(tmp_path) as site:
            process = site.host("localhost").start(
                *command, environment={**ENVIRONMENT, **variables}
            )
            status, printed = output_of(process, 240)
        assert status == 0, printed
        return printed

    return run


def assert_trained(printed, reports):
    losses = [float(it) for it in re.findall(r" loss: (\S+)", printed)]
    assert len(losses) == reports, printed
    assert losses[-1] < losses[0] / 10, printed


def test_fit_under_mpirun(run):
    if not (mpirun := shutil.which("mpirun.openmpi")):
        pytest.skip("Open MPI is not installed")
    launcher = [mpirun, "--allow-run-as-root", "--oversubscribe", "-n", "2"]
    assert_trained(run(*launcher, sys.executable, CHECKOUT / "examples/keras_fit.py"), 4)


def test_a_custom_loop_under_torchrun(run):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    assert_trained(run(*launcher, CHECKOUT / "examples/keras_custom_loop.py"), 6)


def test_the_benchmark_runs_under_tf_config(run, tmp_path):
    briefly = ["--rows=^4 variables", "--contenders=tcp|strategy", "--repeats=1", "--seconds=0.01"]
    command = [sys.executable, "-m", "benchmarks", "keras", f"--results={tmp_path}", *briefly]
    run(*command, PYTHONPATH=str(CHECKOUT))
    runs = json.loads((tmp_path / "keras.json").read_text())["runs"]
    assert list(runs) == ["strategy", "rdma_transport (tcp)"]


def save_a_model(rank, path):
    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
    model.compile(rtk.DistributedOptimizer("adam"), "mse")
    ones = keras.ops.ones((4, 1))
    model.fit(ones, ones, batch_size=2, callbacks=[rtk.Synchronize()], verbose=0)
    if rank == 0:
        model.save(path)


ELSEWHERE = """
import sys, keras
optimizer = keras.saving.load_model(sys.argv[1]).optimizer
print(type(optimizer).__name__, int(optimizer.iterations), "rdma_transport" in sys.modules)
try:
    import rdma_transport.keras
except ImportError as error:
    print(error)
"""


def test_another_backend_is_refused_but_loads_a_saved_model(ranks, run, tmp_path):
    ranks.start(save_a_model, path=tmp_path / "model.keras")
    ranks.finish(0, 1)
    printed = run(sys.executable, "-c", ELSEWHERE, tmp_path / "model.keras", KERAS_BACKEND="jax")
    assert printed.splitlines()[-2:] == [
        "Adam 2 False",
        "rdma_transport.keras does not work on Keras's jax backend. Set KERAS_BACKEND=tensorflow",
    ]
