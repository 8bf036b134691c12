"""Workers that are late, leave early or differ, and servers that fail."""

import subprocess
import sys
import time

import numpy as np
import pytest
from training import (
    MIXED,
    assert_same_params,
    constant,
    gradient,
    initial,
    result,
    results,
    start,
    train_alone,
)

import rdma_transport as rt
from rdma_transport import ps
from support import SLOWNESS, eventually


def test_everyone_who_waits_says_for_whom(job, caplog):
    cluster = job(2, 2, stall_warning=0.05)
    serving = cluster.serve(ps.SGD())

    def said(name, text):
        return any(it.startswith(name) and it.endswith(text) for it in caplog.messages)

    eventually(lambda: said("ps:0", "step 0: no values yet; waiting for worker:0 to call init"))
    first = cluster.train(initial(), 1, only=[0])
    for name in ("ps:0", "ps:1", "worker:0"):
        eventually(lambda name=name: said(name, "step 0: 1 of 2 workers; waiting for worker:1"))
    with pytest.raises(ZeroDivisionError), cluster.join(initial(), 1)[0]:
        raise ZeroDivisionError("oops")
    eventually(lambda: said("ps:0", "waiting for worker:1 (failed: ZeroDivisionError: oops)"))
    results([*cluster.train(initial(), 1, only=[1]), *first, *serving])


@pytest.mark.slow
def test_servers_save_and_give_up_after_the_endpoints_timeout(job, tmp_path):
    cluster = job(1, 2)
    cluster.worker(0)
    # It also bounds the wait for the disk.
    cluster.settings["timeout"] = 4 * SLOWNESS
    serving = cluster.serve(ps.SGD(), checkpoint_dir=tmp_path)
    for member in (*cluster.train(initial(), 1, only=[0]), *serving):
        with pytest.raises(rt.TransferTimeoutError, match="1 of 2 workers; waiting for worker:1"):
            result(member)
    assert_same_params(ps.load_checkpoint(tmp_path), initial())


def test_workers_that_finish_early_block_nobody_and_servers_wait_for_the_last(job):
    cluster, optimizer = job(2, 4), ps.SGD(0.1)
    serving = cluster.serve(optimizer)
    ps.Worker(cluster.worker(0)).close()
    early = [*cluster.train(initial(), 1, only=[1]), *cluster.train(initial(), 2, only=[2])]
    last, params = cluster.join(initial(), 3)
    for step in range(3):
        params = last.step(gradient(params, 3, step))
    assert_same_params(params, train_alone(optimizer, initial(), [[1, 2, 3], [2, 3], [3]]))
    results(early)
    assert not any(server.done() for server in serving)
    last.close()
    results(serving)


def test_a_straggler_is_left_behind_and_its_stale_gradient_is_dropped(job):
    cluster, optimizer = job(2, 2), ps.SGD(0.1)
    serving = cluster.serve(optimizer, min_workers=1, grace=0.05)
    (quick, params), (slow, _) = (cluster.join(initial(), index) for index in range(2))
    for step in range(2):
        params = quick.step(gradient(params, 0, step))
    assert_same_params(
        slow.step(constant(params, 1e6)), train_alone(optimizer, initial(), [[0]] * 2)
    )
    assert (slow.global_step, slow.local_step) == (2, 0)
    quick.close()
    slow.close()
    results(serving)


def test_with_a_minimum_a_first_worker_that_never_starts_is_done_without(job, caplog):
    cluster, optimizer = job(1, 3), ps.SGD(0.1)
    serving = cluster.serve(optimizer, min_workers=2, grace=0.05)
    lonely = cluster.train(initial(), 2, only=[1])
    time.sleep(0.2)
    assert not lonely[0].done()
    for params in results([*cluster.train(initial(), 2, only=[2]), *lonely]):
        assert_same_params(params, train_alone(optimizer, initial(), [[1, 2]] * 2))
    results(serving)
    assert "ps:0 ends the job without worker:0" in caplog.text


