"""One of the two ranks of torch_distributed.py. Every contender lives in the same process."""

import json
import statistics
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from time import perf_counter
from typing import Any

import mpi4py
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import rdma_transport as rt
import rdma_transport.torch
from rdma_transport import collectives

Step = Callable[[], object]

# About as many parameters as ResNet-50 has.
LAYERS, WIDTH, BATCH = 6, 2048, 16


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

    def getGroupName(self) -> str:
        return "idle"

    def setGroupName(self, name: str) -> None:
        pass

    setGroupDesc = setGroupName

    def allreduce(self, tensors: Any, opts: Any) -> Any:
        return self._ended

    def send(self, tensors: Any, rank: int, tag: int) -> Any:
        return self._ended

    def recv(self, tensors: Any, rank: int, tag: int) -> Any:
        return self._ended


def _ping_pongs(size: int, groups: dict[str, Any], world: Any) -> Iterator[tuple[str, Step]]:
    rank = dist.get_rank()
    for name, group in groups.items():
        outgoing, incoming = torch.full((size // 4,), rank + 1.0), torch.zeros(size // 4)

        def step(group: Any = group, outgoing: Any = outgoing, incoming: Any = incoming) -> None:
            if rank == 0:
                dist.send(outgoing, 1, group)
                dist.recv(incoming, 1, group)
            else:
                dist.recv(incoming, 0, group)
                dist.send(outgoing, 0, group)

        step()
        assert name == "idle" or incoming.eq(2 - rank).all(), f"{name} delivered something else"
        yield name, step

    [me] = rt.endpoints()

    def direct() -> None:
        if rank == 0:
            me.send("x", outgoing, 1)
            me.recv("x", 1, out=incoming)
        else:
            me.recv("x", 0, out=incoming)
            me.send("x", outgoing, 0)

    incoming.zero_()
    direct()
    assert incoming.eq(2 - rank).all(), "the direct call delivered something else"
    yield "direct", direct


def _all_reduces(size: int, groups: dict[str, Any], world: Any) -> Iterator[tuple[str, Step]]:
    tensor = torch.empty(size // 4)
    array, in_place = tensor.numpy(), mpi4py.MPI.IN_PLACE
    steps = {name: lambda it=it: dist.all_reduce(tensor, group=it) for name, it in groups.items()}
    [me] = rt.endpoints()
    steps["direct"] = lambda: collectives.all_reduce(tensor, endpoint=me)
    for name, step in {**steps, "mpi": lambda: world.Allreduce(in_place, array)}.items():
        pattern = torch.arange(len(tensor)) % 1021
        tensor.copy_(pattern + dist.get_rank())
        step()
        assert name == "idle" or tensor.eq(2 * pattern + 1).all(), f"{name} gave another sum"
        # Sums of zeros stay finite however often they are taken.
        tensor.zero_()
        yield name, step


def _ddp_steps(size: int, groups: dict[str, Any], world: Any) -> Iterator[tuple[str, Step]]:
    torch.manual_seed(dist.get_rank())
    inputs = torch.randn(BATCH, WIDTH)
    gradients = []
    for name, group in {"rdma": groups["rdma"], "gloo": groups["gloo"], "alone": None}.items():
        torch.manual_seed(0)
        model = torch.nn.Sequential(*(torch.nn.Linear(WIDTH, WIDTH) for _ in range(LAYERS)))
        if group:
            model = DistributedDataParallel(model, process_group=group)

        def step(model: Any = model) -> None:
            model.zero_grad(set_to_none=False)
            model(inputs).square().mean().backward()

        step()
        gradients.append(next(model.parameters()).grad.clone())
        yield name, step
    torch.testing.assert_close(gradients[0], gradients[1])


KINDS = {"send/recv": _ping_pongs, "all_reduce": _all_reduces, "DDP": _ddp_steps}


def _turn(step: Step, world: Any, seconds: float) -> float:
    """The median time of a step. Batches grow until the time is up, since Gloo can stall."""
    times: list[float] = []
    world.Barrier()
    while world.bcast(sum(times) < seconds):
        for _ in range(max(3, len(times) // 2)):
            started = perf_counter()
            step()
            times.append(perf_counter() - started)
    return max(world.allgather(statistics.median(times)))


def _take_turns(
    steps: dict[str, Step], world: Any, repeats: int, seconds: float
) -> dict[str, list[float]]:
    for step in steps.values():
        step()
    times: dict[str, list[float]] = {name: [] for name in steps}
    for _ in range(repeats):
        for name, step in steps.items():
            times[name].append(_turn(step, world, seconds))
    return times


def main(folder: Path) -> None:
    from mpi4py import MPI

    world = MPI.COMM_WORLD
    job = json.loads((folder / "job.json").read_text())
    # As torchrun has it.
    torch.set_num_threads(1)
    dist.init_process_group("rdma", f"file://{folder}/store", rank=world.rank, world_size=2)
    dist.Backend.register_backend("idle", _IdleGroup, devices=["cpu"])
    groups = {name: dist.new_group(backend=name) for name in ("rdma", "gloo", "idle")}
    results = {}
    for row, (kind, size) in job["rows"].items():
        steps = dict(KINDS[kind](size, groups, world))
        times = _take_turns(steps, world, job["repeats"], job["seconds"])
        trips = 2 if kind == "send/recv" else 1
        results[row] = {name: [it / trips for it in turns] for name, turns in times.items()}
    if world.rank == 0:
        (folder / "results.json").write_text(json.dumps(results))
    dist.destroy_process_group()


if __name__ == "__main__":
    mpi4py.rc.thread_level = "funneled"
    main(Path(sys.argv[1]))
