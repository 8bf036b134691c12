"""Notices which of a module's tensors the user has changed between steps."""

import zlib
from collections.abc import Mapping
from typing import Any

import torch

# How many elements are sampled, and how many sums are taken. It is prime, so that no two rows of a
# usual width fall on the same sums.
_WIDTH = 1021


class _EmbeddingWeight(torch.nn.Parameter):  # type: ignore[misc]
    """Writes through its `.data` count in its version, so that no step need read all its rows."""

    @property
    def data(self) -> torch.Tensor:
        return self.detach()

    @data.setter
    def data(self, value: torch.Tensor) -> None:
        torch.Tensor.data.__set__(self, value)
        torch.autograd.graph.increment_version(self)


def _digest(tensor: torch.Tensor) -> list[torch.Tensor]:
    """Bytes that change with the tensor's. Sums show small edits, and a sample shows negation."""
    flat = tensor.detach().reshape(-1)
    stride = len(flat) // (4 * _WIDTH) * 4 + 1
    sample = flat[::stride].clone(memory_format=torch.contiguous_format).view(torch.uint8)
    if stride == 1 or isinstance(tensor, _EmbeddingWeight):
        return [sample]
    if flat.data_ptr() % 8 or not flat.is_contiguous():
        flat = flat.clone(memory_format=torch.contiguous_format)
    octets = flat.view(torch.uint8)
    end = len(octets) - len(octets) % (8 * _WIDTH)
    sums = octets[:end].view(torch.int64).view(-1, _WIDTH).sum(0)
    return [sample, sums.view(torch.uint8), octets[end:]]


def _fingerprints(tensors: Mapping[str, torch.Tensor]) -> dict[str, tuple[Any, ...]]:
    """Autograd's version misses writes through `.data`, and batch normalization's."""
    found = {}
    by_device: dict[torch.device, dict[str, list[torch.Tensor]]] = {}
    for name, tensor in tensors.items():
        by_device.setdefault(tensor.device, {})[name] = _digest(tensor)
    for digests in by_device.values():
        joined, start = torch.cat([it for parts in digests.values() for it in parts]).cpu(), 0
        octets = joined.numpy()
        for name, parts in digests.items():
            tensor, stop = tensors[name], start + sum(it.shape[0] for it in parts)
            version = 0 if tensor.is_inference() else tensor._version
            found[name] = version, tensor.shape, tensor.dtype, zlib.crc32(octets[start:stop])
            start = stop
    return found


class Edits:
    def __init__(self, module: torch.nn.Module) -> None:
        self._seen: dict[str, tuple[Any, ...]] = {}
        for it in module.modules():
            is_embedding = isinstance(it, torch.nn.Embedding | torch.nn.EmbeddingBag)
            if (is_embedding or getattr(it, "sparse", None) is True) and (
                type(getattr(it, "weight", None)) is torch.nn.Parameter
            ):
                it.weight.__class__ = _EmbeddingWeight

    def record(self, tensors: Mapping[str, torch.Tensor]) -> None:
        """For tensors that a step has changed. Older graphs that saved them become invalid."""
        torch.autograd.graph.increment_version(list(tensors.values()))
        self._seen |= _fingerprints(tensors)

    def among(self, tensors: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        found = _fingerprints(tensors)
        return {name: it for name, it in tensors.items() if found[name] != self._seen[name]}
