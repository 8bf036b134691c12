"""Build and cache what a guest boots from: a kernel and an initial RAM disk."""

import fcntl
import hashlib
import os
import shutil
from dataclasses import dataclass
from pathlib import Path

from . import _cpio, _kernel, _modules, _programs, _scripts
from ._machine import Machine
from ._report import SoftRoceError, note

_REQUIRED_MODULES = (
    "virtio_pci",
    "virtio_console",
    "virtio_net",
    "9pnet_virtio",
    "9p",
    "overlay",
    "rdma_rxe",
    "rdma_ucm",
    "dummy",
    "veth",
    "macvlan",
    "sch_netem",
)
# Older kernels' rdma_rxe asks the crypto layer for it by name, so it is no listed dependency.
_OPTIONAL_MODULES = ("crc32_generic",)
_OS_RELEASE = Path("/etc/os-release")


@dataclass(frozen=True)
class Image:
    folder: Path

    @property
    def kernel(self) -> Path:
        return self.folder / "vmlinuz"

    @property
    def ram_disk(self) -> Path:
        return self.folder / "initrd"

    def exists(self) -> bool:
        return self.kernel.is_file() and self.ram_disk.is_file()


def locate(machine: Machine) -> Image:
    """Say where the image belongs, whether or not it has been built."""
    # The kernel's version is not in the key: asking apt for it would slow every run down.
    distribution = _OS_RELEASE.read_bytes() if _OS_RELEASE.exists() else b""
    recipe = repr((_scripts.INIT, _REQUIRED_MODULES, _OPTIONAL_MODULES, distribution))
    key = hashlib.sha256(recipe.encode()).hexdigest()[:16]
    return Image(_cache_folder() / f"{machine.debian_name}-{key}")


def ensure(machine: Machine) -> Image:
    """Return the image, building it first if need be."""
    image = locate(machine)
    if image.exists():
        return image

    cache = image.folder.parent
    cache.mkdir(parents=True, exist_ok=True)
    with (cache / "lock").open("w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            note("waiting for another run to build the guest image")
            fcntl.flock(lock, fcntl.LOCK_EX)
        if not image.exists():
            _build_atomically(machine, image)
    return image


def _cache_folder() -> Path:
    # The XDG specification says to ignore a relative path.
    base = Path(os.environ.get("XDG_CACHE_HOME", ""))
    return (base if base.is_absolute() else Path.home() / ".cache") / "rdma_transport/softroce"


def _build_atomically(machine: Machine, image: Image) -> None:
    # The lock makes a fixed name safe, and so a killed build's remains get cleared.
    scratch = image.folder.with_name("building")
    shutil.rmtree(scratch, ignore_errors=True)
    staged = Image(scratch / "image")
    staged.folder.mkdir(parents=True)
    try:
        _build(machine, scratch, staged)
        shutil.rmtree(image.folder, ignore_errors=True)
        staged.folder.rename(image.folder)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def _build(machine: Machine, scratch: Path, image: Image) -> None:
    kernel = _kernel.choose(machine)
    if kernel is None:
        raise SoftRoceError("apt knows of no kernel package. Run: sudo apt-get update")
    note(f"building the guest image from Linux {kernel.release}; later runs reuse it")
    root = _kernel.fetch(kernel, scratch)
    modules = _modules.collect(root, _REQUIRED_MODULES, _OPTIONAL_MODULES)
    files = {
        "init": _scripts.INIT.encode(),
        "busybox": Path(_programs.require("busybox")).read_bytes(),
        "load-order": "\n".join(modules).encode(),
        **{f"{name}.ko": content for name, content in modules.items()},
    }
    shutil.copyfile(root / f"boot/vmlinuz-{kernel.release}", image.kernel)
    image.ram_disk.write_bytes(_cpio.archive(files))
