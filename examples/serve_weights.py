"""An FSDP2 trainer publishes its weights, and tensor-parallel replicas fetch them.

    python examples/serve_weights.py

It needs torch. The trainer and each replica are jobs of their own, with two ranks, and the second
replica starts while the others run. All print their answer to one question, to be compared.
"""

import itertools
import multiprocessing
import sys
import tempfile
import time
from collections.abc import Callable
from multiprocessing.queues import Queue
from multiprocessing.synchronize import Event
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import rdma_transport as rt

RANKS = 2


def make_model() -> nn.Module:
    return nn.Sequential(nn.Linear(16, 64), nn.ReLU(), nn.Linear(64, 1))


@torch.no_grad()
def answer(job: str, model: nn.Module, step: int) -> None:
    value = model(torch.linspace(0, 1, 16).unsqueeze(0)).item()
    # One write, so that the lines of several processes do not mix.
    sys.stdout.write(f"step {step}: {job}, rank {dist.get_rank()}, answers {value:.6f}\n")
    sys.stdout.flush()


def train(job: str, me: rt.Endpoint, addresses: Queue, stop: Event) -> None:
    model = make_model()
    fully_shard(model, mesh=init_device_mesh("cpu", (RANKS,)), reshard_after_forward=True)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    addresses.put(me.listen())

    for step in itertools.count():
        inputs = torch.rand(64, 16)
        optimizer.zero_grad()
        nn.functional.mse_loss(model(inputs), inputs.sum(1, keepdim=True)).backward()
        optimizer.step()
        answer(job, model, step)

        # Each rank publishes its own shards. Readers get the copy, so training goes straight on.
        me.publish("policy", model.state_dict(), step=step, copy=True)

        time.sleep(0.2)  # A real model's step takes longer.
        stopping = torch.tensor(int(stop.is_set()))
        dist.broadcast(stopping, 0)
        if stopping:
            return


def fetch_together(me: rt.Endpoint, trainers: list[str], state: Any, served: int) -> int:
    """Brings all of a replica's ranks to one step after `served`, and returns that step.

    A version may come out between two ranks' fetches, so those that are behind fetch again.
    """
    step, newest = served, served + 1
    while True:
        if step < newest:
            update = me.ifetch("policy", trainers, newer_than=newest - 1, out=state)
            update.wait()
            step = update.step
        steps = [step] * dist.get_world_size()
        dist.all_gather_object(steps, step)
        newest = max(steps)
        if min(steps) == newest:
            return step


def serve(job: str, me: rt.Endpoint, addresses: list[str], versions: int, serving: Event) -> None:
    plan = {"0": ColwiseParallel(), "2": RowwiseParallel()}
    model = parallelize_module(make_model(), init_device_mesh("cpu", (RANKS,)), plan)
    trainers = [me.connect(address) for address in addresses]

    step = -1
    for _ in range(versions):
        # A state dict shares the model's memory, so there is nothing to load afterwards.
        step = fetch_together(me, trainers, model.state_dict(), step)
        answer(job, model, step)
        serving.set()


# The rest stands in for a scheduler, which starts the jobs and passes on the trainer's addresses.


def run_rank(rank: int, folder: str, job: str, work: Callable[..., None], *arguments: Any) -> None:
    dist.init_process_group("rdma", f"file://{folder}/{job}", rank=rank, world_size=RANKS)
    with rt.Endpoint(rank=0, size=1, name=f"{job}:{rank}") as me:
        work(job, me, *arguments)
    dist.destroy_process_group()


def main() -> None:
    context = multiprocessing.get_context("fork")
    listening, serving, stop = context.Queue(), context.Event(), context.Event()
    with tempfile.TemporaryDirectory() as folder:

        def start(*job: Any) -> torch.multiprocessing.ProcessContext:
            return torch.multiprocessing.start_processes(
                run_rank, (folder, *job), RANKS, join=False, daemon=True, start_method="fork"
            )

        def finish(job: torch.multiprocessing.ProcessContext) -> None:
            while not job.join():
                pass

        trainer = start("trainer", train, listening, stop)
        addresses = [listening.get(timeout=120) for _ in range(RANKS)]
        early = start("early", serve, addresses, 10, serving)
        serving.wait(120)
        late = start("late", serve, addresses, 3, serving)
        finish(early)
        finish(late)
        stop.set()
        finish(trainer)


if __name__ == "__main__":
    main()
