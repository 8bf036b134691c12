"""Finds the plain tensor behind a torch tensor of any kind. It never imports torch itself."""

import sys
from collections.abc import Callable
from typing import Any

UNKNOWN_DEVICE = "only tensors in host memory or on a CUDA device can be transferred"


def is_instance(value: object, module: str, *classes: str) -> bool:
    """Nobody holds a framework's tensor before that framework has been imported."""
    loaded = sys.modules.get(module)
    if loaded is None:
        return False
    return isinstance(value, tuple(getattr(loaded, name, ()) for name in classes))


def unwrap(tensor: Any, writing: bool) -> Any:
    """The tensor that holds a wrapper's value. Any other is returned as it is."""
    while (inner := _unwrap_once(tensor, writing)) is not tensor:
        tensor = inner
    return tensor


def _unwrap_once(tensor: Any, writing: bool) -> Any:
    torch = sys.modules["torch"]
    if type(tensor) is not torch.Tensor:
        if is_instance(
            tensor, "torch.distributed._functional_collectives", "AsyncCollectiveTensor"
        ):
            tensor.trigger_wait()
            return tensor.elem
        if is_instance(tensor, "torch.distributed.tensor", "DTensor"):
            return _local_part(tensor)
        if is_instance(tensor, "torch.masked", "MaskedTensor"):
            raise TypeError(
                "a masked tensor would lose its mask; send get_data() and get_mask() as a mapping"
            )
        if is_instance(tensor, "torch._subclasses", "FakeTensor"):
            raise TypeError("a fake tensor cannot be transferred, as it has no values")
    functorch = torch._C._functorch
    if functorch.is_batchedtensor(tensor):
        raise TypeError("a tensor inside vmap cannot be transferred; send the whole batch outside")
    functional = torch._is_functional_tensor(tensor)
    if not (functional or functorch.is_gradtrackingtensor(tensor)):
        return tensor
    if writing:
        raise TypeError("out belongs to a torch.func transform; receive outside the function")
    if functional:
        torch._sync(tensor)
    return functorch.get_unwrapped(tensor)


def _local_part(tensor: Any) -> Any:
    mesh = tensor.device_mesh
    if mesh.get_coordinate() is None or not all(
        placement.is_replicate() or mesh.size(axis) == 1
        for axis, placement in enumerate(tensor.placements)
    ):
        raise TypeError(
            f"this process holds only a part of the DTensor, placed as {tensor.placements}; "
            "use to_local() for that part, full_tensor() on every rank for the whole, "
            "or publish and fetch"
        )
    with sys.modules["torch"].no_grad():
        return tensor.to_local()


def resolve(tensor: Any, writing: bool) -> Any:
    """A tensor whose memory holds the values. With `writing`, that is the original's memory."""
    torch = sys.modules["torch"]
    tensor = unwrap(tensor, writing)
    if tensor.layout is not torch.strided or tensor.is_nested or tensor.is_quantized:
        raise TypeError("sparse, nested and quantized tensors cannot be transferred")
    if not (tensor.is_cpu or tensor.is_cuda):
        raise TypeError(f"{UNKNOWN_DEVICE}, and this one is on {tensor.device}")
    if tensor._is_zerotensor():
        if writing:
            raise TypeError("out is an immutable zero tensor; clone it first")
        return torch.zeros(tensor.shape, dtype=tensor.dtype, device=tensor.device)
    if tensor.numel():
        _check_storage(tensor)
    # These views hold the unchanged values, and a flag that DLPack does not carry.
    if tensor.is_conj() or tensor.is_neg():
        if writing:
            raise TypeError("out is a conjugate or negative view; resolve it first")
        tensor = tensor.resolve_conj().resolve_neg()
    # The copy engines take strides slowly, so torch's own kernel gathers a source.
    if tensor.is_cuda and not (writing or tensor.is_contiguous()):
        tensor = tensor.detach().contiguous()
    return tensor


def _check_storage(tensor: Any) -> None:
    storage = tensor.untyped_storage()
    last = sum(
        (extent - 1) * stride for extent, stride in zip(tensor.shape, tensor.stride(), strict=True)
    )
    # A storage can be shrunk under its tensors, as FSDP does.
    if storage.nbytes() < (tensor.storage_offset() + last + 1) * tensor.element_size():
        raise TypeError("the tensor has no memory behind it: its storage was resized")
    try:
        address = storage.data_ptr()
    except RuntimeError:
        address = 0
    if not address:
        raise TypeError(
            f"this {type(tensor).__name__} has no memory of its own; use the plain tensors "
            "that it wraps, or convert it to one, as dequantize() does"
        )


def note_write(tensor: Any) -> None:
    """Makes `backward` raise if it needs the old values, as it does after `copy_`."""
    torch = sys.modules.get("torch")
    if torch and isinstance(tensor, torch.Tensor):
        plain = type(tensor) is torch.Tensor
        torch.autograd.graph.increment_version(
            [tensor] if plain else [tensor, unwrap(tensor, True)]
        )


def restore_shape(tensor: Any, shape: list[int], strides: list[int]) -> None:
    with sys.modules["torch"].inference_mode(tensor.is_inference()):
        tensor.as_strided_(shape, strides)


def trace_export(export: Callable[[], object]) -> Any:
    """The capsule that `export` returns, or the torch tensor that it is a capsule of."""
    torch = sys.modules.get("torch")
    if not hasattr(torch, "overrides"):
        return export()
    assert torch
    exported = []

    def watch(_: object, function: Any, __: object, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        if function is torch.Tensor.__dlpack__:
            exported.append((result, args[0]))
        return result

    with type("Watch", (torch.overrides.TorchFunctionMode,), {"__torch_function__": watch})():
        capsule = export()
    return next((tensor for result, tensor in exported if result is capsule), capsule)
