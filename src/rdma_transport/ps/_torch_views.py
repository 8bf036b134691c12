"""Tells when code gets at the memory of an embedding's weight, and so could write to it unseen."""

from collections.abc import Callable
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

# They share the memory by something other than a tensor.
_EXPORTS = {
    torch.Tensor.numpy,
    torch.Tensor.__array__,
    torch.Tensor.__dlpack__,
    torch.Tensor.__cuda_array_interface__.__get__,
    torch.Tensor.data_ptr,
    torch.Tensor.storage,
    torch.Tensor.untyped_storage,
}
_SET_DATA = torch.Tensor.data.__set__
_listeners = WeakIdKeyDictionary()

# Within it, a watched weight is a plain parameter.
unwatched = torch._C.DisableTorchFunctionSubclass


def count_sharers(tensor: torch.Tensor) -> int:
    """It is higher while a view of the tensor lives, in any framework."""
    return int(torch._C._storage_Use_Count(tensor.untyped_storage()._cdata))


def _tensors_in(value: Any) -> list[torch.Tensor]:
    items = value if isinstance(value, list | tuple) else [value]
    return [it for it in items if isinstance(it, torch.Tensor)]


class WatchedWeight(torch.nn.Parameter):  # type: ignore[misc]
    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        with unwatched():
            if torch.compiler.is_compiling():
                return function(*args, **kwargs)
            given = (it for arg in (*args, *kwargs.values()) for it in _tensors_in(arg))
            weights = [(it, count_sharers(it)) for it in given if it in _listeners]
            result = function(*args, **kwargs)
            for weight, sharers in weights:
                if function == _SET_DATA and weight is args[0]:
                    torch.autograd.graph.increment_version(weight)
                elif function in _EXPORTS or count_sharers(weight) > sharers:
                    _listeners[weight](weight, sharers)
            return result

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.nn.Parameter:
        with unwatched():
            copy = super().__deepcopy__(memo)
        copy.__class__ = torch.nn.Parameter
        return copy


def watch(weight: torch.nn.Parameter, on_view: Callable[[torch.Tensor, int], None]) -> None:
    """`on_view` gets the weight, and its count of sharers before the view."""
    weight.__class__ = WatchedWeight
    _listeners[weight] = on_view


def unwatch(weight: torch.nn.Parameter, on_view: Callable[[torch.Tensor, int], None]) -> None:
    """Unless a later worker has taken the weight over."""
    if _listeners.get(weight) == on_view:
        weight.__class__ = torch.nn.Parameter
        del _listeners[weight]
