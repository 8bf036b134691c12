"""For torchrun. It never imports rdma_transport, so torch must find the backend by itself."""

import copy
import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.pipelining import PipelineStage, Schedule1F1B
from torch.nn.functional import mse_loss
from torch.nn.parallel import DistributedDataParallel


def report(name, gradients, reference):
    expected = [it.grad for it in reference.parameters()]
    assert all(it.abs().max() > 1e-6 for it in expected)
    torch.testing.assert_close(gradients, expected, rtol=1e-9, atol=1e-12)
    sys.stdout.write(f"{name} agrees on rank {dist.get_rank()}\n")
    sys.stdout.flush()


def check_ddp(model, inputs, targets, reference, group=None):
    parallel = DistributedDataParallel(model, bucket_cap_mb=0.1, process_group=group)
    # The buckets are made afresh after the first step.
    for _ in range(3):
        parallel.zero_grad()
        mse_loss(parallel(inputs), targets).backward()
    report("DDP beside Gloo" if group else "DDP", [it.grad for it in model.parameters()], reference)


def check_fsdp(model, inputs, targets, reference):
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    for part in [*model, model]:
        fully_shard(part, mesh=mesh)
    mse_loss(model(inputs), targets).backward()
    report("FSDP2", [it.grad.full_tensor() for it in model.parameters()], reference)


def check_pipeline(model, inputs, targets, reference):
    rank, size = dist.get_rank(), dist.get_world_size()
    stage = PipelineStage(model[rank], rank, size, torch.device("cpu"))
    schedule = Schedule1F1B(stage, n_microbatches=4, loss_fn=mse_loss)
    schedule.step(inputs) if rank == 0 else schedule.step(target=targets)
    report("1F1B", [it.grad for it in model[rank].parameters()], reference[rank])


def check_sparse_ddp(rank, size):
    table, words = nn.Embedding(9, 3, sparse=True), torch.randint(9, (size, 4))
    reference = copy.deepcopy(table)
    reference(words).square().mean().backward()
    parallel = DistributedDataParallel(table)
    parallel(words[rank]).square().mean().backward()
    reference.weight.grad = reference.weight.grad.to_dense()
    report("sparse DDP", [table.weight.grad.to_dense()], reference)


def main():
    dist.init_process_group("rdma")
    rank, size = dist.get_rank(), dist.get_world_size()
    torch.manual_seed(0)
    torch.set_default_dtype(torch.float64)
    model = nn.Sequential(*(nn.Sequential(nn.Linear(131, 131), nn.Tanh()) for _ in range(size)))
    inputs, targets = torch.randn(2, 4 * size, 131)
    reference = copy.deepcopy(model)
    mse_loss(reference(inputs), targets).backward()

    shard = inputs.chunk(size)[rank], targets.chunk(size)[rank]
    check_ddp(copy.deepcopy(model), *shard, reference)
    check_fsdp(copy.deepcopy(model), *shard, reference)
    dist.destroy_process_group()

    dist.init_process_group("gloo")
    group = dist.new_group(backend="rdma")
    check_ddp(copy.deepcopy(model), *shard, reference, group)
    dist.destroy_process_group()

    dist.init_process_group("rdma")
    check_pipeline(copy.deepcopy(model), inputs, targets, reference)
    check_sparse_ddp(rank, size)
    # It is left to the backend to end the group, with this still under way.
    dist.all_reduce(torch.ones(1 << 20), async_op=True).get_future().then(lambda it: it.value())


main()
