"""A folder of checkpoints. Each is written as a draft, and counts once that has been renamed."""

import contextlib
import importlib
import os
import re
import secrets
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import rdma_transport as rt
from rdma_transport.ps import _checkpoint_file, _tensors
from rdma_transport.ps._checkpoint import Checkpoint, part_name, write_part
from rdma_transport.ps._checkpoint_file import CheckpointError, damaged
from rdma_transport.ps._share import Share

_COMPLETE = re.compile(r"step-([0-9]{9,})")
_DRAFT = re.compile(r"draft-[0-9]{9,}-[0-9a-f]{16}")


def _draft_name(step: int) -> str:
    return f"draft-{step:09}-{secrets.token_hex(8)}"


@contextlib.contextmanager
def _using(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise CheckpointError(f"{path} cannot be used for checkpoints: {error}") from error


def _as_path(path: str | os.PathLike[str]) -> Path:
    if not isinstance(path, str | os.PathLike) or not os.fspath(path):
        raise rt.ConfigError(f"a folder of checkpoints must be a path, not {path!r:.80}")
    return Path(path).expanduser().absolute()


def _is_checkpoint(folder: Path) -> bool:
    return any(folder.glob("part-*.safetensors"))


def _newest(folder: Path) -> Checkpoint | None:
    with _using(folder):
        found = [(int(it[1]), it[0]) for it in map(_COMPLETE.fullmatch, os.listdir(folder)) if it]
    if not found:
        return None
    step, name = max(found)
    checkpoint = Checkpoint(folder / name)
    if checkpoint.step != step:
        raise damaged(checkpoint.path / part_name(0), f"it is of step {checkpoint.step}")
    return checkpoint


def load_checkpoint(
    path: str | os.PathLike[str], *, framework: str = "numpy", tables: bool = True
) -> dict[str, Any]:
    """The parameters of one checkpoint, or of the newest in a server's `checkpoint_dir`.

    Those of a TorchWorker have the keys of its module's state dict.
    """
    if framework not in ("numpy", "torch"):
        raise rt.ConfigError(f'framework must be "numpy" or "torch", not {framework!r:.80}')
    folder = _as_path(path)
    is_one = _COMPLETE.fullmatch(folder.name) or _is_checkpoint(folder)
    checkpoint = Checkpoint(folder) if is_one else _newest(folder)
    if checkpoint is None:
        raise CheckpointError(f"{folder} holds no complete checkpoint")
    found = checkpoint.parameters(tables)
    if framework == "torch":
        importlib.import_module("torch")
        found = {name: _tensors.as_torch(array) for name, array in found.items()}
    keys = checkpoint.schema["keys"] or {name: name for name in found}
    return {key: found[name] for key, name in keys.items() if name in found}


class Folder:
    def __init__(self, path: str | os.PathLike[str], every: int, keep: int) -> None:
        self.every = every
        self._path = _as_path(path)
        if _is_checkpoint(self._path):
            raise rt.ConfigError(
                f"checkpoint_dir {self._path} is one checkpoint; give the folder that holds it, "
                "after moving away any newer one"
            )
        self._keep = keep
        self._published: list[int] = []
        self._last_finite: int | None = None

    # ---- For the coordinator ----

    def newest(self) -> Checkpoint | None:
        return _newest(self._path)

    def begin(self, step: int) -> str:
        draft = _draft_name(step)
        with _using(self._path):
            (self._path / draft).mkdir(parents=True)
        return draft

    def publish(self, draft: str, step: int, is_finite: bool) -> None:
        with _using(self._path):
            # This fails rather than replace a folder that holds anything.
            (self._path / draft).rename(self._path / f"step-{step:09}")
            _checkpoint_file.synchronize(self._path)
        self._published.append(step)
        self._last_finite = step if is_finite else self._last_finite
        for old in [it for it in self._published[: -self._keep] if it != self._last_finite]:
            self._published.remove(old)
            # Renamed first, so that a crash cannot leave half a checkpoint under its own name.
            with contextlib.suppress(OSError):
                (self._path / f"step-{old:09}").rename(self._path / _draft_name(old))
        self.sweep()

    def sweep(self) -> None:
        """Removes drafts. No server may be writing."""
        with contextlib.suppress(OSError):
            for name in filter(_DRAFT.fullmatch, os.listdir(self._path)):
                shutil.rmtree(self._path / name, ignore_errors=True)

    # ---- For each server ----

    def probe(self, draft: str, server: str) -> None:
        if not os.access(self._path / draft, os.W_OK):
            raise CheckpointError(
                f"{server} cannot write to {self._path}, or sees another folder there than the "
                "first server does; checkpoint_dir must be shared by all the servers",
                peer=server,
            )

    def open(self, name: str) -> Checkpoint:
        return Checkpoint(self._path / name)

    def write(self, draft: str, part: int, whole_job: Mapping[str, Any], share: Share) -> list[str]:
        """Returns as `write_part` does."""
        description = {**whole_job, "id": draft.rpartition("-")[2], "part": part}
        return write_part(self._path / draft / part_name(part), description, share)
