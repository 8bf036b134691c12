"""Each function runs on every rank, which works out for itself what the others hold."""

import datetime
import functools
import itertools
import threading

import forking
import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from renamed import all_gather_single, reduce_scatter_single
from torch.distributed import ReduceOp
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor

import rdma_transport as rt
from rdma_transport._core import GROUP_LIMITS
from support import eventually

ARITHMETIC = {
    ReduceOp.SUM: torch.add,
    ReduceOp.PRODUCT: torch.mul,
    ReduceOp.MIN: torch.minimum,
    ReduceOp.MAX: torch.maximum,
}
BITWISE = {
    ReduceOp.BAND: torch.bitwise_and,
    ReduceOp.BOR: torch.bitwise_or,
    ReduceOp.BXOR: torch.bitwise_xor,
}
INTEGERS = [torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64]
REALS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
REDUCTIONS = [
    *itertools.product([*ARITHMETIC, *BITWISE], INTEGERS),
    *itertools.product([*ARITHMETIC, ReduceOp.AVG], REALS),
    *itertools.product([ReduceOp.SUM], [torch.complex64, torch.complex128]),
]


def values(shape, seed, dtype=torch.float32):
    generator = torch.Generator().manual_seed(seed)
    if dtype in INTEGERS:
        bound = 2 if dtype == torch.bool else 100
        return torch.randint(1 - bound, bound, shape, generator=generator).to(dtype)
    return torch.randn(shape, generator=generator, dtype=dtype if dtype.is_complex else None).to(
        dtype
    )


def reduced(op, tensors):
    if tensors[0].dtype in REALS[:2]:
        return reduced(op, [it.float() for it in tensors]).to(tensors[0].dtype)
    if op == ReduceOp.AVG:
        total = reduced(ReduceOp.SUM, tensors)
        return total / torch.full_like(total, len(tensors))
    return functools.reduce({**ARITHMETIC, **BITWISE}[op], tensors)


def assert_equal(got, expected):
    torch.testing.assert_close(got, expected, rtol=0, atol=0)


def dense(tensor):
    return tensor.clone(memory_format=torch.contiguous_format)


def strided(tensor):
    return torch.stack([tensor, torch.zeros_like(tensor)], dim=-1)[..., 0]


def shorten_segments():
    GROUP_LIMITS.update(small=256, segment=1024)
    forking.start_again("rdma")


def every_operation_and_dtype(rank, size):
    shorten_segments()
    for (op, dtype), length in itertools.product(REDUCTIONS, (3, 307)):
        every = [values((size, length), seed, dtype) for seed in range(size)]
        expected = reduced(op, every)
        tensor, part = every[rank].clone(), torch.empty(length, dtype=dtype)
        reduce_scatter_single(part, tensor, op)
        assert_equal(part, expected[rank])
        dist.all_reduce(tensor, op)
        assert_equal(tensor, expected)

    # A rank that flushes subnormals to zero gets the same bits, and keeps its mode.
    flushing = torch.set_flush_denormal(rank == 0) and rank == 0
    tiny = torch.ones(20, dtype=torch.int32)
    dist.all_reduce(tiny.view(torch.float32))
    assert tiny.tolist() == [size] * 20
    assert (tiny.view(torch.float32) * 1).view(torch.int32).any() != flushing


def _check_collectives(shape, lay_out, later, group=None):
    rank, size = dist.get_rank(group), dist.get_world_size(group)
    every = [values(shape, seed) for seed in range(size)]
    grid = [[values(shape, 10 * source + it) for it in range(size)] for source in range(size)]
    column = [row[rank] for row in grid]
    total, root = sum(every), size // 2

    def call(collective, *arguments, **keywords):
        work = collective(*arguments, group=group, async_op=later, **keywords)
        assert work.wait() and work.is_completed() if later else work is None

    def mine():
        return lay_out(every[rank])

    def blank(*more):
        return lay_out(torch.zeros((*more, *shape)))

    def blanks():
        return [blank() for _ in range(size)]

    def row():
        return [lay_out(it) for it in grid[rank]]

    call(dist.all_reduce, tensor := mine())
    assert_equal(tensor, total)
    call(dist.reduce, tensor := mine(), group_dst=root)
    assert_equal(tensor, total if rank == root else every[rank])
    call(dist.broadcast, tensor := mine(), group_src=root)
    assert_equal(tensor, every[root])
    call(dist.all_gather, outs := blanks(), mine())
    assert_equal(outs, every)
    call(all_gather_single, out := blank(size), mine())
    assert_equal(out, torch.stack(every))
    call(dist.gather, mine(), outs := blanks() if rank == root else None, group_dst=root)
    assert_equal(outs or every, every)
    call(dist.scatter, out := blank(), row() if rank == root else None, group_src=root)
    assert_equal(out, grid[root][rank])
    call(dist.reduce_scatter, out := blank(), row())
    assert_equal(out, sum(column))
    call(reduce_scatter_single, out := blank(), lay_out(torch.stack(grid[rank])))
    assert_equal(out, sum(column))
    call(dist.all_to_all, outs := blanks(), row())
    assert_equal(outs, column)
    call(dist.all_to_all_single, out := blank(size), lay_out(torch.stack(grid[rank])))
    assert_equal(out, torch.stack(column))
    call(dist.barrier)


