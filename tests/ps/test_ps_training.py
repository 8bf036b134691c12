"""Jobs in which nothing goes wrong."""

import itertools
import time

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_allclose
from training import (
    MIXED,
    assert_same_params,
    constant,
    copied,
    gradient,
    initial,
    result,
    results,
    start,
    train,
    train_alone,
)

from rdma_transport import ps
from support import SLOWNESS, eventually


def test_sync_training_is_that_of_one_process(job, link):
    cluster, params = job(2, 3, link), initial(MIXED)
    trained = cluster.run(ps.Adam(0.01), params, 3)
    assert_same_params(trained, train_alone(ps.Adam(0.01), params, [range(3)] * 3))
    assert list(trained) == list(params)
    assert_same_params(params, initial(MIXED))
    assert cluster.worker(2).stats()["peers"]["ps:1"]["transport"] == link
    for name in ("ps:0", "ps:1", "worker:0"):
        assert cluster.member(name).stats()["pending"] == []


@pytest.mark.parametrize(("servers", "shapes"), [(1, MIXED), (3, MIXED), (3, {"alone": ()})])
def test_any_number_of_servers_gives_the_same_weights(job, servers, shapes):
    optimizer, params = ps.SGD(0.1, momentum=0.9), initial(shapes)
    trained = job(servers, 1).run(optimizer, params, 3)
    assert_same_params(trained, train_alone(optimizer, params, [[0]] * 3))


def test_the_mean_does_not_depend_on_the_order_of_arrival(job):
    cluster, zeros = job(1, 3), {"w": np.zeros(4, np.float32)}
    serving = cluster.serve(ps.SGD(1.0))
    workers = [cluster.join(zeros, index)[0] for index in range(3)]
    # In rank order their sum is 1. Had the last been added before either other, it would be 0.
    values = [2.0**30, -(2.0**30), 1.0]
    expected = np.float32(0)
    for order in itertools.permutations(range(3)):
        steps = []
        for index in order:
            steps.append(start(workers[index].step, constant(zeros, values[index])))
            time.sleep(0.01)
        expected -= np.float32(1) / np.float32(3)
        assert [list(it["w"]) for it in results(steps)] == [[expected] * 4] * 3
    for worker in workers:
        worker.close()
    results(serving)


def test_everyone_starts_from_the_first_workers_values_even_if_it_comes_last(job):
    cluster = job(2, 2)
    serving = cluster.serve(ps.SGD())
    backwards = dict(reversed(initial(seed=1).items()))
    early = start(train, cluster.worker(1), backwards, 0)
    time.sleep(0.1)
    assert not early.done()
    assert_same_params(train(cluster.worker(0), initial(seed=0), 0), initial(seed=0))
    assert_same_params(result(early), initial(seed=0))
    results(serving)


def test_buffers_are_reused_and_may_themselves_be_the_gradients(job):
    cluster = job(2, 1)
    serving = cluster.serve(ps.SGD(0.5))
    worker, params = cluster.join(initial(MIXED), 0)
    again = worker.step(params)
    assert all(again[name] is params[name] for name in params)
    assert_same_params(params, {it: np.asarray(value / 2) for it, value in initial(MIXED).items()})
    worker.close()
    results(serving)


def test_gradients_may_be_strided_read_only_or_of_the_other_byte_order(job):
    cluster, params = job(2, 1), initial(MIXED)
    serving = cluster.serve(ps.SGD(0.1))
    worker, _ = cluster.join(params, 0)
    grads = gradient(params, 0, 0)
    grads["large"] = np.asfortranarray(grads["large"])
    grads["small1"] = grads["small1"].astype(">f4")
    grads["medium"].flags.writeable = False
    grads["scalar"] = grads["scalar"][()]
    assert_same_params(worker.step(grads), train_alone(ps.SGD(0.1), params, [[0]]))
    worker.close()
    results(serving)


def test_parameters_come_back_before_the_last_gradient_has_been_taken(job):
    """Each server's last update waits here until the worker has its first piece back."""
    cluster, zeros = job(1, 1), {"w": np.zeros(1 << 20, np.float32)}
    taken_by_then = []

    class Watching(ps.SGD):
        blocks = 0

        def update(self, name, step, param, grad, state):
            self.blocks += 1
            if self.blocks == 3:
                eventually(lambda: params["w"][0] == -1)
                peer = cluster.member("ps:0").stats()["peers"]["worker:0"]
                taken_by_then.append(peer["bytes_received"] - zeros["w"].nbytes)
            super().update(name, step, param, grad, state)

    serving = cluster.serve(Watching(1.0, momentum=0.5))
    worker, params = cluster.join(zeros, 0)
    assert (worker.step(constant(zeros, 1))["w"] == -1).all()
    assert 0 < taken_by_then[0] < zeros["w"].nbytes / 2
    worker.close()
    results(serving)


