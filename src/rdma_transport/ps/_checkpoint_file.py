"""One file of a checkpoint. docs/ps.md gives the format, which every later release must read."""

import contextlib
import json
import os
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

import rdma_transport as rt
from rdma_transport.ps._layout import Array

FORMAT = "rdma_transport.ps"
VERSION = 2

CHUNK = 1 << 20
# The library maps the file, and pages once read count as this process's until it is closed.
_MOST_MAPPED = 8 << 20


class CheckpointError(rt.TransportError):
    """A checkpoint is damaged or does not fit the job, or cannot be written. It names the file."""


def damaged(path: Path, why: object) -> CheckpointError:
    return CheckpointError(
        f"{path} is damaged: {why}. It has been left as it is. Restore it, or move "
        f"{path.parent} away to resume from the checkpoint before"
    )


def _checksum(array: Array, so_far: int = 0) -> int:
    stored = array.astype(array.dtype.newbyteorder("<"), copy=False)
    return zlib.crc32(stored.view(np.uint8).data, so_far)


def synchronize(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def write(path: Path, description: Mapping[str, Any], tensors: dict[str, Array]) -> None:
    checksums = {key: _checksum(tensor) for key, tensor in tensors.items()}
    text = json.dumps({**description, "crc32": checksums}, sort_keys=True)
    metadata = {
        "format": FORMAT,
        "version": str(VERSION),
        "description": text,
        "description_crc32": str(zlib.crc32(text.encode())),
    }
    try:
        save_file(tensors, path, metadata)
        # The library makes it private. The folder was made under the user's umask.
        with contextlib.suppress(PermissionError):
            path.chmod(path.parent.stat().st_mode & 0o666)
        synchronize(path)
        synchronize(path.parent)
    except (OSError, SafetensorError) as error:
        raise CheckpointError(f"{path} could not be written: {error}") from error


class Reader:
    """Checks the description at once, and each tensor as it is read."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._file: Any = None
        self._mapped = 0
        with self._blaming_the_file():
            metadata = self._open().metadata() or {}
        self._file = None
        if metadata.get("format") != FORMAT:
            raise damaged(path, "it is not marked as a parameter server's checkpoint")
        if metadata.get("version") not in ("1", str(VERSION)):
            raise CheckpointError(
                f"{path} has format version {metadata.get('version')}, and this release of "
                f"rdma_transport reads only 1 and {VERSION}; upgrade it"
            )
        self.version = int(metadata["version"])
        text = metadata.get("description", "")
        if str(zlib.crc32(text.encode())) != metadata.get("description_crc32"):
            raise damaged(path, "its description does not match its checksum")
        with self._blaming_the_file():
            self.description: dict[str, Any] = json.loads(text)

    @contextlib.contextmanager
    def _blaming_the_file(self) -> Iterator[None]:
        try:
            yield
        except (SafetensorError, ValueError, TypeError, FileNotFoundError) as error:
            raise damaged(self.path, error if self.path.exists() else "it is missing") from None
        except OSError as error:
            raise CheckpointError(f"{self.path} could not be read: {error}") from error

    def _open(self) -> Any:
        if self._file is None or self._mapped >= _MOST_MAPPED:
            self._file, self._mapped = safe_open(self.path, "np"), 0
        return self._file

    def chunks(self, key: str, count: int, dtype: str, length: int) -> Iterator[Array]:
        """A tensor of `count` elements, `length` at a time. Its checksum is checked at the end."""
        checksum = 0
        with self._blaming_the_file():
            if self._open().get_slice(key).get_shape() != [count]:
                raise damaged(self.path, f"{key!r} has the wrong shape")
        for begin in range(0, count, length):
            with self._blaming_the_file():
                chunk = self._open().get_slice(key)[begin : min(begin + length, count)]
            if chunk.dtype.name != dtype:
                raise damaged(self.path, f"{key!r} has the wrong dtype")
            self._mapped += chunk.nbytes
            checksum = _checksum(chunk, checksum)
            yield chunk
        if checksum != self.description["crc32"][key]:
            raise damaged(self.path, f"{key!r} does not match its checksum")

    def read(self, key: str, start: int, stop: int, out: Array, out_start: int) -> None:
        """`key` holds elements `start` to `stop`, and `out` those from `out_start` on."""
        begin = start
        for chunk in self.chunks(key, stop - start, out.dtype.name, CHUNK // out.itemsize):
            low, high = max(begin, out_start), min(begin + len(chunk), out_start + len(out))
            if low < high:
                out[low - out_start : high - out_start] = chunk[low - begin : high - begin]
            begin += len(chunk)

    def close(self) -> None:
        self._file = None
