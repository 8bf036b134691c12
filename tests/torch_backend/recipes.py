"""Everyday uses of torch.distributed. Each runs on every rank, and returns what it computed."""

import copy
import os
from types import SimpleNamespace
from unittest import mock

import forking
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
import torch.distributed.checkpoint as dcp
import torch.distributed.nn.functional as differentiable
from accelerate import Accelerator
from accelerate.state import AcceleratorState
from torch import nn
from torch.distributed.algorithms import Join
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, post_localSGD_hook
from torch.distributed.algorithms.ddp_comm_hooks import powerSGD_hook as power_sgd
from torch.distributed.algorithms.model_averaging.averagers import PeriodicModelAverager
from torch.distributed.checkpoint import state_dict as state_dicts
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import PostLocalSGDOptimizer, ZeroRedundancyOptimizer
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel as DDP
from transformers import Trainer, TrainingArguments

import rdma_transport as rt

WIDTH = 8


def compare(rank, size, name):
    """Doubles, so that only the order of a sum may differ between the backends."""
    torch.set_default_dtype(torch.float64)
    results = {}
    for backend in ("rdma", "gloo"):
        forking.start_again(backend)
        before = _bytes_moved()
        torch.manual_seed(0)
        results[backend] = globals()[name](rank, size)
        assert (_bytes_moved() > before) == (backend == "rdma")
        dist.barrier()
    assert results["gloo"]
    torch.testing.assert_close(results["rdma"], results["gloo"], rtol=1e-9, atol=1e-12)


def _bytes_moved():
    return sum(it["bytes_sent"] + it["bytes_received"] for it in rt.stats()["peers"].values())


def _model():
    return nn.Sequential(nn.Linear(WIDTH, 4 * WIDTH), nn.Tanh(), nn.Linear(4 * WIDTH, WIDTH))


def _batch(shard, step=0):
    return torch.randn(4, WIDTH, generator=torch.Generator().manual_seed(100 * shard + step))


def _whole(tensors):
    return [
        (it.full_tensor() if isinstance(it, DTensor) else it).detach().clone() for it in tensors
    ]


def _train(model, shard, optimizer=None, steps=3):
    optimizer = optimizer or torch.optim.SGD(model.parameters(), lr=0.1)
    for step in range(steps):
        optimizer.zero_grad()
        model(_batch(shard, step)).square().mean().backward()
        optimizer.step()
    return _whole(model.parameters())


def _sharded(model, mesh):
    for part in (model[0], model[2], model):
        fully_shard(part, mesh=mesh)
    return model


def _compile(function, **keywords):
    """Also returns the files of the frames that Dynamo has been given."""
    torch.compiler.reset()
    torch._dynamo.convert_frame.input_codes.clear()
    compiled = torch.compile(function, backend="aot_eager", **keywords)
    return compiled, lambda: [
        it().co_filename for it in torch._dynamo.convert_frame.input_codes.seen
    ]


def compiled_ddp(rank, size):
    """The buffers are broadcast, and the buckets made afresh, inside the compiled forward."""
    model = nn.Sequential(nn.BatchNorm1d(WIDTH), _model())
    compiled, traced = _compile(DDP(model))
    weights = _train(compiled, rank)
    assert traced() and not [it for it in traced() if "rdma_transport" in it]
    return weights + _whole(model.buffers())


def compiled_collectives(rank, size):
    def in_one_graph(tensor):
        dist.all_reduce(total := tensor * 2)
        return functional.all_gather_tensor(total + rank, 0, dist.group.WORLD) + 1

    def with_breaks(tensor):
        dist.all_reduce(total := tensor * 2, async_op=True).wait()
        dist.recv(total, 0) if rank else dist.send(total + 1, 1)
        return total * 3

    whole, _ = _compile(in_one_graph, fullgraph=True)
    results = [whole(_batch(rank)) + 0]
    broken, traced = _compile(with_breaks)
    results.append(broken(_batch(rank)))
    assert traced() and not [it for it in traced() if "rdma_transport" in it]
    return results


def async_save(rank, size):
    mesh, folder = init_device_mesh("cpu", (size,)), forking.shared_folder()
    model = _sharded(_model(), mesh)
    saved = _train(model, rank)
    saving = dcp.async_save(
        model.state_dict(), checkpoint_id=folder, process_group=dist.new_group()
    )
    later = _train(model, rank)
    saving.result()
    dcp.load(state := model.state_dict(), checkpoint_id=folder)
    torch.testing.assert_close(_whole(state.values()), saved, rtol=0, atol=0)
    dcp.async_save(state, checkpoint_id=folder / "by the default group").result()
    return saved + later


