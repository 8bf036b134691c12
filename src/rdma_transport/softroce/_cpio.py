"""Write the archive format that the kernel unpacks at boot ("newc" cpio)."""

import stat
from collections.abc import Mapping


def archive(files: Mapping[str, bytes]) -> bytes:
    """Pack executable files into the root folder. Archives may be concatenated."""
    entries = [_entry(name, stat.S_IFREG | 0o755, content) for name, content in files.items()]
    return b"".join([*entries, _entry("TRAILER!!!", 0, b"")])


def _entry(name: str, mode: int, content: bytes) -> bytes:
    path = name.encode() + b"\0"
    # Inode, mode, owner, group, links, time, size, four device numbers, name size, checksum.
    fields = (0, mode, 0, 0, 1, 0, len(content), 0, 0, 0, 0, len(path), 0)
    header = b"070701" + b"".join(b"%08x" % field for field in fields)
    return _padded(header + path) + _padded(content)


def _padded(data: bytes) -> bytes:
    return data + bytes(-len(data) % 4)