def test_dtypes_mix_and_16_bits_are_worked_on_in_32(job):
    dtypes = [np.float64, np.float32, np.float16, ml_dtypes.bfloat16]
    ones = {np.dtype(it).name: np.ones(33, it) for it in dtypes}
    cluster = job(2, 2)
    serving = cluster.serve(ps.Adam(0.25))
    workers = [cluster.join(ones, index)[0] for index in range(2)]
    # In float16, the sum and the square would both overflow.
    for params in results([start(it.step, constant(ones, 60_000)) for it in workers]):
        for name, value in params.items():
            assert value.dtype.name == name
            assert_allclose(value.astype(float), 0.75, rtol=1e-6)
    for worker in workers:
        worker.close()
    results(serving)


def test_an_optimizer_of_ones_own_gets_names_steps_and_state(job):
    class Counting(ps.Optimizer):
        slots = ("total",)

        def update(self, name, step, param, grad, state):
            state["total"] += step + 1
            param[:] = state["total"] * len(name)

    trained = job(2, 1).run(Counting(), initial(MIXED), 3)
    assert_same_params(trained, {it: np.full_like(trained[it], 6 * len(it)) for it in MIXED})


def test_the_learning_rate_follows_the_step(job):
    cluster, zeros = job(2, 1), constant(initial(), 0)
    serving = cluster.serve(ps.SGD(lambda step: 10**step))
    worker, _ = cluster.join(zeros, 0)
    for total in (1, 11, 111):
        assert_same_params(worker.step(constant(zeros, 1)), constant(zeros, -total))
    worker.close()
    results(serving)


def test_it_keeps_to_its_own_scope_and_endpoints_serve_a_second_job(job):
    cluster = job(2, 2)
    for key in ("request", "reply", "hello"):
        cluster.worker(0).send(key, 7, "ps:0")
    for seed in range(2):
        trained = cluster.run(ps.SGD(0.1), initial(seed=seed), 2)
        assert_same_params(trained, train_alone(ps.SGD(0.1), initial(seed=seed), [[0, 1]] * 2))
    assert cluster.member("ps:0").recv("request", "worker:0") == 7


def test_async_applies_each_gradient_once_and_waits_for_nobody(job):
    cluster, zeros = job(2, 3), constant(initial(MIXED), 0)
    serving = cluster.serve(ps.SGD(1.0), "async")

    def push(index, count):
        worker, _ = cluster.join(zeros, index)
        for _ in range(count):
            params = worker.step(constant(zeros, 100**index))
            # Every server had applied the same gradients.
            assert_same_params(params, constant(zeros, params["scalar"]))
        assert worker.local_step == count
        return worker

    workers = [push(0, 3), *results([start(push, index, 5) for index in (1, 2)])]
    assert_same_params(workers[0].step(zeros), constant(zeros, -5_05_03))
    assert workers[0].global_step == 14
    for worker in workers:
        worker.close()
    results(serving)


@pytest.mark.parametrize("staleness", [0, 2])
def test_a_bounded_worker_leads_by_at_most_the_staleness(job, staleness, caplog):
    cluster, zeros = job(2, 2, stall_warning=0.05), constant(initial(), 0)
    serving = cluster.serve(ps.SGD(1.0), "bounded", staleness=staleness)
    (fast, _), (slow, _) = (cluster.join(zeros, index) for index in range(2))
    for _ in range(staleness):
        fast.step(constant(zeros, 1))
    held = start(fast.step, constant(zeros, 1))
    report = f"step {staleness + 1}: worker:0 too far ahead; waiting for worker:1"
    eventually(lambda: report in caplog.text)
    assert not held.done()

    expected = constant(zeros, -(101 + staleness))
    assert_same_params(copied(slow.step(constant(zeros, 100))), expected)
    assert_same_params(result(held), expected)
    held = start(fast.step, constant(zeros, 1))
    slow.close()
    held.result(10 * SLOWNESS)
    fast.close()
    results(serving)