def broadcast_from_rank0(rank, size):
    source, model = _model(), _sharded(_model(), init_device_mesh("cpu", (size,)))
    options = state_dicts.StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
    state_dicts.set_model_state_dict(model, {} if rank else source.state_dict(), options=options)
    loaded = _whole(model.parameters())
    torch.testing.assert_close(loaded, _whole(source.parameters()), rtol=0, atol=0)
    return loaded


def device_id(rank, size):
    """torch is told that there is a GPU. No tensor is on it."""
    backend, gpu = dist.get_backend(), torch.device("cuda", 0)
    pretence = SimpleNamespace(**{**vars(torch.accelerator), "device_count": lambda: 1})
    pretence.current_accelerator = lambda check_available=False: gpu
    with mock.patch.object(torch, "accelerator", pretence):
        forking.start_again(backend, device_id=gpu)
        group = dist.new_group(device_id=gpu)
    # Gloo would take its barrier to that device.
    dist.group.WORLD.bound_device_id = None
    return _train(DDP(_model(), process_group=group), rank)


def profiler_events(rank, size):
    """For each kind of event, the numbers of elements that they show."""
    model, tensor = DDP(_model()), torch.ones(3, 5)
    with torch.profiler.profile(record_shapes=True) as profile:
        model(_batch(rank)).sum().backward()
        dist.broadcast(tensor, 0)
        dist.all_gather([torch.empty(7), torch.empty(7)], torch.ones(7), async_op=True).wait()
        dist.recv(tensor, 0) if rank else dist.send(tensor, 1)
        dist.barrier()
    found = {}
    for event in profile.events():
        backend, _, kind = event.name.partition(":")
        if backend == dist.get_backend():
            assert event.time_range.elapsed_us() > 0
            found.setdefault(kind, []).append([] if kind == "barrier" else event.input_shapes)
    assert len(found) == 5
    return found


