"""Turns received arrays into each framework's tensors."""

import functools
import importlib
import re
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

    def gpu(self, ordinal: int | None) -> Any:
        """Its own name for that GPU, or for its current one."""
        raise TypeError("its results are in host memory; ask for torch, cupy or jax")

    def convert_on(self, gpu: Any, array: NDArray[Any]) -> Any:
        """The result is safe to use on any stream."""
        raise NotImplementedError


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

    def gpu(self, ordinal: int | None) -> Any:
        cuda = self.module.cuda
        if (ordinal or 0) >= cuda.device_count():
            raise IndexError("there is no such device")
        return self.module.device("cuda", cuda.current_device() if ordinal is None else ordinal)

    def convert_on(self, gpu: Any, array: NDArray[Any]) -> Any:
        # Unless it is told not to block, this waits for its stream.
        return self.convert(array).to(gpu)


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
        return self._put(array, self.module.local_devices(backend="cpu")[0])

    def gpu(self, ordinal: int | None) -> Any:
        gpus = self.module.local_devices(backend="cuda")
        named = [gpu for gpu in gpus if ordinal in (None, gpu.local_hardware_id)]
        if not named:
            raise IndexError("there is no such device")
        return named[0]

    def convert_on(self, gpu: Any, array: NDArray[Any]) -> Any:
        return self._put(array, gpu).block_until_ready()

    def _put(self, array: NDArray[Any], device: Any) -> Any:
        # The option is per thread, and may have been turned off since the receive began.
        with self._enable_x64(True):
            return self.module.device_put(_in_native_order(array), device)


class _Cupy(Framework):
    name = "cupy"

    def dtypes(self) -> frozenset[str]:
        return frozenset(it for it in _NARROW | _WIDE if not it.startswith(("bfloat", "float8")))

    def gpu(self, ordinal: int | None) -> Any:
        runtime = self.module.cuda.runtime
        if ordinal is not None and ordinal >= runtime.getDeviceCount():
            raise IndexError("there is no such device")
        return runtime.getDevice() if ordinal is None else ordinal

    def convert_on(self, gpu: Any, array: NDArray[Any]) -> Any:
        with self.module.cuda.Device(gpu):
            tensor = self.module.asarray(_in_native_order(array))
            self.module.cuda.get_current_stream().synchronize()
        return tensor


class _OnGpu(Framework):
    """The framework's own allocator must make the result, so the framework copies it."""

    def __init__(self, framework: Framework, gpu: Any) -> None:
        self.name, self.advice = framework.name, framework.advice
        self._framework = framework
        self._gpu = gpu

    def dtypes(self) -> frozenset[str] | None:
        return self._framework.dtypes()

    def convert(self, array: NDArray[Any]) -> Any:
        return self._framework.convert_on(self._gpu, array)


_KINDS = {kind.name: kind for kind in (Framework, _Torch, _Cupy, _TensorFlow, _Jax)}


@functools.cache
def _load(name: str) -> Framework:
    try:
        return _KINDS[name](importlib.import_module(name))
    except ImportError as error:
        raise ConfigError(f"framework={name!r} cannot be imported: {error}") from error


def _ordinal(device: object) -> int | None:
    """None for the current one. CuPy's devices print as <CUDA Device 1>."""
    # JAX numbers its CPUs and TPUs in the same way.
    if getattr(device, "platform", None) in ("gpu", "cuda"):
        device = getattr(device, "local_hardware_id", device)
    text = show(device) if isinstance(device, int) else str(device).strip().lower()
    found = re.fullmatch(r"(?:cuda|gpu)|(?:cuda:|gpu:|<cuda device )?(\d{1,4})>?", text, re.ASCII)
    if not found:
        raise ConfigError(f"device must be 'cpu', 'cuda' or such as 'cuda:1', not {show(device)}")
    return int(found[1]) if found[1] else None


def find(name: object, device: object) -> Framework:
    if not isinstance(name, str) or name not in _KINDS:
        raise ConfigError(f"framework must be one of {', '.join(_KINDS)}, not {show(name)}")
    named_cpu = not isinstance(device, int) and str(device).strip().lower() in ("cpu", "cpu:0")
    if name != "cupy" and (device is None or named_cpu):
        return _load(name)
    if named_cpu:
        raise ConfigError("CuPy's arrays are on a GPU; for the CPU, ask for framework='numpy'")
    ordinal = None if device is None else _ordinal(device)
    framework = _load(name)
    try:
        return _OnGpu(framework, framework.gpu(ordinal))
    except Exception as error:
        # Each has errors of its own for a build or a machine without CUDA.
        raise ConfigError(f"{name} cannot use device={show(device)}: {error}") from error
