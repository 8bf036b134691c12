"""Publishes this process's objects, each until Ray frees it."""

import collections
import os
import socket
import threading
from dataclasses import dataclass, field

import ray

import rdma_transport as rt

# A freed object's readers have given up, but one that has just finished may not have said so yet.
_CLOSE_TIME = 0.1


@dataclass(frozen=True)
class Location:
    """Where an object is published."""

    source: str
    key: str
    step: int
    address: str = field(repr=False)


class Source:
    """Freed objects' keys are used again, because an endpoint remembers every key's last step.

    Until then such a key holds `rt.DEAD`. So a late reader gets a later step, and does not wait.
    """

    def __init__(self, endpoint: rt.Endpoint) -> None:
        self._endpoint = endpoint
        self._lock = threading.Lock()
        self._publications: dict[str, rt.Publication] = {}
        self._free_keys: collections.deque[str] = collections.deque()
        self._key_count = 0
        self._listening: tuple[str, str] | None = None

    def publish(self, object_id: str, value: rt.Tree, *, copy: bool) -> Location:
        with self._lock:
            self._listening = name, address = self._listening or self._listen()
            # Ray asks again when it retries a task whose reply was lost.
            publication = self._publications.get(object_id)
        if publication is None:
            key = self._take_key()
            try:
                publication = self._endpoint.publish(key, value, copy=copy)
            except BaseException:
                self._free_keys.append(key)
                raise
            self._publications[object_id] = publication
        return Location(name, publication.key, publication.step, address)

    def free(self, object_id: str) -> None:
        """After this, nothing reads the object's tensors."""
        if publication := self._publications.pop(object_id, None):
            publication.close(_CLOSE_TIME)
            self._endpoint.publish(publication.key, rt.DEAD)
            self._free_keys.append(publication.key)

    def _listen(self) -> tuple[str, str]:
        actor = ray.get_runtime_context().get_actor_id()
        process = f"process {os.getpid()} on {socket.gethostname()}"
        return f"actor {actor} ({process})" if actor else process, self._endpoint.listen()

    def _take_key(self) -> str:
        with self._lock:
            if self._free_keys:
                return self._free_keys.popleft()
            self._key_count += 1
            return f"object {self._key_count}"