def _check_uneven_parts(rank, size):
    def part(source, target):
        return values(((source + 2 * target) % 4, 90), 10 * source + target)

    outgoing, incoming = (
        [part(rank, it) for it in range(size)],
        [part(it, rank) for it in range(size)],
    )
    out = torch.zeros_like(torch.cat(incoming))
    dist.all_to_all_single(out, torch.cat(outgoing), [*map(len, incoming)], [*map(len, outgoing)])
    assert_equal(out, torch.cat(incoming))

    every = [part(0, it) for it in range(size)]
    dist.all_gather(outs := [torch.zeros_like(it) for it in every], every[rank])
    assert_equal(outs, every)
    dist.reduce_scatter(out := torch.zeros_like(every[rank]), [it * (rank + 1) for it in every])
    assert_equal(out, sum(every[rank] * (it + 1) for it in range(size)))


def _check_objects(rank, size):
    things = [{"rank": it, "text": "x" * 1000 * it} for it in range(size)]
    dist.all_gather_object(got := [None] * size, things[rank])
    assert got == things
    dist.broadcast_object_list(got := [things[rank], rank], src=size - 1)
    assert got == [things[-1], size - 1]
    dist.scatter_object_list(got := [None], None if rank else things)
    assert got == [things[rank]]
    dist.gather_object(things[rank], got := None if rank else [None] * size)
    assert rank or got == things


def _check_sparse(rank, size):
    every = [values((6, 3), seed, torch.int64) for seed in range(size)]
    for seed, tensor in enumerate(every):
        tensor[seed:] = 0
    for dimensions in (1, 2):
        dist.all_reduce(tensor := every[rank].to_sparse(dimensions))
        assert_equal(tensor.to_dense(), sum(every))


def _check_coalesced(rank, size):
    world = dist.group.WORLD
    every = [[values((size, length), seed) for length in (1, 200)] for seed in range(size)]
    totals = [sum(it) for it in zip(*every, strict=True)]
    dist.all_reduce_coalesced(tensors := [strided(it) for it in every[rank]])
    assert_equal(tensors, totals)
    outs = [[torch.zeros_like(it) for it in every[0]] for _ in every]
    dist.all_gather_coalesced(outs, every[rank])
    assert_equal(outs, every)
    # These reach the backend from C++.
    got = functional.all_gather_into_tensor_coalesced(every[rank], world)
    assert_equal([it.wait() for it in got], [torch.cat(it) for it in zip(*every, strict=True)])
    got = functional.reduce_scatter_tensor_coalesced(every[rank], "sum", [0, 0], world)
    assert_equal([it.wait()[0] for it in got], [it[rank] for it in totals])
    assert_equal(functional.all_reduce(every[rank][1], "sum", world).wait(), totals[1])


def every_collective(rank, size):
    _check_collectives((70_001,), dense, later=False)
    shorten_segments()
    for shape, lay_out, later in [
        ((), dense, False),
        ((0, 3), dense, True),
        ((7,), strided, False),
        ((31, 41), dense, True),
        ((31, 41), strided, True),
    ]:
        _check_collectives(shape, lay_out, later)
    _check_uneven_parts(rank, size)
    _check_objects(rank, size)
    _check_sparse(rank, size)
    _check_coalesced(rank, size)


def through_the_dispatcher(rank, size):
    """For half of a pair, whose work torch wraps in one that can only be waited for."""
    _check_collectives((31, 41), strided, later=False)
    _check_objects(rank, size)
    _check_sparse(rank, size)
    _check_coalesced(rank, size)
    work = dist.irecv(out := torch.zeros(1), (rank - 1) % size)
    dist.send(torch.full((1,), float(rank)), (rank + 1) % size)
    assert work.wait() and out == (rank - 1) % size


