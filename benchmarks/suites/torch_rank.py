"""One of the two ranks of the torch suite."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import rdma_transport as rt
import rdma_transport.torch
from benchmarks.member import Member
from rdma_transport import collectives
from rdma_transport.bench import BenchError

Step = Callable[[], object]

# About as many parameters as ResNet-50 has.
_LAYERS, _WIDTH, _BATCH = 6, 2048, 16


class _Ended(dist.Work):
    def wait(self, timeout: object = None) -> bool:
        return True


class _IdleGroup(dist.ProcessGroup):
    """Does nothing, and so shows what torch itself spends on a call to a group in Python."""

    def __init__(self, store: Any, rank: int, size: int, timeout: object) -> None:
        super().__init__(rank, size)
        self._ended = _Ended()

    def getBackendName(self) -> str:
        return "idle"

    def setGroupName(self, name: str) -> None:
        pass

    getGroupName, setGroupDesc = getBackendName, setGroupName

    def allreduce(self, tensors: Any, opts: Any) -> Any:
        return self._ended

    def send(self, tensors: Any, rank: int, tag: int) -> Any:
        return self._ended

    recv = send


def _ping_pong(size: int, way: str, group: Any) -> Step:
    rank = dist.get_rank()
    outgoing, incoming = torch.full((size // 4,), rank + 1.0), torch.zeros(size // 4)
    me = rt.endpoints()[0] if way == "direct" else None

    def through_torch() -> None:
        if rank == 0:
            dist.send(outgoing, 1, group)
            dist.recv(incoming, 1, group)
        else:
            dist.recv(incoming, 0, group)
            dist.send(outgoing, 0, group)

    def direct() -> None:
        if rank == 0:
            me.send("x", outgoing, 1)
            me.recv("x", 1, out=incoming)
        else:
            me.recv("x", 0, out=incoming)
            me.send("x", outgoing, 0)

    step = direct if way == "direct" else through_torch
    step()
    if way != "idle" and not incoming.eq(2 - rank).all():
        raise BenchError("recv gave another tensor")
    return step


def _all_reduce(size: int, way: str, group: Any) -> Step:
    pattern = torch.arange(size // 4) % 1021
    tensor = (pattern + dist.get_rank()).float()
    step = functools.partial(dist.all_reduce, tensor, group=group)
    if way == "direct":
        step = functools.partial(collectives.all_reduce, tensor, endpoint=rt.endpoints()[0])
    step()
    if way != "idle" and not tensor.eq(2 * pattern + 1).all():
        raise BenchError("all_reduce gave a wrong sum")
    # Sums of zeros stay finite however often they are taken.
    tensor.zero_()
    return step


def _ddp(size: int, way: str, group: Any) -> Step:
    torch.manual_seed(dist.get_rank())
    inputs = torch.randn(_BATCH, _WIDTH)
    layers = torch.nn.Sequential(*(torch.nn.Linear(_WIDTH, _WIDTH) for _ in range(_LAYERS)))
    model = DistributedDataParallel(layers, process_group=group)

    def step() -> None:
        model.zero_grad(set_to_none=False)
        model(inputs).square().mean().backward()

    step()
    mine = layers[0].bias.grad
    first = mine.clone()
    dist.broadcast(first, 0)
    if not (mine.any() and mine.equal(first)):
        raise BenchError("the ranks' gradients differ")
    return step


def serve(member: Member, backend: str, rows: Mapping[str, tuple[str, int, str]]) -> None:
    # As torchrun has it.
    torch.set_num_threads(1)
    dist.init_process_group(
        backend, f"file://{member.folder}/store", rank=member.rank, world_size=2
    )
    dist.Backend.register_backend("idle", _IdleGroup, devices=["cpu"])
    group, idle = (dist.new_group(backend=it) for it in (backend, "idle"))

    @functools.cache
    def prepare(kind: str, size: int, way: str) -> Step:
        make = {"send": _ping_pong, "all_reduce": _all_reduce, "DDP": _ddp}[kind]
        return make(size, way, idle if way == "idle" else group)

    member.serve(lambda row: member.time(prepare(*rows[row])) / (2 if "send" in rows[row] else 1))
    dist.destroy_process_group()
