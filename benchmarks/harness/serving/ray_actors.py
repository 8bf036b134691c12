"""Ray as a contender: one actor's weights become another's, through the object store."""

import contextlib
import functools
import importlib
import os
import sys
import tempfile
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from harness import namespaces
from harness.serving.cases import READER, SOURCE, Memory, Times, median_time, time_of
from rdma_transport.bench._contender import Array

_STORE_BYTES = 1 << 30


@functools.cache
def _folder() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="ray-")


@contextlib.contextmanager
def _started() -> Iterator[Any]:
    namespaces.require_isolation("Ray")
    os.environ.update(
        RAY_USAGE_STATS_ENABLED="0",
        # With this it takes loopback, and looks for no route to a public address.
        RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",
        # It leaves a token in the one, and logs in the other.
        HOME=_folder().name,
        RAY_TMPDIR=_folder().name,
        PYTHONPATH=os.pathsep.join(sys.path),
    )
    ray = importlib.import_module("ray")
    try:
        ray.init(
            address="local",
            num_cpus=2,
            num_gpus=0,
            include_dashboard=False,
            object_store_memory=_STORE_BYTES,
            logging_level="ERROR",
        )
        yield ray
    finally:
        ray.shutdown()


class Trainer:
    def __init__(self) -> None:
        self._memory = Memory.of("resnet", SOURCE)

    def weights(self) -> list[Array]:
        return self._memory.tensors


class Replica:
    def __init__(self, trainer: Any) -> None:
        self._ray = importlib.import_module("ray")
        self._trainer = trainer
        self._memory = Memory.of("resnet", READER)
        self._stored = trainer.weights.remote()

    def _load(self, reference: Any) -> None:
        # What `get` returns is a read-only view of the store.
        for mine, theirs in zip(self._memory.tensors, self._ray.get(reference), strict=True):
            np.copyto(mine, theirs)

    def one_pass(self, case: str) -> float:
        self._memory.clear()
        new = case == "resnet-new"
        time = time_of(lambda: self._load(self._trainer.weights.remote() if new else self._stored))
        self._memory.check()
        return time


def measure(cases: Sequence[str], seconds: float) -> Times:
    with _started() as ray:
        replica = ray.remote(Replica).remote(ray.remote(Trainer).remote())
        return {
            case: median_time(lambda case=case: ray.get(replica.one_pass.remote(case)), seconds)
            for case in cases
        }
