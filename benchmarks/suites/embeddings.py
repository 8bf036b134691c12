"""One embedding, trained by us, by Gloo's DDP and by TensorFlow's ParameterServerStrategy.

Each worker looks up a batch of ids, and the loss is the mean of the vectors' squares.
"""

import functools
from collections.abc import Callable
from time import perf_counter
from typing import Any

import numpy as np

from benchmarks import machine
from benchmarks.launch import Job
from benchmarks.member import Member
from benchmarks.suites.ps import MEMORY, SERVERS, STEPS, WORKERS, endpoint, run_server, time_steps
from benchmarks.suites.tensorflow import VARIABLES
from benchmarks.tables import Row, Table, size, turns_of, versus
from benchmarks.turns import LINKS, Contest, Runs
from rdma_transport import ps
from rdma_transport.bench import BenchError

REPEATS, SECONDS = 7, 0.75

_ROWS, _WIDTH, _BATCH, _RATE = 2_000_000, 32, 1024, 0.01
_STEPS_A_SECOND = 200
_STEP, _PEAK = "A step", "A worker's peak"
_TABLE, _LARGE, _COPY = "`TorchEmbedding`", "`TorchEmbedding`, ten times the rows", "`nn.Embedding`"
_PEAKS = {
    "A worker's peak with `TorchEmbedding`, and with ten times the rows": (_TABLE, _LARGE),
    "A worker's peak with `nn.Embedding(sparse=True)`": (_COPY,),
}


def _steps(member: Member) -> int:
    return max(1, round(_STEPS_A_SECOND * member.seconds))


def _train(model: Any, update: Callable[[], object], rows: int, member: Member) -> None:
    import torch

    torch.set_num_threads(1)
    random = np.random.default_rng(member.rank)

    def batches(count: int) -> Any:
        return torch.from_numpy(random.integers(0, rows, (count, _BATCH)))

    def step(ids: Any) -> float:
        loss = model(ids).square().mean()
        loss.backward()
        update()
        return float(loss.item())

    def turn(row: str) -> float:
        if row == _PEAK:
            return machine.memory("VmHWM")
        ids = iter(batches(1 + _steps(member)))
        return time_steps(lambda: step(next(ids)), _steps(member))

    warm_up = batches(2 * _steps(member))
    losses = [step(ids) for ids in (*warm_up, warm_up[0])]
    if not losses[-1] < losses[0]:
        raise BenchError("the embedding was not trained")
    member.serve(turn)


def _ours(kind: str, link: str, member: Member) -> None:
    with endpoint(link, member) as me:
        if member.rank < SERVERS:
            return run_server(ps.Server(me, ps.Adagrad(_RATE)).serve, member, None)
        import torch

        rows = 10 * _ROWS if kind == _LARGE else _ROWS
        if kind == _COPY:
            model = torch.nn.Embedding(rows, _WIDTH, sparse=True)
        else:
            model = ps.TorchEmbedding(rows, _WIDTH)
        with ps.TorchWorker(me, model) as worker:
            _train(model, worker.step, rows, member)


def _gloo(member: Member) -> None:
    import torch
    import torch.distributed as dist

    torch.sparse.check_sparse_tensor_invariants.disable()
    store = f"file://{member.folder}/store"
    dist.init_process_group("gloo", store, rank=member.rank, world_size=WORKERS)
    model = torch.nn.parallel.DistributedDataParallel(
        torch.nn.Embedding(_ROWS, _WIDTH, sparse=True)
    )
    optimizer = torch.optim.Adagrad(model.parameters(), _RATE)

    def update() -> None:
        optimizer.step()
        optimizer.zero_grad()

    _train(model, update, _ROWS, member)
    dist.destroy_process_group()


def _tensorflow(member: Member) -> None:
    """The last process coordinates. A step is one batch for each worker, applied as it comes."""
    import tensorflow as tf

    rank, addresses = member.rank, member.addresses[:-1]
    spec = tf.train.ClusterSpec({"ps": addresses[:SERVERS], "worker": addresses[SERVERS:]})
    if rank < len(addresses):
        task = ("ps", rank) if rank < SERVERS else ("worker", rank - SERVERS)
        tf.distribute.Server(spec, *task, "grpc")
        return member.serve()
    strategy = tf.distribute.ParameterServerStrategy(
        tf.distribute.cluster_resolver.SimpleClusterResolver(spec, rpc_layer="grpc"),
        tf.distribute.experimental.partitioners.FixedShardsPartitioner(SERVERS),
    )
    with strategy.scope():
        table, sums = (tf.Variable(tf.fill((_ROWS, _WIDTH), it)) for it in (1.0, 1e-10))

    # The workers make their own ids, and run all their steps in one call, which is the fastest way.
    @tf.function
    def train(steps: Any) -> None:
        for _ in tf.range(steps):
            ids = tf.random.uniform([_BATCH], 0, _ROWS, tf.int64)
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean(tf.square(tf.nn.embedding_lookup(table, ids)))
            grads = tape.gradient(loss, table.variables)
            for shard, total, grad in zip(table.variables, sums.variables, grads, strict=True):
                with tf.device(shard.device):
                    tf.raw_ops.ResourceSparseApplyAdagrad(
                        var=shard.handle,
                        accum=total.handle,
                        lr=_RATE,
                        grad=grad.values,
                        indices=grad.indices,
                    )

    coordinator = tf.distribute.coordinator.ClusterCoordinator(strategy)

    def turn(row: str) -> float:
        started = perf_counter()
        for _ in range(WORKERS):
            coordinator.schedule(train, (tf.constant(_steps(member)),))
        coordinator.join()
        return (perf_counter() - started) / _steps(member)

    turn(_STEP)
    if not tf.reduce_min(table.variables[0]) < 1:
        raise BenchError("the embedding was not trained")
    member.serve(turn)


def measure(contest: Contest) -> None:
    both, processes = [_STEP, _PEAK], SERVERS + WORKERS
    entries = {
        f"{kind} ({link})": (Job(functools.partial(_ours, kind, link), processes), both)
        for link in LINKS
        for kind in (_TABLE, _LARGE, _COPY)
    }
    entries["Gloo"] = Job(_gloo, WORKERS, {"GLOO_SOCKET_IFNAME": "lo"}), [_STEP]
    entries["TensorFlow"] = Job(_tensorflow, processes + 1, VARIABLES), [_STEP]
    contest.run(entries)


def tables(runs: Runs) -> list[Table]:
    rows = [
        Row(_TABLE, "Gloo's DDP", _STEP, ["Gloo"], _TABLE),
        Row(_TABLE, "TensorFlow", _STEP, ["TensorFlow"], _TABLE),
        Row(_LARGE, "2,000,000 rows", _STEP, [_TABLE], _LARGE),
        Row("`nn.Embedding(sparse=True)`", "Gloo's DDP", _STEP, ["Gloo"], _COPY),
    ]
    memory = [[MEMORY, *LINKS]]
    for label, kinds in _PEAKS.items():
        peaks = [[size(turns_of(runs, kind, link, _PEAK)) for kind in kinds] for link in LINKS]
        memory.append([label, *(", ".join(filter(None, it)) for it in peaks)])
    return [versus(STEPS, runs, rows), memory]
