"""A folder of checkpoints. Each is written as a draft, and counts once that has been renamed."""

import contextlib
import math
import os
import re
import secrets
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

import rdma_transport as rt
from rdma_transport.ps import _checkpoint_file
from rdma_transport.ps._checkpoint_file import CheckpointError, Reader, damaged
from rdma_transport.ps._layout import DTYPES, Array, Model, Run
from rdma_transport.ps._share import Share

_COMPLETE = re.compile(r"step-([0-9]{9,})")
_DRAFT = re.compile(r"draft-[0-9]{9,}-[0-9a-f]{16}")
_SAME_IN_EVERY_PART = ("id", "step", "local_steps", "model", "slots", "parts")


def _part_name(index: int) -> str:
    return f"part-{index:05}.safetensors"


def _draft_name(step: int) -> str:
    return f"draft-{step:09}-{secrets.token_hex(8)}"


def _by_prefix(share: Share) -> dict[str, dict[str, Array]]:
    return {"param": share.params, **{f"state/{slot}": it for slot, it in share.state.items()}}


@contextlib.contextmanager
def _using(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise CheckpointError(f"{path} cannot be used for checkpoints: {error}") from error


class Checkpoint:
    """Opening it checks that all its parts are there, and belong together."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._parts = [Reader(path / _part_name(0))]
        first = self._parts[0].description
        self._parts += [Reader(path / _part_name(index)) for index in range(1, first["parts"])]
        for index, part in enumerate(self._parts):
            if part.description["part"] != index:
                raise damaged(part.path, f"it holds part {part.description['part']}")
            if any(part.description[it] != first[it] for it in _SAME_IN_EVERY_PART):
                raise damaged(part.path, f"it is of another checkpoint than {_part_name(0)}")
        self.step: int = first["step"]
        self.local_steps: dict[str, int] = first["local_steps"]
        self.model: Model = first["model"]
        self._slots: list[str] = first["slots"]

    def restore(self, share: Share) -> None:
        if sorted(share.state) != self._slots:
            raise CheckpointError(
                f"{self.path} is of an optimizer with the state {self._slots}, and this one has "
                f"{sorted(share.state)}; use that optimizer, or another folder"
            )
        self._read(share.runs, _by_prefix(share))

    def parameters(self) -> dict[str, Array]:
        found = {
            name: np.empty(shape, DTYPES[dtype]) for name, (dtype, shape) in self.model.items()
        }
        runs = {name: Run(name, 0, math.prod(shape)) for name, (_, shape) in self.model.items()}
        self._read(runs, {"param": {name: array.reshape(-1) for name, array in found.items()}})
        return found

    def _read(self, runs: Mapping[str, Run], targets: Mapping[str, Mapping[str, Array]]) -> None:
        for part in self._parts:
            with contextlib.closing(part):
                for name, (start, stop) in part.description["ranges"].items():
                    run = runs.get(name)
                    if run and max(start, run.start) < min(stop, run.stop):
                        for prefix, arrays in targets.items():
                            part.read(f"{prefix}/{name}", start, stop, arrays[name], run.start)


def _as_path(path: str | os.PathLike[str]) -> Path:
    if not isinstance(path, str | os.PathLike) or not os.fspath(path):
        raise rt.ConfigError(f"a folder of checkpoints must be a path, not {path!r:.80}")
    return Path(path).expanduser().absolute()


def _newest(folder: Path) -> Checkpoint | None:
    with _using(folder):
        found = [(int(it[1]), it[0]) for it in map(_COMPLETE.fullmatch, os.listdir(folder)) if it]
    if not found:
        return None
    step, name = max(found)
    checkpoint = Checkpoint(folder / name)
    if checkpoint.step != step:
        raise damaged(checkpoint.path / _part_name(0), f"it is of step {checkpoint.step}")
    return checkpoint


def load_checkpoint(path: str | os.PathLike[str]) -> dict[str, Array]:
    """The parameters of one checkpoint, or of the newest in a server's `checkpoint_dir`."""
    folder = _as_path(path)
    is_one = _COMPLETE.fullmatch(folder.name) or any(folder.glob("part-*.safetensors"))
    checkpoint = Checkpoint(folder) if is_one else _newest(folder)
    if checkpoint is None:
        raise CheckpointError(f"{folder} holds no complete checkpoint")
    return checkpoint.parameters()


class Folder:
    def __init__(self, path: str | os.PathLike[str], every: int, keep: int) -> None:
        self.every = every
        self._path = _as_path(path)
        self._keep = keep
        self._published: list[int] = []

    # ---- For the coordinator ----

    def newest(self) -> Checkpoint | None:
        return _newest(self._path)

    def begin(self, step: int) -> str:
        draft = _draft_name(step)
        with _using(self._path):
            (self._path / draft).mkdir(parents=True)
        return draft

    def publish(self, draft: str, step: int) -> None:
        with _using(self._path):
            # This fails rather than replace a folder that holds anything.
            (self._path / draft).rename(self._path / f"step-{step:09}")
            _checkpoint_file.synchronize(self._path)
        self._published.append(step)
        while len(self._published) > self._keep:
            old = self._published.pop(0)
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

    def write(self, draft: str, part: int, whole_job: Mapping[str, Any], share: Share) -> None:
        description = {
            **whole_job,
            "id": draft.rpartition("-")[2],
            "slots": sorted(share.state),
            "part": part,
            "ranges": {name: [start, stop] for name, start, stop in share.runs.values()},
        }
        tensors = {
            f"{prefix}/{name}": array
            for prefix, arrays in _by_prefix(share).items()
            for name, array in arrays.items()
        }
        _checkpoint_file.write(self._path / draft / _part_name(part), description, tensors)
