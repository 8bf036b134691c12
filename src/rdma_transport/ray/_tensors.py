"""Turns an object's torch tensors into a value that can be published, and back."""

from collections.abc import Sequence

import torch

import rdma_transport as rt

# Other dtypes travel as integers of their size, since NumPy lacks some of torch's.
_PLAIN = {
    *(torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64),
    *(torch.bfloat16, torch.float16, torch.float32, torch.float64),
    *(torch.complex64, torch.complex128),
}
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}

Description = tuple[torch.Size, torch.dtype]
# A tensor's kind of device, and the index of the first tensor that is the same view.
Placement = tuple[str, int]


def _as_plain(tensor: torch.Tensor) -> torch.Tensor:
    # The library refuses the last two kinds by name.
    if tensor.dtype in _PLAIN or tensor.is_quantized or tensor.layout != torch.strided:
        return tensor
    return tensor.detach().view(_INTEGERS[tensor.element_size()])


def as_value(tensors: Sequence[torch.Tensor]) -> rt.Tree:
    resolved = (it if it.dtype in _PLAIN else it.resolve_conj().resolve_neg() for it in tensors)
    return rt.Tree([_as_plain(tensor) for tensor in resolved])


def as_out(tensors: Sequence[torch.Tensor]) -> rt.Tree:
    return rt.Tree([_as_plain(tensor) for tensor in tensors])


def with_dtypes(
    fetched: Sequence[torch.Tensor], descriptions: Sequence[Description]
) -> list[torch.Tensor]:
    """Tied tensors become separate views, since Ray's store fails on one that is listed twice."""
    seen: set[int] = set()
    tensors = []
    for tensor, (_, dtype) in zip(fetched, descriptions, strict=True):
        as_it_is = tensor.dtype == dtype and id(tensor) not in seen
        tensors.append(tensor if as_it_is else tensor.view(dtype))
        seen.add(id(tensor))
    return tensors


def placements(tensors: Sequence[torch.Tensor]) -> list[Placement]:
    first: dict[object, int] = {}
    result = []
    for index, it in enumerate(tensors):
        view = (it.device, it.data_ptr(), it.shape, it.stride(), it.dtype)
        result.append((it.device.type, first.setdefault((view, it.is_conj(), it.is_neg()), index)))
    return result


def allocate(
    descriptions: Sequence[Description], places: Sequence[Placement]
) -> list[torch.Tensor]:
    """Ray numbers each actor's GPUs apart, so a CUDA tensor goes to this thread's current one."""
    tensors: list[torch.Tensor] = []
    for (shape, dtype), (device, first) in zip(descriptions, places, strict=True):
        if first < len(tensors):
            tensors.append(tensors[first].detach())
        else:
            tensors.append(torch.empty(shape, dtype=dtype, device=device))
    return tensors
