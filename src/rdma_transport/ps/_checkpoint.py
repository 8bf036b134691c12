"""What one checkpoint holds: a server's part of it, and the whole, for any number of servers."""

import contextlib
import math
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from rdma_transport.ps import _checkpoint_file, _native
from rdma_transport.ps._checkpoint_file import CHUNK, CheckpointError, Reader, damaged
from rdma_transport.ps._layout import DTYPES, Array, Run
from rdma_transport.ps._schema import Schema
from rdma_transport.ps._share import Share
from rdma_transport.ps._tables import TableShare, make_rows

_SAME_IN_EVERY_PART = ("id", "step", "local_steps", "model", "slots", "parts")
_SAME_SINCE_VERSION_2 = ("tables", "keys", "updates")


def part_name(index: int) -> str:
    return f"part-{index:05}.safetensors"


def _by_prefix(share: Share) -> dict[str, dict[str, Array]]:
    """A tensor that has never been updated has no state."""
    state = {
        f"state/{slot}": {name: it for name, it in arrays.items() if share.updates[name]}
        for slot, arrays in share.state.items()
    }
    return {"param": share.params, **state}


def _is_finite(array: Array) -> bool:
    return all(np.isfinite(array[at : at + CHUNK]).all() for at in range(0, len(array), CHUNK))


def write_part(path: Path, description: Mapping[str, Any], share: Share) -> list[str]:
    """Returns the names of the trained tensors that have values here that are not finite."""
    tensors = {
        f"{prefix}/{name}": array
        for prefix, arrays in _by_prefix(share).items()
        for name, array in arrays.items()
    }
    counts = {name: len(table.rows.ids) for name, table in share.tables.items()}
    for name, table in share.tables.items():
        tensors[f"ids/{name}"] = table.rows.ids
        tensors[f"param/{name}"] = table.rows.values.reshape(-1)
        for slot, array in table.state.items():
            tensors[f"state/{slot}/{name}"] = array[: counts[name]].reshape(-1)
    trained = [name for name in (*share.params, *share.tables) if share.updates[name]]
    unsound = [name for name in trained if not _is_finite(tensors[f"param/{name}"])]
    own = {
        **share.schema,
        "updates": share.updates,
        "slots": sorted(share.state),
        "ranges": {name: [start, stop] for name, start, stop in share.runs.values()},
        "table_rows": counts,
        "finite": not unsound,
    }
    _checkpoint_file.write(path, {**description, **own}, tensors)
    return unsound


class Checkpoint:
    """Opening it checks that all its parts are there, and belong together."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._parts = [Reader(path / part_name(0))]
        first = self._parts[0].description
        self._parts += [Reader(path / part_name(index)) for index in range(1, first["parts"])]
        for index, part in enumerate(self._parts):
            if part.description["part"] != index:
                raise damaged(part.path, f"it holds part {part.description['part']}")
            fields = (*_SAME_IN_EVERY_PART, *_SAME_SINCE_VERSION_2)
            if any(part.description.get(it) != first.get(it) for it in fields):
                raise damaged(part.path, f"it is of another checkpoint than {part_name(0)}")
        self.version = self._parts[0].version
        self.step: int = first["step"]
        self.local_steps: dict[str, int] = first["local_steps"]
        self.schema = Schema(
            model=first["model"], tables=first.get("tables", {}), keys=first.get("keys")
        )
        self.is_finite = all(part.description.get("finite", True) for part in self._parts)
        self._slots: list[str] = first["slots"]
        # In version 1, every step updated every tensor.
        self._updates: dict[str, int] = first.get(
            "updates", dict.fromkeys(first["model"], self.step)
        )

    def restore(self, share: Share) -> None:
        if sorted(share.state) != self._slots:
            raise CheckpointError(
                f"{self.path} is of an optimizer with the state {self._slots}, and this one has "
                f"{sorted(share.state)}; use that optimizer, or another folder"
            )
        share.updates |= self._updates
        self._read(share.runs, _by_prefix(share))
        for name, table in share.tables.items():
            self._restore_table(name, table)

    def parameters(self, tables: bool) -> dict[str, Array]:
        model = self.schema["model"]
        found = {name: np.empty(shape, DTYPES[dtype]) for name, (dtype, shape) in model.items()}
        runs = {name: Run(name, 0, math.prod(shape)) for name, (_, shape) in model.items()}
        self._read(runs, {"param": {name: array.reshape(-1) for name, array in found.items()}})
        return found | {name: self._whole_table(name) for name in self.schema["tables"] if tables}

    def _read(self, runs: Mapping[str, Run], targets: Mapping[str, Mapping[str, Array]]) -> None:
        for part in self._parts:
            with contextlib.closing(part):
                for name, (start, stop) in part.description["ranges"].items():
                    run = runs.get(name)
                    if not run or max(start, run.start) >= min(stop, run.stop):
                        continue
                    for prefix, arrays in targets.items():
                        if name in arrays:
                            part.read(f"{prefix}/{name}", start, stop, arrays[name], run.start)

    def _stored_rows(self, name: str, slots: Sequence[str]) -> Iterator[list[Array]]:
        """Ids, their values, and their state in each slot, a few at a time."""
        rows, width = self.schema["tables"][name][:2]
        at_once = CHUNK // (4 * width) + 1
        keys = [f"param/{name}", *(f"state/{slot}/{name}" for slot in slots)]
        for part in self._parts:
            count = part.description["table_rows"][name]
            readers = [part.chunks(f"ids/{name}", count, "int64", at_once)]
            readers += [part.chunks(it, count * width, "float32", at_once * width) for it in keys]
            with contextlib.closing(part):
                for ids, *arrays in zip(*readers, strict=True):
                    if not 0 <= ids.min() <= ids.max() < rows:
                        raise damaged(part.path, f"it has an id that is out of range for {name!r}")
                    yield [ids, *(it.reshape(-1, width) for it in arrays)]

    def _restore_table(self, name: str, table: TableShare) -> None:
        for stored in self._stored_rows(name, list(table.state)):
            ours = _native.owners(stored[0], table.servers) == table.server
            ids, values, *state = (array[ours] for array in stored)
            places = table.rows.place(ids)
            table.rows.write(ids, values)
            for array, rows in zip(table.state.values(), state, strict=True):
                array[places] = rows

    def _whole_table(self, name: str) -> Array:
        entry = self.schema["tables"][name]
        whole, initial = np.empty(entry[:2], np.float32), make_rows(name, entry, 0, 1)
        for start in range(0, len(whole), CHUNK):
            rows = whole[start : start + CHUNK]
            initial.read(np.arange(start, start + len(rows)), rows)
        for ids, values in self._stored_rows(name, []):
            whole[ids] = values
        return whole
