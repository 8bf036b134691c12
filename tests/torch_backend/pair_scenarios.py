"""The backend as half of a pair. Gloo stands in for NCCL, and all tensors are in host memory."""

import time

import forking
import pytest
import torch
import torch.distributed as dist
import value_scenarios
from torch.nn.parallel import DistributedDataParallel

import rdma_transport as rt


def _halves(group):
    return {it.type: group._get_backend(it) for it in group._device_types}


def _check_halves(group, pair, total):
    halves = _halves(group)
    assert ",".join(f"{it}:{halves[it].name()}" for it in sorted(halves)) == pair
    for half in halves.values():
        half.allreduce([tensor := torch.tensor(dist.get_rank() + 1)]).wait()
        assert tensor == total


def _check_refusal_beside_a_slow_rank(rank):
    """No rank gives up its Gloo half before the last has made its own."""
    made = forking.shared_folder()
    make_gloo = dist.distributed_c10d.ProcessGroupGloo

    class SlowGloo(make_gloo):
        def __init__(self, *arguments, **keywords):
            super().__init__(*arguments, **keywords)
            if rank == 0:
                time.sleep(0.5)
                made.touch()

    dist.distributed_c10d.ProcessGroupGloo = SlowGloo
    with pytest.raises(ValueError, match=r"needs torch 2\.14"):
        dist.new_group(backend="cpu:gloo,cuda:rdma")
    assert made.exists()


def both_halves(rank, size, pair):
    if torch.__version__ < "2.14":
        with pytest.raises(ValueError, match=f'"{pair}" needs torch 2.14 or later'):
            forking.start_again(pair)
        assert not rt.endpoints()
        forking.start_again("cpu:rdma")
        with pytest.raises(ValueError, match=r"needs torch 2\.14"):
            dist.new_group(backend=pair)
        if pair.startswith("cpu:gloo"):
            _check_refusal_beside_a_slow_rank(rank)
        return

    forking.start_again(pair)
    world = dist.group.WORLD
    _check_halves(world, pair, 6)
    subgroup, split = dist.new_group([0, 2]), world.split_group([1] if rank == 1 else [0, 2])
    _check_halves(split, pair, 2 if rank == 1 else 4)
    if rank != 1:
        _check_halves(subgroup, pair, 4)
    [endpoint] = rt.endpoints()

    sent = endpoint.stats()["peers"][f"rank:{(rank + 1) % size}"]["bytes_sent"]
    torch.manual_seed(rank)
    model = DistributedDataParallel(torch.nn.Linear(1, 1, bias=False))
    model(torch.full((1, 1), 3.0 * rank)).backward()
    assert model.module.weight.grad.item() == pytest.approx(3)
    dist.monitored_barrier()
    now = endpoint.stats()["peers"][f"rank:{(rank + 1) % size}"]["bytes_sent"]
    assert (now > sent) == pair.startswith("cpu:rdma")
    if pair.startswith("cpu:rdma"):
        value_scenarios.through_the_dispatcher(rank, size)

    split.shutdown()
    forking.start_again("gloo")
    assert not rt.endpoints()
