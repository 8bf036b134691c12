"""Ray's driver gets an actor's weights: from the object store, by our transport, or by `fetch`."""

import os
from collections.abc import Callable
from typing import Any

import numpy as np

import rdma_transport as rt
from benchmarks import namespaces
from benchmarks.member import Member
from benchmarks.reads import NEW_WEIGHTS, READER, SOURCE, WEIGHTS, Memory, state_dict, time_reads

WAYS = STORE, TRANSPORT, FETCH = "object store", "`rdma_transport.ray`", "`fetch`"
ROWS = {f"{row}, by {way}": (row, way) for row in (WEIGHTS, NEW_WEIGHTS) for way in WAYS}

_STORE_BYTES = 1 << 30


class Trainer:
    def __init__(self) -> None:
        import torch

        # The store is at its best with NumPy's arrays, and a transport takes only torch's tensors.
        self._arrays = Memory.of(WEIGHTS, SOURCE).tensors
        self._tensors = list(map(torch.from_numpy, self._arrays))
        self._me, self._state = rt.Endpoint(rank=0, size=1), state_dict(self._arrays)
        self._registration = rt.register(self._state)
        self._published = self._me.publish("policy", self._state)

    def arrays(self) -> list[Any]:
        return self._arrays

    def tensors(self) -> list[Any]:
        return self._tensors

    def listen(self) -> str:
        return self._me.listen("127.0.0.1:0")

    def publish(self) -> None:
        self._published.close()
        self._published = self._me.publish("policy", self._state)


def _serve(ray: Any, me: rt.Endpoint, member: Member) -> None:
    import torch

    memory = Memory.of(WEIGHTS, READER)
    targets, out = list(map(torch.from_numpy, memory.tensors)), state_dict(memory.tensors)
    actor = ray.remote(enable_tensor_transport=True)(Trainer).remote()
    source = me.connect(ray.get(actor.listen.remote()))

    def from_store(reference: Any) -> None:
        # What `get` returns is a read-only view of the store.
        for mine, theirs in zip(memory.tensors, ray.get(reference), strict=True):
            np.copyto(mine, theirs)

    def by_transport(reference: Any) -> None:
        ray.experimental.set_target_for_ref(reference, targets)
        ray.get(reference)

    # Each way's call that makes a version, and its function that reads one.
    ways: dict[str, tuple[Callable[[], Any], Callable[[Any], object]]] = {
        STORE: (actor.arrays.remote, from_store),
        TRANSPORT: (actor.tensors.options(tensor_transport="rdma").remote, by_transport),
        FETCH: (
            lambda: ray.get(actor.publish.remote()),
            lambda _: me.fetch("policy", source, out=out),
        ),
    }

    def turn(row: str) -> float:
        case, way = ROWS[row]
        make, read = ways[way]
        if case == NEW_WEIGHTS:
            return time_reads(lambda: read(make()), memory, member.seconds)
        made = make()
        return time_reads(lambda: read(made), memory, member.seconds)

    with rt.register(out):
        member.serve(turn)


def work(member: Member) -> None:
    namespaces.require_isolation("Ray")
    os.environ.update(
        RAY_USAGE_STATS_ENABLED="0",
        # With this it takes loopback, and looks for no route to a public address.
        RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",
        # It leaves a token in the one, and logs in the other.
        HOME=str(member.folder),
        RAY_TMPDIR=str(member.folder),
    )
    import ray

    import rdma_transport.ray

    resources = {"num_cpus": 2, "num_gpus": 0, "object_store_memory": _STORE_BYTES}
    try:
        ray.init(address="local", include_dashboard=False, **resources)
        rdma_transport.ray.register()
        with rt.Endpoint(rank=0, size=1) as me:
            _serve(ray, me, member)
    finally:
        ray.shutdown()
