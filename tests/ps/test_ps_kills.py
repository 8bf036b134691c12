"""Steps that are cut short leave no trace."""

import os
import random
import signal
import time
from types import SimpleNamespace

import pytest
from training import (
    MIXED,
    assert_same_params,
    constant,
    gradient,
    initial,
    results,
    start,
    train,
    train_alone,
)

import rdma_transport as rt
from rdma_transport import ps
from rdma_transport.ps import _lending
from support import SLOWNESS, eventually


class HalfAPush:
    """Stands for a scope. All goes to ps:0, only the first piece to ps:1, and then comes `end`."""

    def __init__(self, worker, end):
        self._scope, self._end = worker._requests.scope, end
        self._sent = []
        worker._requests.scope = self

    def __getattr__(self, name):
        return getattr(self._scope, name)

    def isend(self, key, tensor, dst, step=None):
        if dst == "ps:1" and any(it.peer == dst for it in self._sent):
            return self._scope.irecv("never", dst, step=step)
        self._sent.append(self._scope.isend(key, tensor, dst, step=step))
        return self._sent[-1]

    def irecv(self, key, *arguments, **options):
        if key == "reply":
            rt.wait_all(self._sent)
            self._end()
        return self._scope.irecv(key, *arguments, **options)


def die_between_the_servers(parent, cluster, settings, steps):
    worker = ps.Worker(rt.Endpoint(cluster, "worker:1", **settings))
    params = worker.init(initial(MIXED))
    for step in range(steps):
        params = worker.step(gradient(params, 1, step))
    HalfAPush(worker, lambda: os.kill(os.getpid(), signal.SIGKILL))
    # Any trace of this gradient would show.
    worker.step(constant(params, 1e6))


def await_death(process):
    process.process.join(60 * SLOWNESS)
    assert process.process.exitcode == -signal.SIGKILL, process.hear(0)


@pytest.mark.slow
@pytest.mark.parametrize(
    "transport", ["shm", "tcp", pytest.param("verbs", marks=pytest.mark.verbs)]
)
def test_a_worker_killed_in_mid_step_is_restarted_and_the_weights_are_unchanged(
    job, remote, transport, caplog
):
    cluster, optimizer = job(2, 2, transport), ps.Adam(0.01)
    serving = cluster.serve(optimizer)
    steady = cluster.train(initial(MIXED), 3, only=[0])
    await_death(remote(die_between_the_servers, cluster.cluster, cluster.settings, 1))
    eventually(lambda: "takes back step 1" in caplog.text)

    resumed_at = []
    restarted = train(
        cluster.worker(1),
        initial(MIXED, seed=9),
        3,
        lambda worker: resumed_at.append((worker.global_step, worker.local_step)),
    )
    assert resumed_at == [(1, 1), (2, 2)]
    undisturbed = train_alone(optimizer, initial(MIXED), [[0, 1]] * 3)
    for params in (restarted, *results(steady)):
        assert_same_params(params, undisturbed)
    results(serving)


@pytest.mark.slow
def test_with_a_minimum_the_others_go_on_without_any_of_its_gradient(job, remote, caplog):
    cluster, optimizer = job(2, 3), ps.SGD(0.1, momentum=0.9)
    serving = cluster.serve(optimizer, min_workers=2, grace=60)
    steady = cluster.train(initial(MIXED), 3, only=[0, 2])
    await_death(remote(die_between_the_servers, cluster.cluster, cluster.settings, 1))
    expected = train_alone(optimizer, initial(MIXED), [[0, 1, 2], [0, 2], [0, 2]])
    for params in results(steady):
        assert_same_params(params, expected)
    assert_same_params(train(cluster.worker(1), initial(MIXED), 3), expected)
    results(serving)


@pytest.mark.slow
@pytest.mark.parametrize("options", [{"mode": "async"}, {"mode": "bounded", "staleness": 3}])
def test_half_a_push_leaves_no_trace_in_the_other_modes(job, remote, options):
    cluster, optimizer = job(2, 2), ps.SGD(0.1, momentum=0.9)
    serving = cluster.serve(optimizer, **options)
    watcher, _ = cluster.join(initial(MIXED), 0)
    await_death(remote(die_between_the_servers, cluster.cluster, cluster.settings, 1))
    restarted, params = cluster.join(initial(MIXED), 1)
    assert (restarted.global_step, restarted.local_step) == (1, 1)
    params = restarted.step(gradient(params, 1, 1))
    assert_same_params(params, train_alone(optimizer, initial(MIXED), [[1], [1]]))
    restarted.close()
    watcher.close()
    results(serving)


