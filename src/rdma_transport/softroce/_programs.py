"""Find and call the host's programs."""

import os
import shlex
import shutil
import subprocess
from pathlib import Path

from ._report import SoftRoceError

# Debian leaves these off an ordinary user's PATH, and tc and modprobe live there.
SYSTEM_FOLDERS: tuple[str, ...] = ("/usr/sbin", "/sbin")


def search_path() -> str:
    folders = os.get_exec_path()
    return os.pathsep.join([*folders, *(each for each in SYSTEM_FOLDERS if each not in folders)])


def find(name: str) -> str | None:
    path = shutil.which(name, path=search_path())
    return os.path.abspath(path) if path else None


def require(name: str) -> str:
    path = find(name)
    if path is None:
        raise SoftRoceError(f"{name} is not installed")
    return path


def call(name: str, *arguments: str | Path, cwd: Path | None = None, timeout: float = 120) -> bytes:
    """Run a program and return its output, or raise with what it complained of."""
    words = [str(argument) for argument in arguments]
    shown = shlex.join([name, *words])
    try:
        result = subprocess.run(
            [require(name), *words],
            cwd=cwd,
            env={**os.environ, "LC_ALL": "C"},  # apt translates the words that are parsed.
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=timeout,
            check=False,
        )
    except subprocess.TimeoutExpired:
        raise SoftRoceError(f"`{shown}` did not finish in {timeout:g} s") from None
    if result.returncode != 0:
        complaint = result.stderr.decode(errors="replace").strip()
        raise SoftRoceError(f"`{shown}` failed with status {result.returncode}: {complaint}")
    return result.stdout