def test_async_servers_return_when_only_a_lost_worker_is_left(job, caplog):
    cluster = job(1, 2)
    serving = cluster.serve(ps.SGD(), "async", grace=0.05)
    finisher, _ = cluster.join(initial(), 0)
    doomed, _ = cluster.join(initial(), 1)
    cluster.worker(1).close(0)
    doomed.close()
    finisher.close()
    results(serving)
    assert "ends the job without worker:1 (lost)" in caplog.text


@pytest.mark.slow
def test_a_program_that_forgets_to_close_its_worker_has_left_all_the_same(job):
    cluster = job(1, 1)
    serving = cluster.serve(ps.SGD())
    program = f"""if True:
        import numpy as np, rdma_transport as rt
        from rdma_transport import ps
        ps.Worker(rt.init({cluster.cluster}, "worker:0")).init({{"w": np.ones(3)}})
    """
    subprocess.run([sys.executable, "-c", program], check=True, timeout=60)
    results(serving)


def test_models_that_differ_are_refused_with_the_names_and_the_job_goes_on(job):
    cluster = job(2, 2)
    serving = cluster.serve(ps.SGD(0.1))
    first = cluster.train(initial(), 1, only=[0])
    worker = ps.Worker(cluster.worker(1))
    for params, complaint in [
        ({"weight": initial()["weight"]}, "'bias' is in worker:0 but not in worker:1"),
        ({**initial(), "more": np.ones(1)}, "'more' is in worker:1 but not in worker:0"),
        (
            {**initial(), "weight": np.ones((3, 5), np.float32)},
            r"'weight' is float32 \(3, 5\) in worker:1 but float32 \(5, 3\) in worker:0",
        ),
        ({**initial(), "bias": np.ones(3)}, r"'bias' is float64 \(3,\) in worker:1 but float32"),
    ]:
        with pytest.raises(rt.TensorMismatchError, match=complaint):
            worker.init(params)
    params = worker.init(initial())
    with pytest.raises(
        rt.TensorMismatchError, match="'bias' is in the parameters but not in the g"
    ):
        worker.step({"weight": params["weight"]})
    with pytest.raises(rt.TensorMismatchError, match=r"'bias' is float64 \(3,\) in the gradients"):
        worker.step({**params, "bias": np.ones(3)})
    params = worker.step(gradient(params, 1, 0))
    assert_same_params(params, train_alone(ps.SGD(0.1), initial(), [[0, 1]]))
    worker.close()
    results([*first, *serving])


@pytest.mark.parametrize("culprit", [0, 1])
def test_an_optimizer_that_raises_ends_the_job_and_everyone_learns_why(job, culprit):
    cluster = job(2, 2)
    [failing] = cluster.serve(ps.SGD(lambda step: 1 / (1 - step)), only=[culprit])
    other = cluster.serve(ps.SGD(lambda step: 1), only=[1 - culprit])
    for member in (*cluster.train(initial(MIXED), 3), *other):
        with pytest.raises(rt.PeerLostError, match=f"ps:{culprit} stopped on ZeroDivisionError"):
            result(member)
    with pytest.raises(ZeroDivisionError):
        result(failing)


def test_servers_that_differ_say_how(job):
    cluster = job(2, 1)
    for server in (*cluster.serve(ps.SGD(0.1), only=[0]), *cluster.serve(ps.SGD(0.2), only=[1])):
        with pytest.raises(rt.ConfigError, match=r"ps:0 has SGD\(lr=0.1.* ps:1 has SGD\(lr=0.2"):
            result(server)


def test_a_worker_of_an_earlier_job_cannot_push_into_the_next(job):
    cluster = job(1, 1)
    serving = cluster.serve(ps.SGD())
    survivor, params = cluster.join(initial(), 0)
    ps.Worker(cluster.worker(0)).close()
    results(serving)
    serving = cluster.serve(ps.SGD())
    with pytest.raises(rt.PeerLostError, match="the servers have restarted"):
        result(start(survivor.step, params))
    assert_same_params(survivor.init(initial(seed=1)), initial(seed=1))
    survivor.close()
    results(serving)
