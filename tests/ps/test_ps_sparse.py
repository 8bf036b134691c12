"""Sparse gradients, gradients that are None, and tables."""

import ctypes
import hashlib
import os
import re
import signal
import threading
import tracemalloc
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from training import assert_same_params, index_of, result, results, start

import rdma_transport as rt
from rdma_transport import ps
from rdma_transport.ps import _checkpoint_file, _native
from support import SLOWNESS, assert_same, eventually

ROWS, WIDTH = 20_000, 16
EVERY_ID = np.arange(ROWS)


def model():
    words = np.arange(ROWS * WIDTH, dtype=np.float32).reshape(ROWS, WIDTH) / ROWS
    return {"bias": np.zeros(3), "words": words, "users": ps.Table(ROWS, WIDTH, std=0.5)}


def gradients(worker, params, index):
    """They depend on the step, the worker, and the values that it sees."""
    ids = np.random.default_rng([worker.global_step, index]).integers(0, 50, (2, 30)) * 399
    users, words = worker.lookup("users", ids), params["words"][ids]
    bias = None if worker.global_step % 2 else params["bias"] + users.sum()
    return {"bias": bias, "words": ps.Sparse(ids, users), "users": ps.Sparse(ids, words - users)}


def train(endpoint, steps):
    with ps.Worker(endpoint) as worker:
        params = worker.init(model())
        while worker.global_step < steps:
            params = worker.step(gradients(worker, params, index_of(endpoint)))
        return params | {"users": worker.lookup("users", EVERY_ID)}


def run(cluster, steps, **options):
    serving = cluster.serve(ps.Adam(0.01), **options)
    workers = [cluster.worker(it) for it in range(len(cluster.cluster["worker"]))]
    first, *others = results([start(train, it, steps) for it in workers])
    results(serving)
    for other in others:
        assert_same_params(other, first)
    return first


def traffic(endpoint):
    peers = endpoint.stats()["peers"].values()
    return sum(it["bytes_sent"] + it["bytes_received"] for it in peers)


