"""Notices which of a module's tensors the user has changed between steps."""

import zlib
from collections.abc import Container, Mapping
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from rdma_transport.ps import _torch_views as views

# How many elements are sampled, and how many sums are taken. It is prime, so that no two rows of a
# usual width fall on the same sums.
_WIDTH = 1021


def _digest(tensor: torch.Tensor, sample_only: bool) -> list[torch.Tensor]:
    """Bytes that change with the tensor's. Sums show small edits, and a sample shows negation."""
    flat = tensor.detach().reshape(-1)
    stride = len(flat) // (4 * _WIDTH) * 4 + 1
    sample = flat[::stride].clone(memory_format=torch.contiguous_format).view(torch.uint8)
    if stride == 1 or sample_only:
        return [sample]
    if flat.data_ptr() % 8 or not flat.is_contiguous():
        flat = flat.clone(memory_format=torch.contiguous_format)
    octets = flat.view(torch.uint8)
    end = len(octets) - len(octets) % (8 * _WIDTH)
    sums = octets[:end].view(torch.int64).view(-1, _WIDTH).sum(0)
    return [sample, sums.view(torch.uint8), octets[end:]]


def _fingerprints(
    tensors: Mapping[str, torch.Tensor], sampled: Container[torch.Tensor] = ()
) -> dict[str, tuple[Any, ...]]:
    """Autograd's version misses writes through `.data`, and batch normalization's."""
    found = {}
    by_device: dict[torch.device, dict[str, list[torch.Tensor]]] = {}
    for name, tensor in tensors.items():
        by_device.setdefault(tensor.device, {})[name] = _digest(tensor, tensor in sampled)
    for digests in by_device.values():
        joined, start = torch.cat([it for parts in digests.values() for it in parts]).cpu(), 0
        octets = joined.numpy()
        for name, parts in digests.items():
            tensor, stop = tensors[name], start + sum(it.shape[0] for it in parts)
            version = 0 if tensor.is_inference() else tensor._version
            found[name] = version, tensor.shape, tensor.dtype, zlib.crc32(octets[start:stop])
            start = stop
    return found


def _needs_watching(module: torch.nn.Module) -> bool:
    """A step should not read all the rows of an embedding that is sparse or frozen."""
    weight = getattr(module, "weight", None)
    if type(weight) not in (torch.nn.Parameter, views.WatchedWeight):
        return False
    is_embedding = isinstance(module, torch.nn.Embedding | torch.nn.EmbeddingBag)
    return getattr(module, "sparse", None) is True or (
        is_embedding and not module.weight.requires_grad
    )


class Edits:
    """A watched weight is read whole only while it has a view. Other writes raise its version."""

    def __init__(self, module: torch.nn.Module) -> None:
        self._seen: dict[str, tuple[Any, ...]] = {}
        # For each watched weight: None, or its sharers and its fingerprint before it had a view.
        self._watched = WeakIdKeyDictionary()
        for it in filter(_needs_watching, module.modules()):
            self._watched[it.weight] = None
            views.watch(it.weight, self._on_view)

    def close(self) -> None:
        for weight in list(self._watched):
            views.unwatch(weight, self._on_view)
        self._watched.clear()

    def adopt(
        self, tensors: Mapping[str, Any], values: Mapping[str, Any], changed: list[str]
    ) -> None:
        """After a step. Older graphs that saved the tensors that it changed become invalid."""
        with views.unwatched():
            for name, value in values.items():
                # The base class's setter, which leaves every tensor's version as it is.
                torch.Tensor.data.__set__(tensors[name], value)
            torch.autograd.graph.increment_version([tensors[name] for name in changed])
            self._seen |= _fingerprints({name: tensors[name] for name in changed}, self._watched)
            for weight, viewed in list(self._watched.items()):
                self._watched[weight] = None
                if viewed and views.count_sharers(weight) > viewed[0]:
                    self._on_view(weight, viewed[0])

    def among(self, tensors: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        with views.unwatched():
            found = _fingerprints(tensors, self._watched)
            return {
                name: it
                for name, it in tensors.items()
                if found[name] != self._seen[name] or self._differs_through_view(it)
            }

    def _on_view(self, weight: torch.Tensor, sharers: int) -> None:
        if self._watched[weight] is None:
            self._watched[weight] = sharers, _fingerprints({"": weight})

    def _differs_through_view(self, tensor: torch.Tensor) -> bool:
        viewed = self._watched.get(tensor)
        return viewed is not None and viewed[1] != _fingerprints({"": tensor})
