"""A worker that never calls `close` has finished if its endpoint is closed in good order."""

import contextlib
import multiprocessing
import subprocess
import sys

import pytest
from training import constant, initial, result, results, start

import rdma_transport as rt
from rdma_transport import ps
from support import SLOWNESS, eventually

PROGRAM = """
import sys
import numpy as np
import rdma_transport as rt
from rdma_transport import ps

def train():
    worker = ps.Worker(rt.init({cluster}, "worker:0"))
    worker.step(worker.init(dict(weight=np.ones((5, 3), "f"), bias=np.ones(3, "f"))))

{ending}
"""
FINISHED = [
    "train()",
    "train(); sys.exit(0)",
    "train(); rt.shutdown(); sys.exit(1)",
    "try: 1 / 0\nexcept ZeroDivisionError: train(); rt.shutdown()",
]
UNFINISHED = [
    "train(); sys.exit(1)",
    "train(); 1 / 0",
    "train(); rt.init().close(0)",
    "try: train(); 1 / 0\nfinally: rt.shutdown()",
    "import atexit; atexit.register(rt.shutdown); train(); sys.exit(1)",
]

pytestmark = pytest.mark.slow


def run_as_script(program):
    subprocess.run([sys.executable, "-c", program], timeout=30 * SLOWNESS)


def run_as_child(method, program):
    child = multiprocessing.get_context(method).Process(target=exec, args=(program, {}))
    with contextlib.ExitStack() as running:
        child.start()
        running.callback(child.kill)
        child.join(30 * SLOWNESS)


@pytest.mark.parametrize(
    ("how", "ending"),
    [
        *(("script", it) for it in FINISHED + UNFINISHED),
        *((how, it[0]) for how in ("fork", "spawn", "forkserver") for it in (FINISHED, UNFINISHED)),
    ],
)
def test_the_server_ends_only_if_its_worker_has_finished(job, how, ending):
    cluster = job(1, 1)
    serving = cluster.serve(ps.SGD())
    program = PROGRAM.format(cluster=cluster.cluster, ending=ending)
    run_as_script(program) if how == "script" else run_as_child(how, program)
    if ending in UNFINISHED:
        eventually(lambda: not cluster.member("ps:0").alive)
        worker, params = cluster.join(initial(), 0)
        assert worker.global_step == 1
        worker.step(constant(params, 1))
        worker.close()
    results(serving)


def test_so_has_one_whose_endpoint_is_closed_in_the_middle_of_a_step(job, caplog):
    cluster = job(1, 2, stall_warning=0.05)
    serving = cluster.serve(ps.SGD())
    (first, params), (second, _) = results([start(cluster.join, initial(), it) for it in (0, 1)])
    caplog.clear()
    stepping = start(first.step, constant(params, 1))
    eventually(lambda: "worker:0 has waited" in caplog.text)
    cluster.worker(0).close()
    with pytest.raises(rt.TransportError):
        result(stepping)
    second.step(constant(params, 1))
    second.close()
    results(serving)
