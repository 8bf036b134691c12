"""A worker's tensors: the one place that knows their frameworks, and where their memory is."""

import math
import sys
from collections.abc import Mapping
from typing import Any

import numpy as np

import rdma_transport as rt
from rdma_transport import interop
from rdma_transport.ps._layout import DTYPES, Array, Layout, Model, Piece, differences, size_of


def _is_torch(tensor: object) -> bool:
    return "torch" in sys.modules and isinstance(tensor, sys.modules["torch"].Tensor)


def _is_on_gpu(tensor: Any) -> bool:
    if _is_torch(tensor):
        return bool(tensor.is_cuda)
    return isinstance(tensor, getattr(sys.modules.get("cupy"), "ndarray", ()))


def _empty_like(tensor: Any) -> Any:
    if _is_torch(tensor):
        return tensor.detach().new_empty(tensor.shape)
    with tensor.device:
        return sys.modules["cupy"].empty(tensor.shape, tensor.dtype)


def _torch_as_array(name: str, tensor: Any) -> Array:
    try:
        return interop.to_numpy(tensor)
    except TypeError as error:
        raise TypeError(f"{name!r} must be a dense tensor on the CPU or a GPU: {error}") from None


def _array_as_torch(array: Array) -> Any:
    torch = sys.modules["torch"]
    if array.dtype == DTYPES["bfloat16"]:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def _as_arrays(tensors: Mapping[str, Any], timeout: float) -> dict[str, Array]:
    if not isinstance(tensors, Mapping):
        raise TypeError(f"give a mapping of names to tensors, not a {type(tensors).__name__}")
    arrays = {}
    for name, tensor in tensors.items():
        if not isinstance(name, str):
            raise TypeError(f"a tensor's name must be text, not {name!r:.80}")
        if _is_on_gpu(tensor):
            arrays[name] = interop.to_numpy(tensor, timeout=timeout)
        elif _is_torch(tensor):
            arrays[name] = _torch_as_array(name, tensor)
        elif isinstance(tensor, np.ndarray | np.generic) and not hasattr(tensor, "mask"):
            arrays[name] = np.asarray(tensor)
        else:
            raise TypeError(
                f"{name!r} is a {type(tensor).__name__}, not a NumPy or torch tensor, or CuPy's"
            )
    return arrays


def _model_of(arrays: Mapping[str, Array]) -> Model:
    return {name: [array.dtype.name, list(array.shape)] for name, array in arrays.items()}


class Replica:
    """`params` are views of one buffer, into which the servers' pieces are received."""

    def __init__(self, tensors: Mapping[str, Any], servers: int, timeout: float = math.inf) -> None:
        self._timeout = timeout
        self.model = _model_of(_as_arrays(tensors, timeout))
        if not self.model:
            raise rt.ConfigError("there are no parameters")
        for name, (dtype, _) in self.model.items():
            if not name.isprintable():
                raise rt.ConfigError(f"a parameter's name must be printable, and {name!r} is not")
            if dtype not in DTYPES:
                raise TypeError(f"{name!r} is {dtype}; a parameter is one of {', '.join(DTYPES)}")
        layout = Layout(self.model, servers)
        self.pieces = layout.in_turns()
        self._memory = rt.empty(layout.size, np.uint8)
        self.targets = [piece.within(self._memory, piece.offset) for piece in self.pieces]
        self._arrays = {
            name: self._memory[layout.offsets[name] :][: size_of(entry)]
            .view(DTYPES[entry[0]])
            .reshape(entry[1])
            for name, entry in self.model.items()
        }
        self.params = {
            name: _array_as_torch(array) if _is_torch(tensors[name]) else array
            for name, array in self._arrays.items()
        }
        self._on_gpu = {name: _empty_like(it) for name, it in tensors.items() if _is_on_gpu(it)}
        self.params.update(self._on_gpu)
        # Not rt.empty, which a server on this host would map, and keep mapped for every worker.
        self._packs = {
            piece.index: np.empty(piece.size // piece.dtype.itemsize, piece.dtype)
            for piece in self.pieces
            if len(piece.runs) > 1
        }
        self._registration = rt.register({str(it): pack for it, pack in self._packs.items()})

    def upload(self) -> None:
        """Brings what was received to the parameters that are on a GPU."""
        for name, tensor in self._on_gpu.items():
            interop.copy_from_numpy(self._arrays[name], tensor, timeout=self._timeout)

    def sources(self, tensors: Mapping[str, Any]) -> list[Array]:
        """What to send for each piece. Large tensors are borrowed, not copied."""
        arrays = _as_arrays(tensors, self._timeout)
        if len(arrays) != len(self._arrays) or not all(map(self._fits, arrays.items())):
            found = differences(_model_of(arrays), self.model, "the gradients", "the parameters")
            if found:
                raise rt.TensorMismatchError(f"nothing was pushed: {found}")
        flat = {name: self._flatten(name, array) for name, array in arrays.items()}
        return [self._source(piece, flat) for piece in self.pieces]

    def _fits(self, item: tuple[str, Array]) -> bool:
        """A short cut: a dtype's name is slow to get."""
        ours = self._arrays.get(item[0])
        return ours is not None and (ours.dtype, ours.shape) == (item[1].dtype, item[1].shape)

    def _flatten(self, name: str, array: Array) -> Array:
        # Parameters arrive while gradients leave, and the gradients may have to be sent again.
        copy = np.may_share_memory(array, self._memory) or None
        return np.array(array, self._arrays[name].dtype, copy=copy, order="C").reshape(-1)

    def _source(self, piece: Piece, flat: Mapping[str, Array]) -> Array:
        runs = [flat[name][start:stop] for name, start, stop in piece.runs]
        return np.concatenate(runs, out=self._packs[piece.index]) if len(runs) > 1 else runs[0]
