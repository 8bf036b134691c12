"""Finds members an unused part of a store that keeps the keys of earlier clusters.

Rank 0 names the part, in answer to questions that were never asked before.
"""

import secrets
import time
from collections.abc import Callable
from typing import Any

from rdma_transport._cluster.store import rank_taken, require_free
from rdma_transport._errors import TransferTimeoutError
from rdma_transport._members import Members, list_names
from rdma_transport._settings import read_settings

# The parts that this process has entered. It may be in several clusters of one store.
_own_parts: set[str] = set()


class Part:
    """The keys of a store that lie under one prefix."""

    def __init__(self, store: Any, name: str) -> None:
        self._store = store
        self._prefix = f"{name}/"

    def set(self, key: str, value: Any) -> None:
        self._store.set(self._prefix + key, value)

    def get(self, key: str) -> Any:
        return self._store.get(self._prefix + key)

    def check(self, keys: list[str]) -> bool:
        return bool(self._store.check([self._prefix + key for key in keys]))

    def close(self) -> None:
        """Drops the store, which may hold a port. A check-in keeps its part for good."""
        self._store = _CLOSED


class _Closed:
    def __getattr__(self, name: str) -> Any:
        raise RuntimeError("the check-in through this store has ended")


_CLOSED = _Closed()


def _poll(absent: Callable[[], list[int]], members: Members, timeout: float) -> None:
    started = time.monotonic()
    while ranks := absent():
        waited = time.monotonic() - started
        if waited >= timeout:
            names = list_names([members.names[rank] for rank in ranks])
            raise TransferTimeoutError(
                f"{members.name}'s check-in timed out after {timeout:g} s waiting for {names}"
            )
        time.sleep(min(0.002 + waited / 10, 0.25))


def _last_part(store: Any, rank: int) -> str:
    return str(store.get(f"part/{rank}").decode()) if store.check([f"part/{rank}"]) else ""


def _enter(store: Any, rank: int, name: str) -> Part:
    _own_parts.add(name)
    store.set(f"part/{rank}", name)
    return Part(store, name)


def find_part(store: Any, members: Members, timeout: float) -> Part:
    """Raises if a live process of another job has this rank in the store's latest cluster."""
    rank = members.rank
    last = _last_part(store, rank)

    def check_holder() -> bool:
        return require_free(Part(store, last), members, read_settings({}))

    is_free = not last or last in _own_parts or check_holder()
    token = secrets.token_hex(16)

    def unanswered() -> list[int]:
        nonlocal is_free
        overtaken = _last_part(store, rank) != last
        if store.check([f"answer/{token}"]):
            return []
        if overtaken:
            raise rank_taken(members)
        # A holder that was still checking in can be asked once its cluster has formed.
        is_free = is_free or check_holder()
        return [0]

    if rank:
        store.set(f"question/{rank}", token)
        _poll(unanswered, members, timeout)
        part = _enter(store, rank, store.get(f"answer/{token}").decode())
        part.set(f"heard/{rank}", "yes")
        return part

    part = _enter(store, rank, token)
    absent = members.others()

    def answer() -> list[int]:
        absent[:] = [other for other in absent if not part.check([f"heard/{other}"])]
        for other in absent:
            if store.check([f"question/{other}"]):
                store.set(f"answer/{store.get(f'question/{other}').decode()}", token)
        return absent

    _poll(answer, members, timeout)
    return part