def train_until_killed(parent, cluster, settings, index, mode):
    worker = ps.Worker(rt.Endpoint(cluster, f"worker:{index}", **settings))
    parent.say()
    params = worker.init(constant(initial(MIXED), 0))
    for _ in range(200):
        if mode == "sync":
            params = worker.step(gradient(params, index, worker.global_step))
        else:
            params = worker.step(constant(params, 4096**index))
    parent.hear(60)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("mode", "transport"), [("sync", "shm"), ("sync", "tcp"), ("async", "shm")]
)
def test_workers_may_be_killed_at_any_moment(job, remote, mode, transport):
    cluster, zeros = job(2, 2, transport), constant(initial(MIXED), 0)
    optimizer = ps.Adam(0.01) if mode == "sync" else ps.SGD(1.0)
    serving = cluster.serve(optimizer, mode)

    def launch(index):
        process = remote(train_until_killed, cluster.cluster, cluster.settings, index, mode)
        process.hear()
        return process

    processes = [launch(0), launch(1)]
    for turn in range(6):
        time.sleep(random.uniform(0, 0.15))
        processes[turn % 2].kill()
        processes[turn % 2] = launch(turn % 2)
    for process in processes:
        process.kill()

    workers = [cluster.join(zeros, index)[0] for index in range(2)]
    if mode == "sync":
        steps = [
            start(it.step, gradient(it.init(zeros), index, it.global_step))
            for index, it in enumerate(workers)
        ]
        params = results(steps)[0]
        expected = train_alone(optimizer, zeros, [[0, 1]] * workers[0].global_step)
    else:
        expected = constant(zeros, -1 - workers[0].local_step - 4096 * workers[1].local_step)
        params = workers[0].step(constant(zeros, 1))
    assert_same_params(params, expected)
    for worker in workers:
        worker.close()
    results(serving)


def step_when_told(parent, cluster, settings):
    endpoint = rt.Endpoint(cluster, "worker:1", **settings)
    with ps.Worker(endpoint) as worker:
        params = worker.init(initial())
        parent.say()
        parent.hear()
        eventually(lambda: {"ps:0", "ps:1"} <= set(endpoint.alive))
        return worker.step(constant(params, 1e6)), worker.local_step


@pytest.mark.slow
def test_a_worker_that_thaws_after_being_given_up_catches_up(job, remote):
    cluster, optimizer = job(2, 2, peer_timeout=2 * SLOWNESS), ps.SGD(0.1)
    serving = cluster.serve(optimizer, min_workers=1, grace=60)
    worker, params = cluster.join(initial(), 0)
    sleeper = remote(step_when_told, cluster.cluster, cluster.settings)
    sleeper.hear()
    sleeper.freeze()
    params = worker.step(gradient(params, 0, 0))
    eventually(lambda: "worker:1" not in cluster.member("ps:1").alive)
    sleeper.thaw()
    eventually(lambda: all("worker:1" in cluster.member(it).alive for it in ("ps:0", "ps:1")))
    sleeper.say()
    caught_up, applied = sleeper.hear()
    assert_same_params(caught_up, train_alone(optimizer, initial(), [[0]]))
    assert applied == 0
    worker.close()
    results(serving)


def test_a_step_that_is_interrupted_is_taken_back_and_init_joins_again(job):
    cluster, optimizer = job(2, 1), ps.Adam(0.01)
    serving = cluster.serve(optimizer)
    worker, params = cluster.join(initial(MIXED), 0)
    scope = worker._requests.scope
    HalfAPush(worker, lambda: signal.default_int_handler(signal.SIGINT, None))
    with pytest.raises(KeyboardInterrupt):
        worker.step(constant(params, 1e6))
    worker._requests.scope = scope
    with pytest.raises(rt.ConfigError, match="call init"):
        worker.step(params)
    params = worker.step(gradient(worker.init(params), 0, 0))
    assert_same_params(params, train_alone(optimizer, initial(MIXED), [[0]]))
    worker.close()
    results(serving)


def test_parameters_are_asked_for_again_if_a_server_had_no_link_just_then(job, monkeypatch):
    cluster = job(2, 2)
    serving = cluster.serve(ps.SGD())
    first, _ = cluster.join(initial(MIXED), 0)
    other = job(1, 1)
    gone = other.member("ps:0").irecv("never", "worker:0")
    other.worker(0).send("link", 0)
    other.member("ps:0").recv("link")
    other.worker(0).close()
    failures = [rt.wait_any([gone])]
    lend = _lending.Lending.lend

    def lend_without_a_link(exchange, portion, tickets):
        scope = exchange._scope
        if portion.piece.server == 1 and failures:
            exchange._scope = SimpleNamespace(
                isend=lambda *_, step: failures.pop(), abort=scope.abort
            )
        lend(exchange, portion, tickets)
        exchange._scope = scope

    monkeypatch.setattr(_lending.Lending, "lend", lend_without_a_link)
    assert_same_params(train(cluster.worker(1), initial(MIXED, seed=1), 0), initial(MIXED))
    assert not failures
    first.close()
    results(serving)


class LosingOne:
    """Stands for a worker's scope, and cancels the first transfer of this key."""

    def __init__(self, worker, key):
        self._scope, self.key = worker._requests.scope, key
        worker._requests.scope = self

    def __getattr__(self, name):
        def call(key, *arguments, **options):
            if key != self.key:
                return getattr(self._scope, name)(key, *arguments, **options)
            self.key = None
            failed = self._scope.irecv("never", "ps:0")
            failed.cancel()
            return failed

        return call


@pytest.mark.parametrize("key", ["gradient 3", "parameters 3"])
def test_a_transfer_that_fails_is_repeated_and_the_gradient_counts_once(job, key):
    cluster, optimizer = job(2, 2, stall_warning=0.1), ps.SGD(0.1, momentum=0.9)
    serving = cluster.serve(optimizer)
    steady = cluster.train(initial(MIXED), 1, only=[0])
    worker, params = cluster.join(initial(MIXED), 1)
    losing = LosingOne(worker, key)
    params = worker.step(gradient(params, 1, 0))
    assert (losing.key, worker.global_step, worker.local_step) == (None, 1, 1)
    for it in (params, *results(steady)):
        assert_same_params(it, train_alone(optimizer, initial(MIXED), [[0, 1]]))
    worker.close()
    results(serving)
