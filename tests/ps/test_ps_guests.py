"""Workers that were not in the cluster."""

import concurrent.futures
import json
import os
import signal
import subprocess
import sys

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
from support import SLOWNESS, eventually, free_ports

HERE = "127.0.0.1:0"


def serve(cluster, optimizer, *arguments, **options):
    """Returns the address, and what is serving."""
    members = [cluster.member(f"ps:{it}") for it in range(len(cluster.cluster["ps"]))]
    servers = [ps.Server(it, optimizer, *arguments, listen=HERE, **options) for it in members]
    return servers[0].address, [start(it.serve) for it in servers]


def without_workers(job, *arguments, **settings):
    cluster = job(2, 0, *arguments, **settings)
    del cluster.cluster["worker"]
    return cluster


def test_a_guest_joins_a_running_job_counts_in_its_steps_and_leaves(job, endpoint, link):
    cluster, optimizer = job(2, 1, link), ps.Adam(0.01)
    address, serving = serve(cluster, optimizer)
    member, params = cluster.join(initial(MIXED), 0)
    params = member.step(gradient(params, 0, 0))
    with ps.Worker(endpoint(transport=link), f" {address}\n") as guest:
        theirs = guest.init(initial(MIXED, seed=5))
        assert (guest.global_step, guest.local_step) == (1, 0)
        stepping = start(member.step, gradient(params, 0, 1))
        theirs = guest.step(gradient(theirs, 1, 1))
        assert_same_params(theirs, params := result(stepping))
        assert (guest.global_step, guest.local_step) == (2, 1)
    params = member.step(gradient(params, 0, 2))
    assert_same_params(params, train_alone(optimizer, initial(MIXED), [[0], [0, 1], [0]]))
    member.close()
    results(serving)


def test_a_job_of_guests_alone_has_tables_and_a_bound_on_staleness(job, endpoint, tmp_path):
    options = {"staleness": 1, "checkpoint_dir": tmp_path}
    address, serving = serve(without_workers(job), ps.SGD(1), "bounded", **options)
    model, push = {"t": ps.Table(9, 1, std=0)}, {"t": ps.Sparse(range(9), np.ones((9, 1), "f4"))}
    first, second = (ps.Worker(endpoint(), address) for _ in range(2))
    first.init(model)
    for _ in range(5):
        first.step(push)
    with pytest.raises(
        rt.TensorMismatchError, match=r"'t' is a table of float32 \(8, 1\) in worker:0#"
    ):
        second.init({"t": ps.Table(8, 1)})
    second.init(model)
    first.step(push)
    ahead = start(first.step, push)
    eventually(lambda: second.lookup("t", [4]) == -7)
    assert not ahead.done()
    second.step(push)
    result(ahead)
    first.close()
    second.close()
    results(serving)
    assert (ps.load_checkpoint(tmp_path)["t"] == -8).all()


def die_in_mid_push(parent, address):
    worker = ps.Worker(rt.Endpoint(rank=0, size=1), address)
    params, scope = worker.init(initial(MIXED)), worker._requests.scope

    class Dying:
        irecv = scope.irecv

        def isend(self, key, value, server, step=None):
            if server == worker._requests.servers[1]:
                parent.say()
                parent.hear()
                os.kill(os.getpid(), signal.SIGKILL)
            return scope.isend(key, value, server, step=step)

    worker._requests.scope = Dying()
    worker.step(constant(params, 1e6))


@pytest.mark.slow
def test_nobody_waits_for_a_guest_that_dies_and_its_half_push_leaves_no_trace(job, remote, caplog):
    cluster, optimizer = job(2, 1), ps.SGD(0.1, momentum=0.9)
    address, serving = serve(cluster, optimizer)
    member, params = cluster.join(initial(MIXED), 0)
    guest = remote(die_in_mid_push, address)
    guest.hear()
    stepping = start(member.step, gradient(params, 0, 0))
    guest.say()
    assert_same_params(result(stepping), train_alone(optimizer, initial(MIXED), [[0]]))
    assert "goes on without worker:0#" in caplog.text
    member.close()
    results(serving)


def test_a_guest_whose_step_is_interrupted_joins_again(job, endpoint):
    address, serving = serve(without_workers(job), ps.SGD(1))
    guest = ps.Worker(endpoint(), address)
    params, scope = guest.init(constant(initial(MIXED), 0)), guest._requests.scope

    class Interrupted:
        def __getattr__(self, name):
            return getattr(scope, name)

        def isend(self, key, value, server, step=None):
            if server == guest._requests.servers[1]:
                raise KeyboardInterrupt
            return scope.isend(key, value, server, step=step)

    guest._requests.scope = Interrupted()
    with pytest.raises(KeyboardInterrupt):
        guest.step(constant(params, 1e6))
    guest._requests.scope = scope
    assert_same_params(guest.step(constant(guest.init(params), 1)), constant(params, -1))
    guest.close()
    results(serving)


