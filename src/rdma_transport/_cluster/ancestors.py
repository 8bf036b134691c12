"""This process and its ancestors, as /proc shows them."""

import os
from collections.abc import Iterator
from pathlib import Path


def read(pid: int, file: str) -> list[str]:
    """The entries of its `cmdline` or `environ`; none if it has ended or is another user's."""
    try:
        return os.fsdecode(Path(f"/proc/{pid}/{file}").read_bytes()).split("\0")[:-1]
    except OSError:
        return []


def upward_from(pid: int) -> Iterator[int]:
    """That process, its parent and so on, to the top of this process namespace."""
    while pid:
        yield pid
        try:
            # The command's name, in brackets, may hold anything.
            pid = int(Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[1])
        except OSError:
            return
