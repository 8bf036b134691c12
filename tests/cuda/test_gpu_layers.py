"""torch's CUDA tensors, its backend, and the parameter server's workers."""

import datetime
import threading
from types import SimpleNamespace
from typing import Generic, TypeVar

import cupy
import gpu
import numpy as np
import pytest
from gpu import put, side_stream, slow_kernel

import rdma_transport as rt
from rdma_transport import ps
from support import free_ports
from support.traffic import without_verbs

COUNT = 50_000


def _stand_in_for_torch_cuda(torch):
    """On the double, a CPU tensor over device addresses claims to be on the GPU."""

    class OnGpu(torch.Tensor):
        __torch_function__ = torch._C._disabled_torch_function_impl
        is_cpu, is_cuda = False, True
        data = property(lambda self: self.detach())

        def __getattribute__(self, name):
            found = super().__getattribute__(name)
            if name in ("detach", "view", "reshape"):
                return lambda *arguments: found(*arguments).as_subclass(OnGpu)
            return found

    def as_tensor(array):
        interface = {**array.__cuda_array_interface__, "version": 3}
        unreadable = np.asarray(SimpleNamespace(__array_interface__=interface, owner=array))
        return torch.from_numpy(unreadable).as_subclass(OnGpu)

    torch.cuda.is_initialized = lambda: True
    torch.cuda.current_stream = lambda _: SimpleNamespace(
        cuda_stream=cupy.cuda.get_current_stream().ptr
    )
    return as_tensor


def _rank(parent, rank, path):
    import torch
    import torch.distributed as dist

    import rdma_transport.torch  # noqa: F401

    patience = datetime.timedelta(seconds=30)
    store = dist.FileStore(path, 2)
    dist.init_process_group("rdma", store=store, rank=rank, world_size=2, timeout=patience)
    as_tensor = torch.from_dlpack if gpu.REAL else _stand_in_for_torch_cuda(torch)
    stream = side_stream()
    if gpu.REAL:
        torch.cuda.set_stream(torch.cuda.ExternalStream(stream.ptr))

    def after_a_kernel(operation, value):
        array, fresh = (put(np.full(COUNT, it, np.float32)) for it in (0, value))
        tensor = as_tensor(array)
        with stream:
            slow_kernel()
            cupy.copyto(array, fresh)
            work = operation(tensor)
        work.wait()
        seen = set(array.get().tolist())
        stream.synchronize()
        return seen

    whole = put(np.zeros(2 * COUNT, np.float32))
    results = [
        after_a_kernel(lambda it: dist.all_reduce(it, async_op=True), rank + 1),
        after_a_kernel(lambda it: dist.irecv(it, 0) if rank else dist.isend(it, 1), rank + 5),
        after_a_kernel(
            lambda it: dist.all_gather_into_tensor(as_tensor(whole), it, async_op=True), 7
        ),
        set(whole.get().tolist()),
    ]
    if rank:
        dist.recv(as_tensor(whole[::2]), 0)
    else:
        dist.send(torch.ones(COUNT), 1)
    assert whole.get().tolist() == [1 if rank else 7, 7] * COUNT
    dist.destroy_process_group()
    return results


@pytest.mark.framework
def test_the_torch_backend_follows_the_current_stream(remote, tmp_path):
    ranks = [remote(_rank, rank, str(tmp_path / "store")) for rank in range(2)]
    assert [rank.hear(90) for rank in ranks] == [[{3}, {5}, {7}, {7}]] * 2


def _hold_and_make_futures(parent):
    import torch
    import torch.distributed as dist

    import rdma_transport.torch  # noqa: F401

    dist.init_process_group("rdma", store=dist.HashStore(), rank=0, world_size=1)
    as_tensor = torch.from_dlpack if gpu.REAL else _stand_in_for_torch_cuda(torch)
    tensor, future, told = as_tensor(put(np.ones(COUNT, np.float32))), torch.futures.Future, []

    class RecordingFuture(future, Generic[TypeVar("T")]):
        def __init__(self, *, devices=None):
            told.append(devices == [tensor.device])
            super().__init__(devices=devices if gpu.REAL else None)

    torch.futures.Future = RecordingFuture
    options = dist.AllreduceOptions()
    for options.asyncOp in (False, True):
        dist.group.WORLD.allreduce([tensor], options).get_future().wait()
    receive = dist.group.WORLD.recv([tensor], 0, 0).get_future()
    dist.group.WORLD.send([torch.ones(COUNT)], 0, 0).wait()
    receive.wait()
    dist.destroy_process_group()

    # A storage over the double's memory is never resizable, but its guard against sharing shows.
    tensor = tensor.clone() if gpu.REAL else tensor
    storage = tensor.untyped_storage()
    with rt.Endpoint() as me:
        receive = me.irecv("w", out=tensor)
        assert not storage.resizable() and "_share_fd_cpu_" in vars(storage)
        receive.cancel()
    assert storage.resizable() == gpu.REAL and not vars(storage)
    return told


@pytest.mark.framework
def test_futures_name_their_devices_and_borrowed_storages_are_held(remote):
    assert remote(_hold_and_make_futures).hear(90) == [True] * 3


@without_verbs
@pytest.mark.framework
def test_torch_results_are_moved_to_the_device_asked_for(members, monkeypatch):
    """On the double this shows what torch is asked to do, and not that it does it."""
    import torch

    moves = []
    if not gpu.REAL:
        monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
        monkeypatch.setattr(torch.cuda, "current_device", lambda: 1)
        # It takes no non_blocking, after which the result would not be safe on every stream.
        monkeypatch.setattr(torch.Tensor, "to", lambda it, device: moves.append(device) or it)
    a, b = members()
    sent = torch.arange(200, dtype=torch.bfloat16)
    current = torch.cuda.current_device()
    for device, ordinal in (("cuda", current), (torch.device("cuda"), current), ("cuda:0", 0)):
        a.send("w", sent)
        got = b.recv("w", framework="torch", device=device)
        assert (got.device if gpu.REAL else moves.pop()) == torch.device("cuda", ordinal)
        assert (got.dtype, got.tolist()) == (sent.dtype, sent.tolist())
    with pytest.raises(rt.ConfigError, match="no such device"):
        b.recv("w", framework="torch", device=torch.cuda.device_count())


def test_a_worker_keeps_its_parameters_on_the_gpu(endpoint):
    addresses = [[f"127.0.0.1:{port}"] for port in free_ports(2)]
    cluster = dict(zip(("ps", "worker"), addresses, strict=True))
    server = ps.Server(endpoint(cluster, "ps:0"), ps.SGD(lr=0.5))
    serving = threading.Thread(target=server.serve, daemon=True)
    serving.start()
    ones, gradient = put(np.ones(COUNT, np.float32)), put(np.zeros(COUNT, np.float32))
    with ps.Worker(endpoint(cluster, "worker:0")) as worker:
        assert (worker.init({"w": ones})["w"].get() == 1).all()
        with side_stream():
            slow_kernel()
            cupy.copyto(gradient, ones)
            stepped = worker.step({"w": gradient})["w"]
        assert (stepped.get() == 0.5).all()
    serving.join()
