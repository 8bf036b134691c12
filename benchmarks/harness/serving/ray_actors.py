"""Ray as a contender: one actor's weights become another's, through the object store."""

import contextlib
import importlib
import os
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from harness import namespaces
from harness.serving.cases import READER, SOURCE, Memory, Times, median_time, time_of
from rdma_transport.bench._contender import LOOPBACK, Array

_STORE_BYTES = 1 << 30


@contextlib.contextmanager
def _started() -> Iterator[Any]:
    namespaces.require_isolation("Ray")
    os.environ.update(RAY_USAGE_STATS_ENABLED="0", PYTHONPATH=os.pathsep.join(sys.path))
    ray = importlib.import_module("ray")
    try:
        ray.init(
            address="local",
            num_cpus=2,
            num_gpus=0,
            include_dashboard=False,
            object_store_memory=_STORE_BYTES,
            logging_level="ERROR",
            _node_ip_address=LOOPBACK,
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
