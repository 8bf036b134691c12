"""Turns received arrays into each framework's tensors."""

import functools
import importlib
from types import ModuleType
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rdma_transport._errors import ConfigError, show

_NARROW = frozenset(
    {"bool", "int8", "int16", "int32", "uint8", "uint16", "uint32"}
    | {"float16", "bfloat16", "float32", "complex64", "float8_e4m3fn", "float8_e5m2"}
)
_WIDE = frozenset({"int64", "uint64", "float64", "complex128"})
_OPTIONAL = frozenset(
    {"complex32", "float8_e3m4", "float8_e4m3", "float8_e4m3b11fnuz", "float8_e4m3fnuz"}
    | {"float8_e5m2fnuz", "float8_e8m0fnu"}
)


def _in_native_order(array: NDArray[Any]) -> NDArray[Any]:
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))


class Framework:
    """NumPy, and the base of the others."""

    name = "numpy"
    advice = ""

    def __init__(self, module: ModuleType) -> None:
        self.module = module

    def dtypes(self) -> frozenset[str] | None:
        """The ones that it holds exactly, or None for all. Any other stays queued."""
        return None

    def convert(self, array: NDArray[Any]) -> Any:
        return array


class _Torch(Framework):
    name = "torch"

    def __init__(self, module: ModuleType) -> None:
        super().__init__(module)
        self._dtypes = _NARROW | _WIDE | {name for name in _OPTIONAL if hasattr(module, name)}

    def dtypes(self) -> frozenset[str]:
        return self._dtypes

    def convert(self, array: NDArray[Any]) -> Any:
        array = _in_native_order(array)
        if array.dtype.isbuiltin != 2:
            return self.module.from_numpy(array)
        bits = self.module.from_numpy(array.view(f"i{array.itemsize}"))
        return bits.view(getattr(self.module, array.dtype.name))


class _TensorFlow(Framework):
    name = "tensorflow"

    def dtypes(self) -> frozenset[str]:
        return _NARROW | _WIDE

    def convert(self, array: NDArray[Any]) -> Any:
        return self.module.convert_to_tensor(_in_native_order(array))


class _Jax(Framework):
    name = "jax"
    advice = " JAX holds 64-bit values only with jax_enable_x64."

    def __init__(self, module: ModuleType) -> None:
        super().__init__(module)
        more = (_OPTIONAL - {"complex32"}) | {"float4_e2m1fn", "int4", "uint4"}
        self._narrow = _NARROW | {name for name in more if hasattr(module.numpy, name)}
        self._all = self._narrow | _WIDE
        home = module if hasattr(module, "enable_x64") else module.experimental
        self._enable_x64 = home.enable_x64

    def dtypes(self) -> frozenset[str]:
        wide = self.module.dtypes.canonicalize_dtype(np.float64) == np.float64
        return self._all if wide else self._narrow

    def convert(self, array: NDArray[Any]) -> Any:
        # The option is per thread, and may have been turned off since the receive began.
        with self._enable_x64(True):
            return self.module.device_put(_in_native_order(array), self.module.devices("cpu")[0])


_KINDS = {kind.name: kind for kind in (Framework, _Torch, _TensorFlow, _Jax)}


@functools.cache
def _load(name: str) -> Framework:
    try:
        return _KINDS[name](importlib.import_module(name))
    except ImportError as error:
        raise ConfigError(f"framework={name!r} cannot be imported: {error}") from error


def find(name: object, device: object) -> Framework:
    if name == "cupy" or (device is not None and str(device).lower() not in ("cpu", "cpu:0")):
        raise ConfigError(
            f"only host memory can be received into, not framework={name!r} on device={device!r}"
        )
    if not isinstance(name, str) or name not in _KINDS:
        raise ConfigError(f"framework must be one of {', '.join(_KINDS)}, not {show(name)}")
    return _load(name)
