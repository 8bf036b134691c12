"""Notices which of a module's tensors the user has changed between steps."""

import zlib
from collections.abc import Container, Iterable, Mapping
from typing import Any

import torch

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
    tensors: Mapping[str, torch.Tensor], sampled: Container[int]
) -> dict[str, tuple[Any, ...]]:
    """Autograd's version misses writes through `.data`, and batch normalization's."""
    found = {}
    by_device: dict[torch.device, dict[str, list[torch.Tensor]]] = {}
    for name, tensor in tensors.items():
        by_device.setdefault(tensor.device, {})[name] = _digest(tensor, id(tensor) in sampled)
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
    is_embedding = isinstance(module, torch.nn.Embedding | torch.nn.EmbeddingBag)
    return getattr(module, "sparse", None) is True or (
        is_embedding and not module.weight.requires_grad
    )


def _read_whole(tensor: torch.Tensor) -> object:
    with views.unwatched():
        return _fingerprints({"whole": tensor}, sampled=())


class Edits:
    """A watched weight is only sampled. Its version or its watch shows the other changes."""

    def __init__(self, module: torch.nn.Module) -> None:
        self._seen: dict[str, tuple[Any, ...]] = {}
        self._embeddings = list(filter(_needs_watching, module.modules()))
        self._watches: dict[int, views.Watch] = {}

    def close(self) -> None:
        while self._watches:
            self._watches.popitem()[1].close()

    def adopt(
        self, tensors: Mapping[str, Any], values: Mapping[str, Any], changed: list[str]
    ) -> None:
        """After a step. Older graphs that saved the tensors that it changed become invalid."""
        with views.unwatched():
            for name, value in values.items():
                # The base class's setter, which leaves every tensor's version as it is.
                torch.Tensor.data.__set__(tensors[name], value)
            torch.autograd.graph.increment_version([tensors[name] for name in changed])
            if self._renew_watches():
                changed = list(values)
            self._seen |= _fingerprints({name: tensors[name] for name in changed}, self._watches)
            for watch in self._watches.values():
                watch.begin_step()

    def among(
        self, tensors: Mapping[str, torch.Tensor], if_unknown: bool = False
    ) -> dict[str, torch.Tensor]:
        with views.unwatched():
            watched = self._watched()
            found = _fingerprints(tensors, watched)
            return {
                name: it
                for name, it in tensors.items()
                if found[name] != self._seen[name]
                or (id(it) in watched and watched[id(it)].has_changed(if_unknown))
            }

    def mark(self, names: Iterable[str]) -> None:
        """They count as edited until a step has pushed them."""
        self._seen |= dict.fromkeys(names, ())

    def sampled(self, tensors: Mapping[str, torch.Tensor]) -> list[str]:
        return [name for name, it in tensors.items() if id(it) in self._watches]

    def _renew_watches(self) -> bool:
        """True if a weight is new, as after `load_state_dict(assign=True)`."""
        found: list[Any] = [getattr(it, "weight", None) for it in self._embeddings]
        # Only host memory has the replica's checksums, which show what a watch misses.
        kinds = torch.nn.Parameter, views.WatchedWeight
        weights = {id(it): it for it in found if type(it) in kinds and it.is_cpu}
        if weights.keys() == self._watched().keys() == self._watches.keys():
            return False
        kept = {key: self._watches.pop(key) for key in self._watched() if key in weights}
        self.close()
        self._watches = {
            key: kept.get(key) or views.Watch(it, _read_whole) for key, it in weights.items()
        }
        return True

    def _watched(self) -> dict[int, views.Watch]:
        """`torch.utils.swap_tensors` gives a weight another class."""
        return {
            key: it for key, it in self._watches.items() if type(it.weight) is views.WatchedWeight
        }
