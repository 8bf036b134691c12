"""Notices views of an embedding's weight, through which it can change with no new version."""

import threading
import weakref
from collections.abc import Callable
from typing import Any

import torch

# They give out the memory with no reference that could be counted, so it may be in use for good.
_ADDRESSES = {
    torch.Tensor.__cuda_array_interface__.__get__,
    torch.Tensor.data_ptr,
    torch.Tensor.storage,
    torch.Tensor.untyped_storage,
}

# By the id of the weight. torch cannot swap a tensor that has a weak reference.
_watches: "weakref.WeakValueDictionary[int, Watch]" = weakref.WeakValueDictionary()

# Within it, a watched weight is a plain parameter.
unwatched = torch._C.DisableTorchFunctionSubclass


def _count_sharers(tensor: torch.Tensor) -> int:
    """It is higher while a view of the tensor lives, in any framework."""
    with unwatched():
        return int(torch._C._storage_Use_Count(tensor.untyped_storage()._cdata))


class WatchedWeight(torch.nn.Parameter):  # type: ignore[misc]
    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_compiling():
            with unwatched():
                return function(*args, **kwargs)
        given = [*args, *kwargs.values()]
        given += [it for arg in given if isinstance(arg, list | tuple) for it in arg]
        weights = [it for it in given if type(it) is cls]
        watches = list(filter(None, map(_watches.get, map(id, weights))))
        before = [_count_sharers(it.weight) for it in watches]
        if weights and set(types) - {cls, torch.Tensor}:
            result = _call_on_plain(weights, function, args, kwargs)
        else:
            with unwatched():
                result = function(*args, **kwargs)
        for watch, sharers in zip(watches, before, strict=True):
            if function in _ADDRESSES or _count_sharers(watch.weight) > sharers:
                watch.note_view(is_lasting=function in _ADDRESSES)
        return result

    @property
    def data(self) -> torch.Tensor:
        """Writes through it count in the version, in compiled code too."""
        return self.detach()

    @data.setter
    def data(self, value: torch.Tensor) -> None:
        with unwatched():
            # `Module.to` assigns each parameter to itself when it has nothing to do.
            if value is not self:
                torch.Tensor.data.__set__(self, value)
                torch.autograd.graph.increment_version(self)

    def __dlpack__(self, **options: Any) -> Any:
        """Exports a view, since an export of the weight itself would not be counted."""
        return self.detach().requires_grad_(self.requires_grad).__dlpack__(**options)

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.nn.Parameter:
        with unwatched():
            copy = super().__deepcopy__(memo)
        copy.__class__ = torch.nn.Parameter
        return copy


def _call_on_plain(weights: list[Any], function: Any, args: Any, kwargs: Any) -> Any:
    """Leaves the call to another argument's subclass, which would refuse to work with ours."""
    try:
        for weight in weights:
            weight.__class__ = torch.nn.Parameter
        return function(*args, **kwargs)
    finally:
        for weight in weights:
            weight.__class__ = WatchedWeight


class Watch:
    """Reads a weight whole, by `read`, only from when it gets a view until a step finds none."""

    def __init__(self, weight: torch.nn.Parameter, read: Callable[[torch.Tensor], object]) -> None:
        self.weight, self._read = weight, read
        # What `read` gave before the first view of this step could be written to.
        self._before: object | None = None
        self._is_lasting = False
        # The count of sharers when there is no view.
        self._alone = float("inf")
        weight.__class__ = WatchedWeight
        _watches[id(weight)] = self

    def close(self) -> None:
        """Unless a later worker has taken the weight over."""
        if _watches.get(id(self.weight)) is self:
            del _watches[id(self.weight)]
            if type(self.weight) is WatchedWeight:
                self.weight.__class__ = torch.nn.Parameter

    def note_view(self, is_lasting: bool = False) -> None:
        self._is_lasting |= is_lasting
        if self._before is None:
            # A new thread is outside the caller's tracer and transforms.
            thread = threading.Thread(target=self._remember, name="rdma_transport.ps checksum")
            thread.start()
            thread.join()

    def _remember(self) -> None:
        self._before = self._read(self.weight)

    def begin_step(self) -> None:
        self._before, sharers = None, _count_sharers(self.weight)
        self._alone = min(self._alone, sharers)
        if self._is_lasting or sharers > self._alone:
            self._remember()

    def has_changed(self, if_unknown: bool) -> bool:
        """It is unknown with a view that was made past `__torch_function__`, as by `set_`."""
        if self._before is None:
            return if_unknown and _count_sharers(self.weight) > self._alone
        return self._before != self._read(self.weight)
