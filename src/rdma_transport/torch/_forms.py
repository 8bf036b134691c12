"""torch's forms of the collectives that take several operations of one call."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

import rdma_transport as rt
from rdma_transport import interop
from rdma_transport.collectives import Call
from rdma_transport.torch._work import Finish


def only(items: Sequence[Any]) -> Any:
    if len(items) != 1:
        raise ValueError(f"the rdma backend takes one tensor from each process, not {len(items)}")
    return items[0]


def _joined(parts: list[Any], dtype: Any) -> Any:
    whole = np.concatenate(parts)
    tensor = torch.empty(whole.shape, dtype=dtype, device="cpu")
    interop.copy_from_numpy(whole, tensor)
    return tensor


def all_reduce_sparse(call: Call, tensor: Any, op: str, size: int) -> Finish:
    """Every rank gets the entries of all, and adds them up in rank order."""
    if op != "sum":
        raise rt.ConfigError(f"sparse tensors can only be summed, and the op is {op}")
    if not tensor.is_cpu:
        raise TypeError(f"sparse tensors must be in host memory, and this is on {tensor.device}")
    shape = tuple(tensor.shape)
    call.agree(f"all_reduce of {tensor.dtype} {shape}, sparse in {tensor.sparse_dim()} dimensions")
    with torch.inference_mode(tensor.is_inference()), torch.no_grad():
        mine = tensor.coalesce()
        call.all_to_all([mine.indices().t()] * size, None)
        call.all_to_all([mine.values()] * size, None)

    def finish(parts: list[Any]) -> None:
        with torch.inference_mode(tensor.is_inference()), torch.no_grad():
            indices = _joined(parts[:size], torch.int64).t()
            values = _joined(parts[size:], tensor.dtype)
            total = torch.sparse_coo_tensor(indices, values, shape, check_invariants=False)
            tensor.copy_(total.coalesce())

    return finish


def coalesced(
    call: Call, name: str, inputs: list[Any], outputs: list[Any], add: Callable[[Any, Any], object]
) -> None:
    """Calls `add(input, output)` for each pair, once the ranks agree on their number."""
    if len(outputs) != len(inputs):
        raise rt.ConfigError(f"there are {len(inputs)} inputs, but {len(outputs)} outputs")
    # The functional collectives come this way with one tensor, whose own signature is enough.
    if len(inputs) != 1:
        call.agree(f"{name} of {len(inputs)} coalesced tensors")
    for tensor, output in zip(inputs, outputs, strict=True):
        add(tensor, output)


def all_gather_coalesced(call: Call, inputs: list[Any], outputs: list[list[Any]]) -> None:
    """`outputs` has a list for each rank, like `inputs`."""
    if any(len(of_rank) != len(inputs) for of_rank in outputs):
        raise rt.ConfigError(f"each rank's list of outputs must have {len(inputs)} tensors")
    by_input = [list(parts) for parts in zip(*outputs, strict=True)]
    coalesced(call, "all_gather", inputs, by_input, call.all_gather)
