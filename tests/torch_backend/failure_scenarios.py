"""Each function runs on every rank."""

import contextlib
import os
import signal
import threading
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from renamed import all_gather_single
from torch.nn.parallel import DistributedDataParallel


def fails(words):
    return pytest.raises(dist.DistBackendError, match=words)


def assert_in_step(size, group=None):
    dist.all_reduce(tensor := torch.ones(1), group=group)
    assert tensor == size


def disagreements(rank, size):
    odd = rank == size - 1
    with fails(r"all_reduce of float32 \(3,\)") as caught:
        dist.all_reduce(torch.ones(3 if odd else 2))
    assert f"rank:{size - 1}" in str(caught.value)
    with fails("called barrier"):
        dist.barrier() if odd else dist.broadcast(torch.ones(100_000), 0)

    work = dist.all_reduce(torch.ones(2, dtype=torch.int32 if odd else None), async_op=True)
    with pytest.raises(RuntimeError, match="int32"):
        work.get_future().wait()
    assert not work.is_success() and "int32" in str(work.exception())

    with fails("the output is float32 .1,., which does not fit"):
        all_gather_single(torch.ones(1 if odd else size), torch.ones(1))
    with fails("rows do not add up to the input's 3"):
        rows = [1 + odd] * size
        dist.all_to_all_single(torch.ones(size), torch.ones(size), None, rows)
    with fails("op must be one of .* not 'PREMUL_SUM'"):
        dist.all_reduce(torch.ones(1), dist._make_nccl_premul_sum(2.0))
    with fails("the root must be from 0"):
        dist.broadcast(torch.ones(1), group_src=size)
    with pytest.raises(TypeError, match="host memory") if odd else fails("host memory"):
        dist.all_reduce(torch.ones(1, device="meta" if odd else "cpu"))
    with pytest.raises(ValueError, match="a rank must be from 0"):
        dist.isend(torch.ones(1), group_dst=-1)
    assert_in_step(size)

    if rank == 0:
        dist.send(torch.arange(3), 1)
    if rank == 1:
        with fails(r"\(3,\).*\(4,\)"):
            dist.recv(torch.zeros(4, dtype=torch.int64), 0)
        dist.recv(out := torch.zeros(3, dtype=torch.int64), 0)
        assert out.tolist() == [0, 1, 2]


def time_outs(rank, size):
    hasty = dist.new_group(timeout=timedelta(seconds=0.3))
    moment = timedelta(seconds=0.05)
    if rank == 0:
        with fails("timeout came after .* waiting for rank:1"):
            dist.all_reduce(torch.ones(1), group=hasty)
        with fails("waiting for rank:1"):
            if torch.__version__ >= "2.13":
                dist.barrier(timeout=moment)
            else:
                dist.group.WORLD.monitored_barrier(moment)
        with fails("waiting for rank:1"):
            dist.group.WORLD.monitored_barrier(moment)
        with fails("from rank:1 timed out after 0.3 s"):
            dist.recv(torch.ones(1), 1, hasty)
        with pytest.raises(RuntimeError, match=r"to rank:1 timed out after 0\.3 s"):
            dist.isend(torch.ones(100_000), 1, hasty).get_future().wait()
        works = [dist.irecv(out := torch.zeros(1), 1), dist.barrier(async_op=True)]
        for work in works:
            with fails("timed out after 0.05 s"):
                work.wait(moment)
            assert not work.is_completed()
        dist.send(torch.ones(1), 1)
        assert all(work.wait() for work in works) and out == 5
    else:
        dist.recv(torch.ones(1), 0)
        with fails("waiting for rank:1"):
            dist.all_reduce(torch.ones(1), group=hasty)
        for _ in range(2):
            with fails("waiting for rank:1"):
                dist.barrier()
        dist.send(torch.full((1,), 5.0), 0)
        dist.barrier()
    hasty.set_timeout(timedelta(seconds=60))
    assert_in_step(size, hasty)


def an_absent_rank(rank, size):
    store = dist.distributed_c10d._get_default_store()
    dist.destroy_process_group()
    with fails("timed out after 0.2 s waiting for rank:1, rank:2"):
        dist.init_process_group("rdma", None, timedelta(seconds=0.2), 3, 0, store)
    dist.init_process_group("rdma", store=store, rank=0, world_size=1)


def an_aborted_group(rank, size):
    group = dist.new_group()
    if rank == 0:
        works = [dist.barrier(group, async_op=True), dist.irecv(torch.ones(1), 1, group)]
        group.abort()
        for work in works:
            with fails("rank:0 (gave up|aborted)"):
                work.wait()
        with fails("has been destroyed"):
            dist.barrier(group)
    dist.barrier()
    if rank == 1:
        with fails("rank:0 gave up .* destroyed"):
            dist.barrier(group)


def aborted_by_a_watchdog(rank, size):
    group = dist.new_group()
    if rank == 0:
        threading.Timer(0.2, group.abort).start()
        with fails("destroyed"):
            dist.all_reduce(torch.ones(1), group=group)
    assert_in_step(size)


def death_in_ddp(rank, size, moment):
    model = torch.nn.Sequential(*(torch.nn.Linear(200, 200) for _ in range(4)))
    parallel = DistributedDataParallel(model, bucket_cap_mb=0.1)
    survivors = dist.new_group(range(size - 1))

    def die(*_):
        os.kill(os.getpid(), signal.SIGKILL)

    with pytest.raises(RuntimeError, match=f"rank:{size - 1} is lost"):
        for step in range(5):
            if step == 3 and rank == size - 1:
                die() if moment == "between steps" else model[1].weight.register_hook(die)
            parallel(torch.ones(2, 200)).sum().backward()
    assert step == 3
    with contextlib.suppress(dist.DistBackendError):
        dist.barrier()
        pytest.fail("a barrier passed without the dead rank")
    assert_in_step(size - 1, survivors)