def tensor_parallel_with_fsdp2(rank, size):
    mesh = init_device_mesh("cpu", (2, size // 2), mesh_dim_names=("data", "tensor"))
    plan = {"0": ColwiseParallel(), "2": RowwiseParallel()}
    model = _sharded(parallelize_module(_model(), mesh["tensor"], plan), mesh["data"])
    return _train(model, mesh["data"].get_local_rank())


def hsdp(rank, size):
    mesh = init_device_mesh("cpu", (2, size // 2), mesh_dim_names=("replicate", "shard"))
    model = _sharded(_model(), mesh)
    weights = _train(model, rank)
    return weights + _whole([nn.utils.clip_grad_norm_(model.parameters(), 0.1)])


def zero(rank, size):
    model = DDP(_model())
    optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam, lr=0.01)
    weights = _train(model, rank, optimizer)
    optimizer.consolidate_state_dict()
    return weights + ([] if rank else [optimizer.state_dict()["state"]])


def communication_hooks(rank, size):
    """PowerSGD waits for a collective in the callback of another."""
    low_rank = power_sgd.PowerSGDState(None, start_powerSGD_iter=2, min_compression_rate=0.5)
    results = []
    for state, hook in [
        (None, default_hooks.allreduce_hook),
        (None, default_hooks.fp16_compress_hook),
        (low_rank, power_sgd.powerSGD_hook),
    ]:
        model = DDP(_model())
        model.register_comm_hook(state, hook)
        results += _train(model, rank, steps=4)
    return results


def post_local_sgd(rank, size):
    model, (subgroup, _) = DDP(_model()), dist.new_subgroups(2)
    state = post_localSGD_hook.PostLocalSGDState(None, subgroup, start_localSGD_iter=1)
    model.register_comm_hook(state, post_localSGD_hook.post_localSGD_hook)
    local = torch.optim.SGD(model.parameters(), lr=0.1)
    optimizer = PostLocalSGDOptimizer(local, PeriodicModelAverager(period=2, warmup_steps=1))
    return _train(model, rank, optimizer, steps=5)


def join(rank, size):
    model = DDP(_model())
    optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.SGD, lr=0.1)
    with Join([model, optimizer]):
        for step in range(2 + rank):
            optimizer.zero_grad()
            model(_batch(rank, step)).square().mean().backward()
            optimizer.step()
    return _whole(model.parameters())


def ddp_options(rank, size):
    results = []
    for option in ("find_unused_parameters", "static_graph", "gradient_as_bucket_view"):
        results += _train(DDP(_model(), **{option: True}), rank)
    model = copy.deepcopy(DDP(_model()))
    with model.no_sync():
        model(_batch(rank)).sum().backward()
    model(_batch(rank, 1)).sum().backward()
    return results + [it.grad for it in model.parameters()]


def dtensor_redistribution(rank, size):
    mesh = init_device_mesh("cpu", (size,))
    rows = distribute_tensor(_batch(rank), mesh, [Shard(0)])
    sums = DTensor.from_local(_batch(rank), mesh, [Partial()])
    return [
        tensor.redistribute(mesh, [placement]).to_local() + 0
        for tensor in (rows, sums)
        for placement in (Shard(0), Shard(1), Replicate())
    ]


def autograd_collectives(rank, size):
    results = []
    for collective in (
        differentiable.all_reduce,
        lambda it: differentiable.broadcast(it, 0),
        lambda it: differentiable.reduce(it, 0) * (rank == 0),
        lambda it: torch.cat(differentiable.all_gather(it)),
        lambda it: differentiable.all_to_all_single(torch.empty_like(it), it),
    ):
        tensor = _batch(rank).requires_grad_()
        (collective(tensor) * (rank + 1)).square().sum().backward()
        results.append(tensor.grad)
    return results


def small_dtypes(rank, size):
    results = []
    for dtype in (torch.bool, torch.int8, torch.bfloat16, torch.complex64):
        tensor = (_batch(rank) * 3).round().to(dtype)
        dist.broadcast(shared := tensor.clone(), 1)
        dist.recv(tensor, 0) if rank else dist.send(tensor, 1)
        results += [shared.view(torch.uint8), tensor.view(torch.uint8)]
    return results


def groups(rank, size):
    by_parity, _ = dist.new_subgroups_by_enumeration([[0, 2], [1, 3]], group_desc="parity")
    neighbours = [rank & 2, rank | 1]
    nearby = dist.new_group(neighbours, use_local_synchronization=True)
    results = []
    for group in (by_parity, nearby):
        dist.all_reduce(tensor := _batch(rank), group=group)
        with dist._coalescing_manager(group):
            dist.all_reduce(first := tensor + rank, group=group)
            dist.all_reduce(second := tensor * rank, group=group)
        results += [first, second, dist.get_process_group_ranks(group), dist.get_rank(group)]
    assert by_parity.group_desc == "parity"
    assert dist.get_backend_config(nearby) == "cpu:{0},cuda:{0}".format(dist.get_backend())
    return results


def _as_under_torchrun(rank, size):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(size))
    os.environ.update(LOCAL_WORLD_SIZE=str(size))
    AcceleratorState._reset_state(reset_partial_state=True)


def accelerate(rank, size):
    _as_under_torchrun(rank, size)
    accelerator, model = Accelerator(cpu=True), _model()
    loader = torch.utils.data.DataLoader(torch.randn(22, WIDTH), batch_size=4, shuffle=True)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
    assert isinstance(model, DDP) and model.process_group.name() == dist.get_backend()
    losses = []
    for batch in loader:
        optimizer.zero_grad()
        each = model(batch).square().mean(1)
        accelerator.backward(each.mean())
        optimizer.step()
        losses.append(accelerator.gather_for_metrics(each.detach()))
    assert len(torch.cat(losses)) == 22
    return losses + _whole(model.parameters())


class _Regression(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = _model()

    def forward(self, inputs, labels):
        return {"loss": nn.functional.mse_loss(self.layers(inputs), labels)}


def trainer(rank, size):
    _as_under_torchrun(rank, size)
    samples = [{"inputs": it, "labels": it.flip(0)} for it in torch.randn(16, WIDTH)]
    arguments = TrainingArguments(
        str(forking.shared_folder()),
        use_cpu=True,
        per_device_train_batch_size=4,
        learning_rate=0.01,
        disable_tqdm=True,
    )
    job = Trainer(model := _Regression(), arguments, train_dataset=samples, eval_dataset=samples)
    assert job.train().global_step == 6
    return [job.evaluate()["eval_loss"], *_whole(model.parameters())]
