"""Fetch the distribution's kernel with apt, and unpack it without installing it."""

import re
from dataclasses import dataclass
from pathlib import Path

from . import _programs
from ._machine import Machine
from ._report import SoftRoceError

_DOWNLOAD_SECONDS = 1800


@dataclass(frozen=True)
class Kernel:
    release: str
    packages: list[str]

    @property
    def is_ubuntu(self) -> bool:
        return self.release.endswith("-generic")


def choose(machine: Machine) -> Kernel | None:
    """Pick a kernel from apt's package lists, if they hold one."""
    # Newer kernels first: soft-RoCE had many fixes after Debian's 6.1 and Ubuntu's 5.15.
    metapackages = (
        f"linux-image-6.12-{machine.debian_name}",
        f"linux-image-{machine.debian_name}",
        "linux-image-generic-hwe-22.04",
        "linux-image-generic",
    )
    for metapackage in metapackages:
        names = _dependencies(metapackage)
        image = next((name for name in names if re.match(r"linux-image-\d+\.\d+\.\d", name)), None)
        if image is not None:
            release = image.removeprefix("linux-image-")
            names += _dependencies(image)
            parts = (f"linux-modules-{release}", f"linux-modules-extra-{release}")
            return Kernel(release, [image, *(part for part in parts if part in names)])
    return None


def fetch(kernel: Kernel, folder: Path) -> Path:
    """Unpack the kernel's packages under `folder`, and return the root of their files."""
    try:
        _programs.call(
            "apt-get", "download", *kernel.packages, cwd=folder, timeout=_DOWNLOAD_SECONDS
        )
    except SoftRoceError as error:
        raise SoftRoceError(
            f"{error}\nIf the package lists are out of date, run: sudo apt-get update"
        ) from None
    root = folder / "root"
    for archive in sorted(folder.glob("*.deb")):
        _programs.call("dpkg-deb", "--extract", archive, root, timeout=600)
    return root


def _dependencies(package: str) -> list[str]:
    try:
        # Without Pattern-Only, apt takes an unknown name with a dot for a regular expression.
        listing = _programs.call("apt-cache", "-oAPT::Cmd::Pattern-Only=true", "depends", package)
    except SoftRoceError:
        return []
    return re.findall(r"^[ |]*Depends: (\S+)$", listing.decode(), re.MULTILINE)
