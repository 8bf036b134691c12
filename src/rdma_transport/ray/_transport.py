"""Ray's `TensorTransportManager`, on `publish` and `fetch`."""

import contextlib
import math
import os
import threading
from dataclasses import dataclass, field
from typing import Any, ClassVar

import torch
from ray.experimental import (
    CommunicatorMetadata,
    TensorTransportManager,
    TensorTransportMetadata,
    register_tensor_transport,
)
from ray.experimental.rdt.tensor_transport_manager import FetchRequest

import rdma_transport as rt
from rdma_transport.ray import _tensors
from rdma_transport.ray._reader import Connections, Fetch
from rdma_transport.ray._source import Location, Source

_lock = threading.Lock()
_opened: tuple[Source, Connections] | None = None


def _open() -> tuple[Source, Connections]:
    """Both use one lone endpoint, which is made when the process first moves a tensor."""
    global _opened
    with _lock:
        if _opened is None:
            endpoint = rt.Endpoint(name=f"ray:{os.getpid()}", rank=0, size=1)
            _opened = Source(endpoint), Connections(endpoint)
        return _opened


@dataclass
class Metadata(TensorTransportMetadata):  # type: ignore[misc]
    # None if the object has no tensors.
    location: Location | None = None
    # Empty if they are all on the CPU.
    placements: list[_tensors.Placement] = field(default_factory=list)

    def __setstate__(self, state: dict[str, Any]) -> None:
        # Ray registers no transport in a task's worker, or in an actor that has restarted.
        register()
        self.__dict__.update(state)


@dataclass
class _Request(FetchRequest):  # type: ignore[misc]
    """Its `tensors` are those to fill, if any."""

    metadata: Metadata
    fetch: Fetch | None


class Transport(TensorTransportManager):  # type: ignore[misc]
    """Readers get a snapshot, taken when the tensors are returned."""

    name: ClassVar[str] = "rdma"
    copy: ClassVar[bool] = True

    def __init__(self) -> None:
        # The fetches that are being waited for, and their objects.
        self._waiting: dict[Fetch, str] = {}

    def tensor_transport_backend(self) -> str:
        return self.name.upper()

    @staticmethod
    def is_one_sided() -> bool:
        return True

    @staticmethod
    def can_abort_transport() -> bool:
        return True

    def actor_has_tensor_transport(self, actor: object) -> bool:
        return True

    def get_communicator_metadata(
        self, src_actor: object, dst_actor: object, backend: str | None = None
    ) -> CommunicatorMetadata:
        return CommunicatorMetadata()

    # ---- At the source ----

    def extract_tensor_transport_metadata(
        self, obj_id: str, rdt_object: list[torch.Tensor]
    ) -> Metadata:
        metadata = Metadata([])
        if rdt_object:
            source, _ = _open()
            value = _tensors.as_value(rdt_object)
            metadata.location = source.publish(obj_id, value, copy=self.copy)
            metadata.tensor_meta = [(tensor.shape, tensor.dtype) for tensor in rdt_object]
            on_gpu = any(tensor.is_cuda for tensor in rdt_object)
            metadata.tensor_device = "cuda" if on_gpu else "cpu"
            metadata.placements = _tensors.placements(rdt_object) if on_gpu else []
        return metadata

    def garbage_collect(
        self, obj_id: str, tensor_transport_meta: Metadata, tensors: list[torch.Tensor]
    ) -> None:
        if tensors:
            source, _ = _open()
            source.free(obj_id)

    def send_multiple_tensors(
        self,
        tensors: list[torch.Tensor],
        tensor_transport_metadata: Metadata,
        communicator_metadata: CommunicatorMetadata,
    ) -> None:
        raise NotImplementedError("the transport is one-sided: readers fetch")

    # ---- At a reader ----

    def fetch_multiple_tensors(
        self,
        obj_id: str,
        tensor_transport_metadata: Metadata,
        communicator_metadata: CommunicatorMetadata,
        target_buffers: list[torch.Tensor] | None = None,
    ) -> _Request:
        metadata, targets, fetch = tensor_transport_metadata, target_buffers or [], None
        if metadata.placements and not targets:
            targets = _tensors.allocate(metadata.tensor_meta, metadata.placements)
        if metadata.location:
            _, connections = _open()
            out = _tensors.as_out(targets) if targets else None
            fetch = Fetch(connections, obj_id, metadata.location, out)
        return _Request(obj_id, targets, metadata, fetch)

    def wait_fetch_complete(
        self, fetch_request: _Request, timeout: float = -1
    ) -> list[torch.Tensor]:
        fetch = fetch_request.fetch
        if fetch is None:
            return []
        self._waiting[fetch] = fetch_request.obj_id
        try:
            fetched = fetch.wait(math.inf if timeout < 0 else timeout)
        finally:
            del self._waiting[fetch]
        targets: list[torch.Tensor] = fetch_request.tensors
        return targets or _tensors.with_dtypes(fetched, fetch_request.metadata.tensor_meta)

    def recv_multiple_tensors(
        self,
        obj_id: str,
        tensor_transport_metadata: Metadata,
        communicator_metadata: CommunicatorMetadata,
        target_buffers: list[torch.Tensor] | None = None,
    ) -> list[torch.Tensor]:
        request = self.fetch_multiple_tensors(
            obj_id, tensor_transport_metadata, communicator_metadata, target_buffers
        )
        return self.wait_fetch_complete(request)

    def abort_transport(self, obj_id: str, communicator_metadata: CommunicatorMetadata) -> None:
        for fetch, object_id in self._waiting.copy().items():
            if object_id == obj_id:
                fetch.abort()


class ZeroCopyTransport(Transport):
    """Readers read the tensors themselves, as with Ray's own transports."""

    name = "rdma_zero_copy"
    copy = False


def register() -> None:
    """Adds the tensor transports "rdma" and "rdma_zero_copy" to Ray. It may be called again.

    Call it before defining the actors, and in `__init__` of a source that Ray may restart.
    """
    for transport in (Transport, ZeroCopyTransport):
        # That is how Ray says that it has the transport already.
        with contextlib.suppress(ValueError):
            register_tensor_transport(transport.name, ["cpu", "cuda"], transport, torch.Tensor)