def test_a_guest_that_was_refused_joins_as_a_new_worker_of_the_same_endpoint(job, endpoint):
    cluster, own = job(2, 1), endpoint(timeout=5 * SLOWNESS)
    address, serving = serve(cluster, ps.SGD(1), "async")
    member, _ = cluster.join(constant(initial(), 0), 0)
    with pytest.raises(rt.TensorMismatchError), ps.Worker(own, address) as guest:
        guest.init({"other": np.ones(1)})
    with ps.Worker(own, address) as guest:
        params = guest.step(constant(guest.init(initial()), 1))
    assert_same_params(params, constant(params, -1))
    member.close()
    results(serving)


def test_nobody_waits_for_a_guest_that_cannot_reach_every_server(job, endpoint, monkeypatch):
    cluster, own = job(2, 1, timeout=5 * SLOWNESS), endpoint()
    address, serving = serve(cluster, ps.SGD(1))
    member, params = cluster.join(constant(initial(), 0), 0)

    def connect(self, to, connect=rt.Endpoint.connect):
        if to != address:
            raise rt.TransferTimeoutError("no route")
        return connect(self, to)

    monkeypatch.setattr(rt.Endpoint, "connect", connect)
    guest = ps.Worker(own, address)
    with pytest.raises(rt.TransferTimeoutError, match="no route"):
        guest.init(params)
    assert_same_params(member.step(constant(params, 1)), constant(params, -1))
    member.close()
    results(serving)


def test_a_guests_interrupted_push_is_dropped_when_it_knocks_again(job, endpoint, monkeypatch):
    cluster, own = job(2, 1), endpoint()
    address, serving = serve(cluster, ps.SGD(1))
    member, params = cluster.join(constant(initial(), 0), 0)
    guest = ps.Worker(own, address)
    guest.init(params)

    def interrupt(*arguments):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(guest._requests, "_await_reply", interrupt)
        guest.step(dict.fromkeys(params))
    stepping = []

    def connect(self, to, connect=rt.Endpoint.connect):
        """The second server does not know the guest's name until it has been introduced again."""
        if to != address:
            stepping.append(start(member.step, constant(params, 2)))
            concurrent.futures.wait(stepping, 0.3)
        return connect(self, to)

    monkeypatch.setattr(rt.Endpoint, "connect", connect)
    guest.init(params)
    assert_same_params(guest.step(constant(params, 4)), constant(params, -3))
    results(stepping)
    guest.close()
    member.close()
    results(serving)


def test_a_guest_that_is_pulling_learns_why_a_server_failed(job, endpoint):
    address, serving = serve(without_workers(job), ps.SGD(lambda step: 1 / step))
    guest = ps.Worker(endpoint(timeout=5 * SLOWNESS), address)
    guest.init({"words": np.zeros((4, 2))})
    stepping = start(guest.step, {"words": ps.Sparse([3], np.ones((1, 2)))})
    for member in (stepping, serving[0]):
        with pytest.raises(rt.PeerLostError, match="ps:1 stopped on ZeroDivisionError"):
            result(member)


def test_guests_that_come_and_go_leave_nothing_behind(job, endpoint):
    cluster = job(2, 1)
    address, serving = serve(cluster, ps.SGD(), "async")
    member, _ = cluster.join(initial(), 0)
    for _ in range(20):
        with endpoint() as own, ps.Worker(own, address) as guest:
            guest.step(constant(guest.init(initial()), 1))
    for server in (cluster.member("ps:0"), cluster.member("ps:1")):
        eventually(lambda it=server: not any("#" in name for name in it.stats()["peers"]))
        eventually(lambda it=server: len(it._engine.subjects()) <= 5)
    member.close()
    results(serving)


def test_an_address_at_which_no_server_listens_is_explained(endpoint):
    with pytest.raises(rt.TransferTimeoutError, match="no parameter server has answered"):
        ps.Worker(endpoint(timeout=0.2), endpoint().listen(HERE)).init(initial())


@pytest.mark.slow
def test_the_command_takes_groups_and_clipping_and_writes_its_address(endpoint, tmp_path):
    task = {
        "cluster": {"ps": [f"127.0.0.1:{free_ports(1)[0]}"]},
        "task": {"type": "ps", "index": 0},
    }
    command = [sys.executable, "-m", "rdma_transport.ps", "--listen", HERE, "--address-file=at"]
    options = [
        "--lr=2",
        "--weight-decay=0.25",
        '--groups={"b": {"weight_decay": 0}}',
        "--clip-norm=5",
    ]
    with subprocess.Popen(
        command + options, env={**os.environ, "TF_CONFIG": json.dumps(task)}, cwd=tmp_path
    ) as server:
        try:
            eventually((tmp_path / "at").exists, 30)
            assert (tmp_path / "at").stat().st_mode & 0o077 == 0
            with ps.Worker(endpoint(), (tmp_path / "at").read_bytes()) as worker:
                worker.init({"w": np.ones(1), "b": np.ones(1)})
                params = worker.step({"w": np.full(1, 30.0), "b": np.full(1, 40.0)})
            assert server.wait(30 * SLOWNESS) == 0
        finally:
            server.kill()
    assert [params["w"][0], params["b"][0]] == pytest.approx([1 - 2 * 3.25, 1 - 2 * 4])
