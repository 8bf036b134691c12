"""DTensors at both ends of a fetch. Each function runs on every one of four ranks."""

import contextlib
import itertools
import runpy
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.distributed.tensor.placement_types import _StridedShard

import rdma_transport as rt

EVERYONE = range(4)


@contextlib.contextmanager
def published(value):
    [me] = rt.endpoints()
    with me.publish("policy", value):
        dist.barrier()
        yield me
        dist.barrier()


def any_mesh_to_any_other(rank, size):
    square, line = init_device_mesh("cpu", (2, 2)), DeviceMesh("cpu", [3, 1, 0, 2])
    choices = [Replicate(), Shard(0), Shard(1)]
    places = [(square, it) for it in itertools.product(choices, repeat=2)]
    places += [(line, [it]) for it in choices]
    wholes = [torch.arange(rows * 5.0).view(rows, 5) for rows in (1, 7)]
    cases = list(itertools.product(wholes, places, places))

    def state(end, scale):
        return {
            str(index): distribute_tensor(case[0] * scale, *case[end], src_data_rank=None)
            for index, case in enumerate(cases)
        }

    with published(state(1, 1)) as me:
        out, gathered = me.fetch("policy", EVERYONE, out=state(2, 0)), me.fetch("policy", EVERYONE)
    for (name, expected), case in zip(state(2, 1).items(), cases, strict=True):
        assert torch.equal(out[name].to_local(), expected.to_local()), case
        assert (gathered[name] == case[0].numpy()).all()


def fsdp2_over_tensor_parallel(rank, size):
    def make(seed):
        torch.manual_seed(seed)
        linear = torch.nn.Linear
        return torch.nn.Sequential(linear(7, 12), linear(12, 7), torch.nn.BatchNorm1d(7))

    plan = {"0": ColwiseParallel(), "1": RowwiseParallel()}
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    trained = fully_shard(parallelize_module(make(0), mesh["tp"], plan), mesh=mesh["dp"])
    assert isinstance(trained[0].weight.placements[0], _StridedShard)
    served = parallelize_module(make(1), init_device_mesh("cpu", (4,)), plan)
    resumed = fully_shard(parallelize_module(make(2), mesh["tp"], plan), mesh=mesh["dp"])
    for source, target in ((trained, served), (served, resumed)):
        with published(source.state_dict()) as me, rt.register(target.state_dict()):
            me.fetch("policy", EVERYONE, out=target.state_dict())
        for name, tensor in target.state_dict().items():
            whole = tensor.full_tensor() if isinstance(tensor, DTensor) else tensor
            assert torch.equal(whole, make(0).state_dict()[name]), name


def autograd_is_told_of_a_fetch(rank, size):
    mesh = init_device_mesh("cpu", (4,))
    weight = distribute_tensor(torch.ones(8), mesh, [Shard(0)]).requires_grad_()
    loss = (weight * weight).sum()
    with published(torch.zeros(8)) as me:
        me.fetch("policy", 0, out=weight)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def what_is_no_box_is_refused(rank, size):
    [me], mesh, half = rt.endpoints(), init_device_mesh("cpu", (4,)), DeviceMesh("cpu", [0, 1])
    local = torch.ones(2)
    partial = DTensor.from_local(local, mesh, [Partial()])
    strided = DTensor.from_local(
        local, mesh, [_StridedShard(0, split_factor=2)], shape=(8,), stride=(1,)
    )
    uneven = DTensor.from_local(local, mesh, [Shard(0)], shape=(12,), stride=(1,))
    cases = [(partial, TypeError, "has yet to be reduced"), (strided, TypeError, "not one box")]
    cases += [(uneven, rt.ConfigError, r"has the shape \(2,\), but its placements give \(3,\)")]
    if rank >= 2:
        cases += [
            (DTensor.from_local(local, half, [Shard(0)]), TypeError, "not in the DTensor's mesh")
        ]
    for tensor, error, message in cases:
        with pytest.raises(error, match=f"'w' in the mapping: .*{message}"):
            me.publish("policy", {"w": tensor})
        with pytest.raises(error, match=message):
            me.fetch("policy", 0, out=tensor)


def ranks_of_the_example_end_on_one_step(rank, size):
    """Each rank sees the versions at another pace, as when one comes out between their fetches."""
    example = runpy.run_path(Path(__file__).parents[2] / "examples" / "serve_weights.py")
    versions = iter([[3, 6], [4, 5, 6], [4, 6], [3, 4, 6]][rank])
    with rt.Endpoint(rank=0, size=1) as trainer, rt.Endpoint(rank=0, size=1) as me:

        def ifetch(*arguments, newer_than, out):
            step = next(it for it in versions if it > newer_than)
            trainer.publish("policy", torch.full((4,), step), step=step)
            return me.ifetch(*arguments, newer_than=newer_than, out=out)

        sources, state = [me.connect(trainer.listen("127.0.0.1:0"))], torch.full((4,), 0)
        assert example["fetch_together"](SimpleNamespace(ifetch=ifetch), sources, state, 2) == 6
    assert state.tolist() == [6] * 4