def sends_and_receives(rank, size):
    after, before = (rank + 1) % size, (rank - 1) % size
    for shape, lay_out in itertools.product([(), (0,), (5, 3), (300, 301)], [dense, strided]):
        sends = [dist.isend(lay_out(values(shape, rank + tag)), after, tag=tag) for tag in (7, 9)]
        for tag in (9, 7):
            out = lay_out(torch.zeros(shape))
            assert dist.recv(out, before, tag=tag) == before
            assert_equal(out, values(shape, before + tag))
        assert all(work.wait() for work in sends)

        outs = [lay_out(torch.zeros(shape)) for _ in range(2)]
        batch = [dist.P2POp(dist.isend, values(shape, rank + it), after) for it in range(2)]
        batch += [dist.P2POp(dist.irecv, out, before) for out in outs]
        for work in dist.batch_isend_irecv(batch):
            work.get_future().wait()
        assert_equal(outs, [values(shape, before + it) for it in range(2)])

    if rank:
        dist.send(torch.full((2, 3), rank), 0)
        dist.send_object_list([("from", rank)], 0)
        return
    for source in range(1, size):
        work = dist.irecv(out := strided(torch.zeros(6, dtype=torch.int64)), source)
        while not work.is_completed():
            pass
        assert out.tolist() == [source] * 6
        dist.recv_object_list(got := [None], source)
        assert got == [("from", source)]


def subgroups(rank, size):
    listed = [[3, 1], [0, 2, 3], [0, 1, 2, 3], [2]]
    if torch.__version__ >= "2.13":
        groups = [dist.new_group(it, sort_ranks=False) for it in listed]
    else:
        listed = [sorted(it) for it in listed]
        groups = [dist.new_group(it) for it in listed]
    mine = [(it, group) for it, group in zip(listed, groups, strict=True) if rank in it]
    failures = []

    def check(members, group):
        try:
            assert group._links is dist.group.WORLD._links
            dist.all_gather_object(got := [None] * len(members), rank, group)
            assert got == members
            _check_collectives((5, 7), dense, later=bool(rank % 2), group=group)
            if rank != members[0]:
                dist.send(torch.tensor(rank), members[0], group)
                return
            out = torch.tensor(0)
            heard = {dist.recv(out, group=group): int(out) for _ in members[1:]}
            assert heard == {it: it for it in members[1:]}
        except BaseException as error:
            failures.append(error)

    threads = [threading.Thread(target=check, args=it) for it in mine]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    if failures:
        raise failures[0]
    dist.destroy_process_group(groups[2])
    _check_collectives((3,), dense, later=False)


def work_in_flight(rank, size):
    tensor = torch.ones(100_000)
    works = [dist.all_reduce(tensor, async_op=True) for _ in range(5)]
    dist.all_reduce(tensor)
    assert all(work.wait() for work in works)
    assert_equal(tensor, torch.full_like(tensor, size**6))

    def reduce_again(future):
        return dist.all_reduce(future.value()[0], async_op=True).get_future().wait()[0]

    # The callback is in place before the others come, so a thread of the backend's runs it.
    if rank:
        dist.recv(torch.zeros(1), 0)
    future = dist.all_reduce(torch.ones(2), async_op=True).get_future().then(reduce_again)
    for other in range(1, size) if rank == 0 else ():
        dist.send(torch.zeros(1), other)
    assert future.wait().tolist() == [size**2] * 2

    dist.group.WORLD.allreduce(tensor := torch.tensor(rank), ReduceOp.MAX).wait()
    assert tensor == size - 1


def dropped_work(rank, size):
    """Nobody keeps the handles, and the results still come."""
    sparse, spaced = torch.eye(3).to_sparse(), strided(torch.ones(50_000))
    for tensor in (sparse, spaced):
        dist.all_reduce(tensor, async_op=True)
    dist.barrier()
    assert_equal(spaced, torch.full((50_000,), float(size)))
    eventually(lambda: sparse.values().tolist() == [size] * 3)


def seen_from_outside(rank, size):
    dist.all_reduce(torch.ones(100_000))
    [endpoint] = rt.endpoints()
    assert endpoint.name == f"rank:{rank}"
    assert rt.stats()["peers"][f"rank:{1 - rank}"]["bytes_received"] >= 400_000

    # Rank 1 joins in only after rank 0's marker, so an event that lasts for its work covers that.
    with torch.profiler.profile() as profile:
        if rank:
            dist.recv(torch.zeros(1), 0)
        work = dist.all_reduce(torch.ones(2), async_op=True)
        if not rank:
            with torch.profiler.record_function("marker"):
                pass
            dist.send(torch.zeros(1), 1)
        work.wait()
        with pytest.raises(dist.DistBackendError):
            dist.broadcast(torch.ones(1 + rank), 0)
    spans = {it.name: it.time_range for it in profile.events()}
    assert "rdma:broadcast" in spans
    if not rank:
        event, marker = spans["rdma:all_reduce"], spans["marker"]
        assert event.start < marker.start < marker.end < event.end < spans["rdma:broadcast"].start