def test_a_sparse_job_gives_what_numpy_gives_and_moves_only_its_rows(job, link):
    cluster = job(2, 2, link)
    serving = cluster.serve(ps.SGD(0.5))
    (first, params), (second, _) = (cluster.join(model(), index) for index in range(2))
    expected = {"words": params["words"].copy(), "users": first.lookup("users", EVERY_ID)}
    before = traffic(cluster.worker(0))
    for step in range(4):
        ids = [np.array([3, ROWS - 1, 3, step]), np.array([[ROWS // 2 + step, 3]], np.uint16)]
        rows = [np.full((*it.shape, WIDTH), 2 + index, np.float32) for index, it in enumerate(ids)]
        pushes = [
            {"bias": None} | dict.fromkeys(expected, ps.Sparse(*it))
            for it in zip(ids, rows, strict=True)
        ]
        pulled = results([start(first.step, pushes[0]), start(second.step, pushes[1])])
        for array in expected.values():
            mean = np.zeros_like(array)
            for pair in zip(ids, rows, strict=True):
                np.add.at(mean, *pair)
            array -= 0.5 * (mean / 2)
        assert_same(first.lookup("users", ids[1]), expected["users"][ids[1]])
        for it in pulled:
            assert_same(it["words"], expected["words"])
    assert traffic(cluster.worker(0)) - before < 10_000
    assert_same(second.lookup("users", EVERY_ID), expected["users"])
    first.close()
    second.close()
    results(serving)


@pytest.mark.parametrize("dtype", [np.float64, np.float16, ml_dtypes.bfloat16])
def test_dense_sparse_and_missing_gradients_of_one_tensor_are_averaged(job, dtype):
    cluster = job(2, 3)
    serving = cluster.serve(ps.SGD(3))
    values = {"w": np.zeros((9000, 4, 5), dtype), "v": np.zeros(4, dtype)}
    workers = [cluster.join(values, index)[0] for index in range(3)]
    rows, one = ps.Sparse([8999, 0], np.ones((2, 4, 5), dtype)), ps.Sparse([2], np.ones(1, dtype))
    pushes = [{"w": None, "v": one}, {"w": rows, "v": None}, {"w": values["w"] + 1, "v": one}]
    expected = {"w": np.full_like(values["w"], -1), "v": np.array([0, 0, -2, 0], dtype)}
    expected["w"][[0, -1]] = -2
    for params in results([start(it.step, push) for it, push in zip(workers, pushes, strict=True)]):
        assert_same_params(params, expected)
    for worker in workers:
        worker.close()
    results(serving)


@pytest.mark.parametrize("lag", [3, 40])
def test_a_worker_that_lags_gets_all_that_changed_meanwhile(job, lag):
    cluster = job(2, 2)
    serving = cluster.serve(ps.SGD(1), "async")
    (quick, params), (slow, _) = (cluster.join(model(), index) for index in range(2))
    for _ in range(lag):
        params = quick.step(gradients(quick, params, 0))
    assert_same_params(slow.step(dict.fromkeys(model())), params)
    quick.close()
    slow.close()
    results(serving)


@pytest.mark.parametrize("optimizer", [ps.SGD(1), ps.Adam(1)], ids=["backed up", "deferred"])
def test_a_whole_pull_has_the_new_rows_of_a_tensor_that_is_packed_with_a_dense_one(job, optimizer):
    cluster, values = job(1, 2), {"dense": np.zeros(3), "words": np.zeros((4, 2))}
    serving = cluster.serve(optimizer, "async")
    first, second = (cluster.join(values, index)[0] for index in range(2))
    second.step({"dense": None, "words": np.ones((4, 2))})
    params = first.step({"dense": np.ones(3), "words": ps.Sparse([2], np.ones((1, 2)))})
    assert params["words"][2, 0] < params["words"][1, 0] < 0
    assert_same_params(params, second.init(values))
    first.close()
    second.close()
    results(serving)


def test_a_prefetched_lookup_has_the_values_after_the_step_and_asks_once(job):
    cluster = job(2, 1)
    serving = cluster.serve(ps.SGD(1))
    worker, _ = cluster.join({"users": ps.Table(100, 2)}, 0)
    ids, asked, isend = np.array([7, 8, 7]), [], worker._requests.scope.isend
    expected = worker.lookup("users", ids)

    class Counting:
        def __getattr__(self, name, scope=worker._requests.scope):
            return getattr(scope, name)

        def isend(self, key, *arguments, **options):
            asked.append(key)
            return isend(key, *arguments, **options)

    worker._requests.scope = Counting()
    for _ in range(3):
        worker.prefetch("users", ids)
        worker.prefetch("users", [99])
        assert_same(worker.lookup("users", ids), expected)
        worker.step({"users": ps.Sparse([7], np.ones((1, 2), np.float32))})
        expected[[0, 2]] -= 1
        asked.clear()
        assert_same(worker.lookup("users", ids), expected)
        assert not asked
    worker.step({"users": None})
    eventually(lambda: not cluster.worker(0)._engine.subjects())
    assert worker.lookup("users", []).shape == (0, 2)
    worker.close()
    results(serving)


def vectors_at(endpoint):
    return [it for it in endpoint._engine.subjects() if "vectors" in it.key]


def test_a_prefetch_for_a_step_that_never_comes_ends_with_the_worker(job):
    cluster = job(2, 1)
    serving = cluster.serve(ps.SGD())
    with cluster.join(model(), 0)[0] as worker:
        worker.prefetch("users", EVERY_ID)
        assert len(vectors_at(cluster.worker(0))) == 2
    results(serving)
    eventually(lambda: not vectors_at(cluster.worker(0)))


def test_the_answer_to_a_predecessors_prefetch_is_not_kept(job, endpoint):
    cluster = job(1, 2)
    serving = cluster.serve(ps.SGD(), "async")
    with pytest.raises(KeyError), endpoint(cluster.cluster, "worker:0", **cluster.settings) as old:
        predecessor = ps.Worker(old)
        predecessor.init(model())
        predecessor.prefetch("users", EVERY_ID)
        predecessor.lookup("users", [0])
        raise KeyError
    workers = [cluster.join(model(), index)[0] for index in range(2)]
    workers[1].step(dict.fromkeys(model()))
    # The server has answered the prefetch before it answers the second of these.
    for _ in range(3):
        workers[0].step(dict.fromkeys(model()))
        workers[0].lookup("users", [0])
    for member in (cluster.worker(0), cluster.member("ps:0")):
        eventually(lambda it=member: not vectors_at(it))
    for worker in workers:
        worker.close()
    results(serving)


def test_a_prefetch_that_a_cut_link_has_lost_is_asked_again(job):
    cluster = job(2, 1)
    serving, own = cluster.serve(ps.SGD(1)), cluster.worker(0)
    with cluster.join({"users": ps.Table(4, 1, std=0)}, 0)[0] as worker:
        worker.prefetch("users", range(4))
        own._engine.drop(own.members.index("ps:1"), "cut")
        eventually(lambda: len(vectors_at(own)) == 1 and "ps:1" in own.alive)
        worker.step({"users": ps.Sparse(range(4), np.ones((4, 1), np.float32))})
        assert worker.lookup("users", range(4)).tolist() == [[-1]] * 4
    results(serving)


def test_bad_ids_and_rows_are_named_in_that_worker_and_change_nothing(job):
    cluster = job(2, 1)
    serving = cluster.serve(ps.AdamW(groups={"[uw]*": {"weight_decay": 0}}))
    worker, params = cluster.join(model(), 0)
    good, row = gradients(worker, params, 0), np.ones((1, WIDTH), np.float32)
    for name in ("users", "words"):
        for gradient, error, message in [
            (ps.Sparse([ROWS], row), rt.ConfigError, f"the id 20000 is out of range for '{name}'"),
            (ps.Sparse([-1], row), rt.ConfigError, "the id -1 is out"),
            (ps.Sparse([2**70], row), rt.ConfigError, f"the id {2**70} is out"),
            (
                ps.Sparse(np.array([2**63], np.uint64), row),
                rt.ConfigError,
                f"the id {2**63} is out",
            ),
            (ps.Sparse([0.5], row), TypeError, "must be an array of integers"),
            (ps.Sparse([True], row), TypeError, "must be an array of integers"),
            (ps.Sparse([1, 2], row), rt.TensorMismatchError, r"must be float32 \(2, 16\)"),
            (ps.Sparse([1], row.astype(float)), rt.TensorMismatchError, "not float64"),
        ]:
            with pytest.raises(error, match=message):
                worker.step(good | {name: gradient})
    for call, error, message in [
        (lambda: worker.lookup("users", [[1], [ROWS]]), rt.ConfigError, "the id 20000 is out"),
        (lambda: worker.prefetch("users", [-5]), rt.ConfigError, "the id -5 is out"),
        (
            lambda: worker.lookup("words", [1]),
            rt.ConfigError,
            "not a table; init was given 'users'",
        ),
        (lambda: worker.step(good | {"users": row}), TypeError, "'users' is a table"),
        (lambda: worker.step({"bias": None}), rt.TensorMismatchError, "'users' is in the param"),
        (
            lambda: worker.step(good | {"bias": ps.Sparse([0], np.ones(1))}),
            rt.ConfigError,
            "AdamW with weight_decay",
        ),
        (lambda: ps.Table(0, 4), rt.ConfigError, "rows must be"),
        (lambda: ps.Table(1e6, 4), rt.ConfigError, "rows must be"),
        (lambda: ps.Table(4, 4, std=-1), rt.ConfigError, "std must be"),
    ]:
        with pytest.raises(error, match=message):
            call()
    worker.step(good)
    assert worker.global_step == 1
    worker.close()
    results(serving)


class Halving(ps.SGD):
    def update(self, name, step, param, grad, state):
        super().update(name, step, param, grad / 2, state)


@pytest.mark.parametrize(
    ("optimizer", "why"),
    [(ps.SGD(momentum=0.9), "SGD with momentum changes every row"), (Halving(), "no definition")],
)
def test_a_table_is_refused_at_init_by_an_optimizer_that_cannot_train_it(job, optimizer, why):
    cluster = job(1, 1)
    serving = cluster.serve(optimizer)
    with ps.Worker(cluster.worker(0)) as worker:
        with pytest.raises(rt.ConfigError, match=f"the table 'users' .*{why}"):
            worker.init(model())
        worker.init({"w": np.ones(2)})
    results(serving)


def test_a_table_that_no_server_can_hold_is_refused_at_once(job):
    cluster = job(1, 1)
    serving = cluster.serve(ps.SGD())
    for member in (start(cluster.join, {"users": ps.Table(10**12, 64)}, 0), *serving):
        with pytest.raises(rt.ConfigError, match="cannot hold its share of 'users'"):
            result(member)


# ---- Initial values and spread ----


def documented_row(name, seed, std, row, width):
    def mix(bits):
        bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        bits = (bits ^ bits >> 27) * 0x94D049BB133111EB % 2**64
        return bits ^ bits >> 31

    golden = 0x9E3779B97F4A7C15
    key = int.from_bytes(hashlib.sha256(f"{seed}:{name}".encode()).digest()[:8], "little")
    state = mix((key + row * golden) % 2**64)
    words = [mix((state + column * golden) % 2**64) for column in range(1, width + 1)]
    sums = [sum(word >> shift & 0xFFFF for shift in (0, 16, 32, 48)) - 131070 for word in words]
    return np.float32(sums) * (np.float32(std) / np.float32(37837.2266))


def test_initial_values_are_as_documented_for_any_number_of_servers(job):
    one, three = (run(job(servers, 1), 0)["users"] for servers in (1, 3))
    assert_same(one, three)
    assert_same(one[12345], documented_row("users", 0, 0.5, 12345, WIDTH))
    assert abs(one.mean()) < 0.005 and abs(one.std() - 0.5) < 0.005
    assert abs(np.corrcoef(one[:-1].ravel(), one[1:].ravel())[0, 1]) < 0.01


@pytest.mark.parametrize("servers", [2, 3, 4, 8])
def test_skewed_ids_are_spread_evenly(servers):
    popular = np.unique(np.random.default_rng(0).zipf(1.1, 5000) % 10**8)
    for ids in (np.arange(2000), np.arange(2000) * servers, np.arange(2000) * 1024, popular):
        shares = np.bincount(_native.owners(ids, servers), minlength=servers)
        assert shares.max() < 1.2 * len(ids) / servers


# ---- Other processes ----


def serve_and_hold_the_gil(parent, cluster):
    with rt.Endpoint(cluster, "ps:0") as endpoint:
        threading.Thread(target=ps.Server(endpoint, ps.SGD()).serve, daemon=True).start()
        parent.hear(60)
        parent.say()
        ctypes.PyDLL(None).sleep(1000)


def test_lookups_are_served_while_python_holds_the_gil_and_fail_by_name_without_a_server(
    job, remote
):
    cluster = job(1, 1)
    server = remote(serve_and_hold_the_gil, cluster.cluster)
    tracemalloc.start()
    try:
        worker, _ = cluster.join({"users": ps.Table(10**8, 4)}, 0)
        before = worker.lookup("users", [0, 10**8 - 1])
        assert tracemalloc.get_traced_memory()[1] < 2 << 20
    finally:
        tracemalloc.stop()
    server.say()
    server.hear()
    for _ in range(200):
        assert_same(worker.lookup("users", [0, 10**8 - 1]), before)
    server.kill()
    with pytest.raises(rt.PeerLostError, match="ps:0"):
        worker.lookup("users", [1])


def die_between_the_servers(parent, cluster, settings):
    worker = ps.Worker(rt.Endpoint(cluster, "worker:1", **settings))
    params = worker.init(model())
    params = worker.step(gradients(worker, params, 1))
    scope = worker._requests.scope

    class Dying:
        def isend(self, key, value, server, step=None):
            if server == "ps:1":
                os.kill(os.getpid(), signal.SIGKILL)
            send = scope.isend(key, value, server, step=step)
            send.wait()
            return send

    worker._requests.scope = Dying()
    rows = ps.Sparse(EVERY_ID, np.full((ROWS, WIDTH), 1e6, np.float32))
    worker.step({"bias": None, "words": rows, "users": rows})


@pytest.mark.slow
def test_rows_that_reached_only_one_server_leave_no_trace(job, remote, caplog):
    cluster = job(2, 2)
    serving = cluster.serve(ps.Adam(0.01))
    steady = start(train, cluster.worker(0), 4)
    remote(die_between_the_servers, cluster.cluster, cluster.settings).process.join(60 * SLOWNESS)
    eventually(lambda: "takes back step 1" in caplog.text)
    restarted, undisturbed = train(cluster.worker(1), 4), run(job(1, 2), 4)
    for params in (restarted, result(steady)):
        assert_same_params(params, undisturbed)
    results(serving)


def die_while_saving(parent, cluster, settings, options):
    def save_half(tensors, path, metadata, save_file=_checkpoint_file.save_file):
        save_file(tensors, path, metadata)
        if "-000000004-" in str(path):
            os.truncate(path, path.stat().st_size // 2)
            os.kill(os.getpid(), signal.SIGKILL)

    _checkpoint_file.save_file = save_half
    ps.Server(rt.Endpoint(cluster, "ps:1", **settings), ps.Adam(0.01), **options).serve()


@pytest.mark.slow
def test_after_a_kill_in_mid_checkpoint_tables_resume_on_other_servers(job, remote, tmp_path):
    options, cluster = {"checkpoint_dir": tmp_path, "checkpoint_every": 2}, job(2, 2)
    remote(die_while_saving, cluster.cluster, cluster.settings, options)
    survivor = cluster.serve(ps.Adam(0.01), only=[0], **options)
    for member in (*[start(train, cluster.worker(it), 9) for it in range(2)], *survivor):
        with pytest.raises(rt.PeerLostError, match="ps:1"):
            result(member)
    run(job(3, 2), 5, **options)
    resumed = run(job(1, 2), 9, **options)
    assert_same_params(resumed, run(job(2, 2), 9))
    assert_same_params(ps.load_checkpoint(tmp_path), resumed)


def serve_and_measure(parent, cluster, folder):
    def resident(field):
        return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])

    before = resident("VmRSS")
    with rt.Endpoint(cluster, "ps:0") as endpoint:
        ps.Server(endpoint, ps.SGD(), checkpoint_dir=folder).serve()
    return resident("VmHWM") - before


@pytest.mark.slow
def test_a_table_is_saved_and_read_without_a_copy(job, remote, tmp_path):
    rows, width, batch = 1 << 18, 128, 4096
    for steps in (rows // batch, 1):
        cluster = job(1, 1)
        server = remote(serve_and_measure, cluster.cluster, tmp_path)
        with cluster.join({"users": ps.Table(rows, width)}, 0)[0] as worker:
            for step in range(steps):
                ids = np.arange(batch) + step * batch
                worker.step({"users": ps.Sparse(ids, np.ones((batch, width), np.float32))})
        assert 1 < server.hear(60) / (4 * rows * width) < 1.4


def test_values_that_become_nan_do_not_rotate_away_the_last_finite_checkpoint(
    job, tmp_path, caplog
):
    options = {"checkpoint_dir": tmp_path, "checkpoint_every": 1, "checkpoint_keep": 1}
    for name in ("bias", "users"):
        cluster, folder = job(2, 1), tmp_path / name
        serving = cluster.serve(ps.SGD(), **options | {"checkpoint_dir": folder})
        with cluster.join(model(), 0)[0] as worker:
            for value in (1, 1, np.nan, 1, 1):
                row = np.full((1, WIDTH), value, np.float32)
                grads = {"bias": np.full(3, float(value)), "users": ps.Sparse([5], row)}
                worker.step(dict.fromkeys(model()) | {name: grads[name]})
        results(serving)
        assert sorted(os.listdir(folder)) == ["step-000000002", "step-000000005"]
        assert np.isfinite(ps.load_checkpoint(folder / "step-000000002")[name]).all()
        assert f"'{name}' is not finite at step 3" in caplog.text
