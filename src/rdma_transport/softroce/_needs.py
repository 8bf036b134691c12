"""Work out what a run lacks on this host, and how to get it."""

import os
import struct
from pathlib import Path

from . import _devices, _image, _kernel, _programs
from ._machine import Machine
from ._report import SoftRoceError

RXE_PROVIDER = Path("/etc/libibverbs.d/rxe.driver")
_PT_INTERP = 3


def check_guest(machine: Machine) -> None:
    """Raise, naming everything that is missing at once, unless a guest can be booted."""
    missing = _missing_for_soft_roce()
    if _programs.find(machine.qemu) is None:
        missing[machine.qemu_package] = machine.qemu
    problems = []
    if not _image.locate(machine).exists():
        if not _has_static_busybox():
            missing["busybox-static"] = "a statically linked busybox"
        if not all(map(_programs.find, ("apt-get", "apt-cache", "dpkg-deb"))):
            raise SoftRoceError(
                "this host has no apt to fetch a guest's kernel with. Run in a Debian or Ubuntu "
                "container, or use this host's own kernel with --load-on NETDEV."
            )
        kernel = _kernel.choose(machine)
        if kernel is None:
            problems.append("a kernel in apt's package lists")
        # Until the lists are fetched, it is not known whether the modules will need zstd.
        if (kernel is None or kernel.is_ubuntu) and _programs.find("zstd") is None:
            missing["zstd"] = "zstd"
    _raise_if_any("a guest", missing, problems)


def check_load(interface: str) -> None:
    """Raise unless soft-RoCE can be added to `interface` on this host."""
    if not (_devices.SYSFS / "class/net" / interface).exists():
        names = sorted(path.name for path in _devices.SYSFS.glob("class/net/*"))
        raise SoftRoceError(f"there is no interface {interface}; this host has {', '.join(names)}")
    missing = _missing_for_soft_roce()
    if _programs.find("modprobe") is None:
        missing["kmod"] = "modprobe"
    _raise_if_any("--load-on", missing, [])
    if os.geteuid() != 0:
        raise SoftRoceError("--load-on changes this host's kernel, so it needs root")


def _missing_for_soft_roce() -> dict[str, str]:
    """Map each package to install to what is wanted from it."""
    missing = {}
    if _programs.find("rdma") is None:
        missing["iproute2"] = "the rdma program"
    if not RXE_PROVIDER.exists():
        missing["ibverbs-providers"] = "the rxe provider of libibverbs"
    return missing


def _has_static_busybox() -> bool:
    path = _programs.find("busybox")
    if path is None:
        return False
    # The RAM disk has no C library, and the plain busybox package installs the same name.
    program = Path(path).read_bytes()
    if not program.startswith(b"\x7fELF\x02\x01"):
        return False
    table, entry_size, count = struct.unpack_from("<Q14xHH", program, 32)
    offsets = (table + index * entry_size for index in range(count))
    return all(struct.unpack_from("<I", program, offset)[0] != _PT_INTERP for offset in offsets)


def _raise_if_any(subject: str, missing: dict[str, str], problems: list[str]) -> None:
    if not missing and not problems:
        return
    sudo = "" if os.geteuid() == 0 else "sudo "
    remedy = f"{sudo}apt-get update"
    if missing:
        packages = " ".join(sorted(missing))
        remedy += f" && {sudo}apt-get install -y --no-install-recommends {packages}"
    lines = "".join(f"  - {line}\n" for line in (*missing.values(), *problems))
    raise SoftRoceError(f"{subject} needs what this host lacks:\n{lines}Run:\n  {remedy}")
