"""One embedding, trained by us, by Gloo's DDP and by TensorFlow's ParameterServerStrategy.

Each worker looks up a batch of ids, and the loss is the mean of the vectors' squares. Each turn
has processes of its own.
"""

import functools
import logging
import os
import re
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

import rdma_transport as rt
from harness.group import context, run_group
from rdma_transport import ps
from rdma_transport.bench._contender import LOOPBACK
from rdma_transport.bench._errors import BenchError
from rdma_transport.bench._pair import free_ports

WIDTH, BATCH, RATE = 32, 1024, 0.01
_WARM_UP = 300
_STEPS = 300


@dataclass(frozen=True)
class Job:
    contender: str
    rows: int
    link: str
    servers: int
    workers: int

    def batches(self, worker: int) -> Any:
        """The last is the first again, to show that its rows have been trained."""
        ids = np.random.default_rng(worker).integers(0, self.rows, (_WARM_UP + _STEPS, BATCH))
        ids[-1] = ids[0]
        return ids


def _time(step: Callable[[Any], float], batches: Any, barrier: Any) -> tuple[float, int]:
    """Seconds for a step, and the resident bytes of this process."""
    losses = [step(ids) for ids in batches[:_WARM_UP]]
    barrier.wait()
    started = time.perf_counter()
    losses += [step(ids) for ids in batches[_WARM_UP:]]
    barrier.wait()
    seconds = (time.perf_counter() - started) / _STEPS
    if not losses[-1] < losses[0]:
        raise BenchError("the embedding was not trained")
    resident = re.findall(r"VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_text())[0]
    return seconds, 1024 * int(resident)


def _torch_step(model: Any, update: Callable[[], object], ids: Any) -> float:
    loss = model(ids).square().mean()
    loss.backward()
    update()
    return float(loss.item())


def _ours(job: Job, addresses: list[str], barrier: Any, rank: int) -> Any:
    cluster = {"ps": addresses[: job.servers], "worker": addresses[job.servers :]}
    with rt.Endpoint(cluster, rank=rank, transport=job.link, stall_warning=120) as endpoint:
        if rank < job.servers:
            return ps.Server(endpoint, ps.Adagrad(RATE)).serve()
        import torch

        torch.set_num_threads(1)
        model = ps.TorchEmbedding(job.rows, WIDTH)
        if job.contender == "nn.Embedding":
            model = torch.nn.Embedding(job.rows, WIDTH, sparse=True)
        with ps.TorchWorker(endpoint, model) as worker:
            batches = torch.from_numpy(job.batches(rank - job.servers))
            return _time(functools.partial(_torch_step, model, worker.step), batches, barrier)


def _gloo(job: Job, addresses: list[str], barrier: Any, rank: int) -> Any:
    import torch
    import torch.distributed as dist

    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    torch.sparse.check_sparse_tensor_invariants.disable()
    dist.init_process_group("gloo", f"tcp://{addresses[0]}", rank=rank, world_size=job.workers)
    model = torch.nn.parallel.DistributedDataParallel(
        torch.nn.Embedding(job.rows, WIDTH, sparse=True)
    )
    optimizer = torch.optim.Adagrad(model.parameters(), RATE)

    def update() -> None:
        optimizer.step()
        optimizer.zero_grad()

    batches = torch.from_numpy(job.batches(rank))
    timed = _time(functools.partial(_torch_step, model, update), batches, barrier)
    dist.destroy_process_group()
    return timed


def _tensorflow(job: Job, addresses: list[str], done: Any, rank: int) -> Any:
    """The last process coordinates. A step is one batch for each worker, applied as it comes."""
    os.environ |= {"NO_GCE_CHECK": "true", "TF_CPP_MIN_LOG_LEVEL": "3"}
    import tensorflow as tf

    tf.get_logger().setLevel(logging.ERROR)
    spec = tf.train.ClusterSpec(
        {"ps": addresses[: job.servers], "worker": addresses[job.servers :]}
    )
    if rank < len(addresses):
        task = ("ps", rank) if rank < job.servers else ("worker", rank - job.servers)
        server = tf.distribute.Server(spec, *task, "grpc")
        return done.wait(600) and server.target
    strategy = tf.distribute.ParameterServerStrategy(
        tf.distribute.cluster_resolver.SimpleClusterResolver(spec, rpc_layer="grpc"),
        tf.distribute.experimental.partitioners.FixedShardsPartitioner(job.servers),
    )
    with strategy.scope():
        table, sums = (tf.Variable(tf.fill((job.rows, WIDTH), it)) for it in (1.0, 1e-10))

    # The workers make their own ids, and run all their steps in one call, which is the fastest way.
    @tf.function
    def train(steps: Any) -> None:
        for _ in tf.range(steps):
            ids = tf.random.uniform([BATCH], 0, job.rows, tf.int64)
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean(tf.square(tf.nn.embedding_lookup(table, ids)))
            grads = tape.gradient(loss, table.variables)
            for shard, total, grad in zip(table.variables, sums.variables, grads, strict=True):
                with tf.device(shard.device):
                    tf.raw_ops.ResourceSparseApplyAdagrad(
                        var=shard.handle,
                        accum=total.handle,
                        lr=RATE,
                        grad=grad.values,
                        indices=grad.indices,
                    )

    coordinator = tf.distribute.coordinator.ClusterCoordinator(strategy)
    for steps in (_WARM_UP // 3, _STEPS):
        started = time.perf_counter()
        for _ in range(job.workers):
            coordinator.schedule(train, (tf.constant(steps),))
        coordinator.join()
        seconds = (time.perf_counter() - started) / steps
    trained = tf.reduce_min(table.variables[0]) < 1
    done.set()
    if not trained:
        raise BenchError("the embedding was not trained")
    return seconds, 0


def measure(job: Job) -> tuple[float, int]:
    """Seconds for a step, and a worker's peak resident bytes."""
    size = job.servers + job.workers
    addresses = [f"{LOOPBACK}:{port}" for port in free_ports(size)]
    member, size, signal = {
        "Gloo": (_gloo, job.workers, context.Barrier(job.workers)),
        "TensorFlow": (_tensorflow, size + 1, context.Event()),
    }.get(job.contender, (_ours, size, context.Barrier(job.workers)))
    seconds, resident = run_group(functools.partial(member, job, addresses, signal), size)[-1]
    return seconds, resident