def a_second_world(rank, size):
    """It finds the first one's keys in the store, as it does under torchrun."""
    store = dist.distributed_c10d._get_default_store()
    for _ in range(2):
        work = dist.all_reduce(tensor := torch.ones(100_000), async_op=True)
        dist.destroy_process_group()
        assert work.is_success() and tensor[-1] == size
        assert not [it for it in threading.enumerate() if it.name == "rdma_transport torch"]
        timeout = datetime.timedelta(seconds=30)
        dist.init_process_group("rdma", store=store, rank=rank, world_size=size, timeout=timeout)
    _check_collectives((3,), dense, later=False)


def wrapped_tensors(rank, size):
    def pending():
        return functional.all_reduce(torch.arange(6.0).view(3, 2), "sum", dist.group.WORLD)

    total = size * torch.arange(6.0).view(3, 2)
    for later in (False, True):
        whole, last = pending(), pending()[-1]
        assert type(whole) is type(last) is functional.AsyncCollectiveTensor
        works = [dist.all_reduce(it, async_op=later) for it in (whole, last)]
        assert all(work.wait() for work in works if later)
        assert_equal([whole + 0, last + 0], [size * total, size * total[-1]])
    if rank == 0:
        dist.send(pending()[1:], 1)
    else:
        dist.recv(out := pending()[:2], 0)
        assert_equal(out + 0, total[1:])

    mesh = dist.device_mesh.init_device_mesh("cpu", (size,))
    replicated = distribute_tensor(torch.ones(4), mesh, [Replicate()])
    dist.group.WORLD.allreduce([replicated[2:]]).wait()
    assert replicated.to_local().tolist() == [1, 1, size, size]
    for placement in (Shard(0), Partial()):
        with pytest.raises(TypeError, match=r"to_local.*full_tensor"):
            dist.group.WORLD.allreduce(
                [DTensor.from_local(torch.ones(4), mesh, [placement])]
            ).wait()


def held_during_work(rank, size):
    """Rank 1 waits for a word before it joins in, so rank 0's work is pending or queued."""
    tensors = [torch.ones(100_000) for _ in range(5)]
    if rank == 1:
        dist.recv(torch.zeros(1), 0, tag=1)
    works = [dist.all_reduce(tensors[0], async_op=True)]
    works.append(dist.all_gather([tensors[1], torch.ones(100_000)], tensors[2], async_op=True))
    for tensor, sender in ((tensors[3], 0), (tensors[4], 1)):
        works.append((dist.isend if rank == sender else dist.irecv)(tensor, 1 - rank))
    if rank == 0:
        assert not any(it.untyped_storage().resizable() for it in tensors)
        dist.send(torch.zeros(1), 1, tag=1)
    assert all(work.wait() for work in works)
    assert all(it.untyped_storage().resizable() for it in tensors)

    failing = dist.all_reduce(tensors[0][rank:], async_op=True)
    with pytest.raises(dist.DistBackendError):
        failing.wait()
    assert tensors[0].untyped_storage().resizable()


def versions_as_with_gloo(rank, size):
    """Whether each call tells autograd of its write, as seen with Gloo in torch 2.13."""

    def pair():
        return [torch.ones(2), torch.ones(2)]

    for told, call in [
        (False, dist.all_reduce),
        (False, lambda it: dist.broadcast(it, 0)),
        (False, lambda it: dist.reduce(it, 0)),
        (False, lambda it: dist.scatter(it, None if rank else pair(), 0)),
        (False, lambda it: dist.all_to_all_single(it, torch.ones(2))),
        (False, lambda it: dist.recv(it, 0) if rank else dist.send(it, 1)),
        (True, lambda it: dist.all_gather([it, torch.ones(2)], torch.ones(2))),
        (True, lambda it: all_gather_single(it, torch.ones(1))),
        (not rank, lambda it: dist.gather(torch.ones(2), None if rank else [it, torch.ones(2)], 0)),
        (True, lambda it: dist.reduce_scatter(it, pair())),
        (True, lambda it: reduce_scatter_single(it, torch.ones(4))),
        (True, lambda it: dist.all_to_all([it, torch.ones(2)], pair())),
    ]:
        call(tensor := torch.ones(2))
        assert (tensor._version > 0) == told, call
