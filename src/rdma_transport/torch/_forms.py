"""torch's forms of the collectives, as operations on a call."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist

import rdma_transport as rt
from rdma_transport.collectives import _operations
from rdma_transport.collectives._call import Call
from rdma_transport.collectives._signatures import sign
from rdma_transport.collectives._staging import Array, readable

_OPS = {
    int(getattr(dist.ReduceOp, theirs)): ours
    for theirs, ours in {
        "SUM": "sum",
        "AVG": "mean",
        "MIN": "min",
        "MAX": "max",
        "PRODUCT": "product",
        "BAND": "and",
        "BOR": "or",
        "BXOR": "xor",
    }.items()
}


def name_of(op: Any) -> str:
    """One that has no counterpart keeps its own name, for the call to refuse."""
    kind = getattr(op, "op", op)
    return _OPS.get(int(kind)) or str(kind.name)


def only(items: Sequence[Any]) -> Any:
    if len(items) != 1:
        raise ValueError(f"the rdma backend takes one tensor from each process, not {len(items)}")
    return items[0]


def all_reduce_sparse(call: Call, tensor: Any, op: str) -> None:
    if op != "sum":
        raise rt.ConfigError(f"sparse tensors can only be summed, and the op is {op}")
    dimensions = tensor.sparse_dim()
    shape = tuple(tensor.shape)
    call.agree(sign(f"all_reduce of {tensor.dtype} {shape}, sparse in {dimensions} dimensions"))
    with torch.inference_mode(tensor.is_inference()), torch.no_grad():
        mine = tensor.coalesce()
        counts = torch.empty(call.group.size, dtype=torch.int64, device="cpu")
        all_gather_single(call, counts, len(mine.values()))
        sizes = counts.tolist()
        indices = counts.new_empty(sum(sizes), dimensions)
        values = mine.values().new_empty(sum(sizes), *shape[dimensions:])
        _operations.all_gather(call, mine.indices().t(), indices.split(sizes))
        _operations.all_gather(call, mine.values(), values.split(sizes))
        total = torch.sparse_coo_tensor(indices.t(), values, shape, check_invariants=False)
        tensor.copy_(total.coalesce())


def all_gather_single(call: Call, output: Any, tensor: Any) -> None:
    source, size = readable(tensor), call.group.size
    whole = _operations.check_fit(call.target(output), source, "the output", size)
    _operations.all_gather(call, source, _operations.split(whole, size))


def reduce_scatter_single(call: Call, output: Any, tensor: Any, op: str) -> None:
    result, size = call.target(output), call.group.size
    whole = _operations.check_fit(readable(tensor), result, "the input", size)
    parts = [part.reshape(result.shape) for part in _operations.split(whole, size)]
    _operations.reduce_scatter(call, parts, result, op)


def _split_rows(array: Array, rows: list[int], size: int, role: str) -> list[Array]:
    total = len(array) if array.ndim else 1
    if not rows and total % size:
        raise rt.ConfigError(f"the {role}'s {total} rows cannot be shared equally by {size} ranks")
    rows = rows or [total // size] * size
    if len(rows) != size or min(rows) < 0 or sum(rows) != total:
        raise rt.ConfigError(f"{rows} does not split the {role}'s {total} rows among {size} ranks")
    width = array.size // total if total else 0
    edges = itertools.pairwise(itertools.accumulate(rows, initial=0))
    return [array.ravel()[start * width : stop * width] for start, stop in edges]


def all_to_all_single(
    call: Call, output: Any, tensor: Any, output_rows: list[int], input_rows: list[int]
) -> None:
    sources = _split_rows(readable(tensor), input_rows, call.group.size, "input")
    targets = _split_rows(call.target(output), output_rows, call.group.size, "output")
    _operations.all_to_all(call, sources, targets)


def coalesced(
    call: Call, operation: Callable[..., None], outputs: list[Any], inputs: list[Any], *rest: Any
) -> None:
    if len(outputs) != len(inputs):
        raise rt.ConfigError(f"there are {len(inputs)} inputs, but {len(outputs)} outputs")
    call.agree(sign(f"{operation.__name__} of {len(inputs)} coalesced tensors"))
    for output, tensor in zip(outputs, inputs, strict=True):
        operation(call, output, tensor, *rest)


def all_gather(call: Call, outputs: Sequence[Any], tensor: Any) -> None:
    _operations.all_gather(call, tensor, outputs)


def all_gather_coalesced(call: Call, outputs: list[list[Any]], inputs: list[Any]) -> None:
    """`outputs` has a list for each rank, like `inputs`."""
    if any(len(of_rank) != len(inputs) for of_rank in outputs):
        raise rt.ConfigError(f"each rank's list of outputs must have {len(inputs)} tensors")
    coalesced(call, all_gather, list(zip(*outputs, strict=True)), inputs)
