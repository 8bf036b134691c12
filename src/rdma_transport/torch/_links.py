"""The endpoint that a process group shares with its subgroups."""

import collections
import hashlib
import os
import secrets
import time
import types
from collections.abc import Callable, Sequence
from typing import Any

import torch.distributed as dist

import rdma_transport as rt
from rdma_transport._cluster import store as stores
from rdma_transport._members import Members
from rdma_transport._settings import read_settings
from rdma_transport.collectives._failures import list_names
from rdma_transport.torch._threads import Threads

# For the callbacks of the futures that closing fails.
_GRACE = 5.0

# The parts of stores that this process has joined. It may have several groups of one name.
_own_parts: set[str] = set()


def _poll(absent: Callable[[], list[int]], timeout: float) -> None:
    started = time.monotonic()
    while ranks := absent():
        waited = time.monotonic() - started
        if waited >= timeout:
            names = list_names([f"rank:{rank}" for rank in ranks])
            raise rt.TransferTimeoutError(
                f"making the process group timed out after {timeout:g} s waiting for {names}"
            )
        time.sleep(min(0.002 + waited / 10, 0.25))


def _last_part(store: Any, rank: int) -> str:
    return str(store.get(f"part/{rank}").decode()) if store.check([f"part/{rank}"]) else ""


def _enter_part(store: Any, rank: int, name: str) -> Any:
    _own_parts.add(name)
    store.set(f"part/{rank}", name)
    return dist.PrefixStore(name, store)


def _fresh_part(store: Any, rank: int, size: int, timeout: float) -> Any:
    """A part of the store that is new, although torchrun keeps the keys of earlier groups.

    Rank 0 names it in answer to questions that were never asked before.
    """
    members = Members([f"rank:{index}" for index in range(size)], rank)
    last = _last_part(store, rank)

    def require_free() -> bool:
        return stores.require_free(dist.PrefixStore(last, store), members, read_settings({}))

    is_free = not last or last in _own_parts or require_free()
    token = secrets.token_hex(16)

    def unanswered() -> list[int]:
        nonlocal is_free
        overtaken = _last_part(store, rank) != last
        if store.check([f"answer/{token}"]):
            return []
        if overtaken:
            raise stores.rank_taken(members)
        # A holder that was still checking in can be asked once its cluster has formed.
        is_free = is_free or require_free()
        return [0]

    if rank:
        store.set(f"question/{rank}", token)
        _poll(unanswered, timeout)
        part = _enter_part(store, rank, store.get(f"answer/{token}").decode())
        part.set(f"heard/{rank}", "yes")
        return part

    part = _enter_part(store, rank, token)
    absent = list(range(1, size))

    def answer() -> list[int]:
        absent[:] = [other for other in absent if not part.check([f"heard/{other}"])]
        for other in absent:
            if store.check([f"question/{other}"]):
                store.set(f"answer/{store.get(f'question/{other}').decode()}", token)
        return absent

    _poll(answer, timeout)
    return part


class Links:
    """Members are named rank:0 and so on, so that errors speak of ranks."""

    def __init__(self, store: Any, rank: int, size: int, timeout: float) -> None:
        part = _fresh_part(store, rank, size, timeout)
        patience: dict[str, Any] = {"connect_timeout": timeout}
        if os.environ.get("RDMA_TRANSPORT_CONNECT_TIMEOUT"):
            patience = {}
        # What an endpoint checks in through is kept for good, and torch's store holds a port.
        proxy = types.SimpleNamespace(set=part.set, get=part.get, check=part.check)
        try:
            self.endpoint = rt.Endpoint(
                store=proxy, rank=rank, size=size, jobs={"rank": size}, **patience
            )
        finally:
            vars(proxy).clear()
        self.threads = Threads()
        self._uses: collections.Counter[str] = collections.Counter()

    def new_scope(self, group_name: str, ranks: Sequence[int]) -> str:
        """torch may give a destroyed group's name to a new one, which must not get its aborts."""
        name = f"torch/{group_name[:64]}/{hashlib.sha256(repr(ranks).encode()).hexdigest()[:8]}"
        self._uses[name] += 1
        return f"{name}/{self._uses[name]}"

    def close(self, timeout: float) -> None:
        try:
            self.endpoint.close(timeout)
        finally:
            self.threads.stop(_GRACE)
