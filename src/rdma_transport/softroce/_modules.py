"""Collect kernel modules and their dependencies from an unpacked kernel."""

import re
from collections.abc import Sequence
from pathlib import Path

from . import _programs
from ._report import SoftRoceError

_FILE_NAME = re.compile(r"(.+)\.ko(\.xz|\.zst)?")
# One record of a module's .modinfo section. Reading it here spares the user depmod.
_DEPENDS = re.compile(rb"\0depends=([\w,-]*)\0")


def collect(root: Path, required: Sequence[str], optional: Sequence[str]) -> dict[str, bytes]:
    """Map names to uncompressed modules, in load order. Built-in modules are left out."""
    files = {
        _module_name(path.name): path
        for path in root.rglob("*.ko*")
        if _FILE_NAME.fullmatch(path.name)
    }
    built_in = {
        _module_name(Path(line).name)
        for listing in root.rglob("modules.builtin")
        for line in listing.read_text().split()
    }
    modules: dict[str, bytes] = {}

    def add(name: str) -> None:
        if name in modules or name in built_in:
            return
        if name not in files:
            raise SoftRoceError(f"the distribution's kernel has no {name} module")
        content = _decompress(files[name])
        for dependency in _dependencies(content):
            add(dependency)
        modules[name] = content

    for name in (*(name for name in optional if name in files), *required):
        add(name)
    return modules


def _module_name(file_name: str) -> str:
    return file_name.partition(".")[0].replace("-", "_")


def _dependencies(content: bytes) -> list[str]:
    match = _DEPENDS.search(content)
    names = match[1].decode().split(",") if match else []
    return [_module_name(name) for name in names if name]


def _decompress(path: Path) -> bytes:
    if path.suffix == ".xz":
        import lzma  # Self-built Pythons may lack it, and only this step needs it.

        return lzma.decompress(path.read_bytes())
    if path.suffix == ".zst":
        return _programs.call("zstd", "--decompress", "--stdout", path)
    return path.read_bytes()
