"""Ray as a contender: this process gets an actor's weights, through its store or our transport."""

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
from harness.serving.cases import READER, SOURCE, Memory, Times, time_reads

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


def _as_torch(memory: Memory) -> list[Any]:
    return list(map(importlib.import_module("torch").from_numpy, memory.tensors))


class Trainer:
    def __init__(self, transport: str | None) -> None:
        memory = Memory.of("resnet", SOURCE)
        # The store is at its best with NumPy's arrays, and a transport takes only torch's.
        self._weights = _as_torch(memory) if transport else memory.tensors

    def weights(self) -> list[Any]:
        return self._weights


def measure(transport: str | None, cases: Sequence[str], seconds: float) -> Times:
    """With no transport, it is the object store."""
    memory = Memory.of("resnet", READER)
    with _started() as ray:
        if transport:
            importlib.import_module("rdma_transport.ray").register()
            actor = ray.remote(enable_tensor_transport=True)(Trainer).remote(transport)
            weights, targets = actor.weights.options(tensor_transport=transport), _as_torch(memory)
        else:
            actor = ray.remote(Trainer).remote(None)
            weights = actor.weights

        def load(reference: Any) -> None:
            if transport:
                ray.experimental.set_target_for_ref(reference, targets)
                ray.get(reference)
            else:
                # What `get` returns is a read-only view of the store.
                for mine, theirs in zip(memory.tensors, ray.get(reference), strict=True):
                    np.copyto(mine, theirs)

        stored = weights.remote()
        reads = {"resnet": lambda: load(stored), "resnet-new": lambda: load(weights.remote())}
        return {case: time_reads(reads[case], memory, seconds) for case in cases}
