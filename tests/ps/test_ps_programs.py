"""The command, the examples, and the manual's code."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from training import assert_same_params, initial, results, train_alone

import rdma_transport as rt
from rdma_transport import ps
from support import SLOWNESS, free_ports
from support.namespaces import Site, output_of

ROOT = Path(__file__).parents[2]
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
PATIENCE = {"RDMA_TRANSPORT_CONNECT_TIMEOUT": "90", "RDMA_TRANSPORT_TIMEOUT": "90"}


@pytest.fixture
def run(tmp_path):
    """torchrun listens everywhere, so it gets a namespace."""
    with Site(tmp_path) as site:
        node = site.host("node1")
        node.resolve("node1", "127.0.0.1")

        def run(*command):
            status, printed = output_of(node.start(*command, environment=PATIENCE), 110)
            assert status == 0, printed
            return printed

        yield run


@pytest.mark.slow
@pytest.mark.framework
def test_the_digits_example_passes_95_percent(run, tmp_path):
    example, folder = ROOT / "examples" / "train_digits.py", tmp_path / "checkpoints"
    printed = run(*TORCHRUN, "--nproc-per-node=4", example, "--checkpoint-dir", folder)
    assert float(re.search(r"359 held-out images: ([\d.]+)%", printed)[1]) > 95, printed
    assert "400/400" in printed
    assert ps.load_checkpoint(folder)["0.weight"].shape == (128, 64)


@pytest.mark.slow
@pytest.mark.framework
def test_the_recommender_example_comes_close_to_the_noise(run):
    printed = run(*TORCHRUN, "--nproc-per-node=4", ROOT / "examples" / "recommend.py")
    error, guessing = map(
        float, re.search(r"error of ([\d.]+) .* gives ([\d.]+)", printed).groups()
    )
    assert error < 0.4 * guessing, printed
    assert "600/600" in printed


@pytest.mark.slow
def test_the_command_serves_the_cluster_of_tf_config(job, tmp_path):
    cluster = job(1, 2)
    (tmp_path / "mine.py").write_text(
        "from rdma_transport import ps\nmake = lambda lr: ps.SGD(2 * lr, momentum=0.5)\n"
    )
    task = {"cluster": cluster.cluster, "task": {"type": "ps", "index": 0}}
    command = [sys.executable, "-c", "import rdma_transport._command as c; exit(c.main())", "ps"]
    with subprocess.Popen(
        [*command, "--optimizer=mine:make", "--lr=0.125", "--checkpoint-dir=saved"],
        env={**os.environ, "TF_CONFIG": json.dumps(task)},
        cwd=tmp_path,
    ) as server:
        try:
            results(cluster.train(initial(), 2))
            assert server.wait(30 * SLOWNESS) == 0
        finally:
            server.kill()
    expected = train_alone(ps.SGD(0.25, momentum=0.5), initial(), [[0, 1]] * 2)
    assert_same_params(ps.load_checkpoint(tmp_path / "saved"), expected)


WORKER = """
import sys
import numpy as np
import rdma_transport as rt
from rdma_transport import ps

with ps.Worker(rt.init()) as worker:
    worker.init({"w": np.zeros(3)})
    sys.stdout.write(f"{rt.init().name} has {worker.step({'w': np.ones(3)})} {sys.argv[1:]}\\n")
"""


@pytest.mark.slow
def test_under_a_launcher_the_command_runs_the_script_on_the_workers_ranks(run, tmp_path):
    (tmp_path / "train.py").write_text(WORKER)
    launcher = f"""
        export RDMA_TRANSPORT_ROOT=127.0.0.1:{free_ports(1)[0]} WORLD_SIZE=3
        for rank in 0 1 2; do RANK=$rank "$@" & started="$started $!"; done
        for process in $started; do wait $process || exit; done
    """
    printed = run(
        *("sh", "-c", launcher, "sh", sys.executable, "-m", "rdma_transport.ps"),
        *("--servers=2", "--workers=1", "--optimizer=Adam", "--lr=0.5", "--eps=0", "--mode=async"),
        *(tmp_path / "train.py", "--lr", "its own"),
    )
    assert "worker:0 has {'w': array([-0.5, -0.5, -0.5])} ['--lr', 'its own']" in printed
    assert "ps:1 is serving" in printed


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ("", "the cluster has no servers"),
        ("--servers 1", "go together"),
        ("--servers 1 --workers 1", "start it under torchrun"),
        ("--optimizer adam --momentum 0.9", "--momentum does not apply to adam"),
        ("--optimizer lion", "sgd, adam, adamw, adagrad or MODULE:NAME"),
        ("--optimizer math:lion", "has no attribute 'lion'"),
        ("--optimizer builtins:dict", "must be a ps.Optimizer"),
        ("--lr nan", "lr must be"),
        ("absent.py", "there is no script absent.py"),
    ],
)
def test_the_command_names_what_is_wrong(arguments, complaint, capsys, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    with pytest.raises(SystemExit) as ending:
        try:
            sys.exit(ps.main(arguments.split()))
        finally:
            rt.shutdown()
    assert ending.value.code == 2
    assert complaint in capsys.readouterr().err


def test_the_manual_names_everything_public_and_its_optimizer_works(job):
    page = (ROOT / "docs" / "ps.md").read_text()
    assert set(ps.__all__) <= set(re.findall(r"\bps\.(\w+)", page))
    names = {"np": np, "ps": ps}
    exec(re.search(r"```python\n(class RMSprop.*?)```", page, re.DOTALL)[1], names)
    trained = job(2, 1).run(names["RMSprop"](), initial(), 2)
    assert_same_params(trained, train_alone(names["RMSprop"](), initial(), [[0]] * 2))
    assert not np.array_equal(trained["bias"], initial()["bias"])
