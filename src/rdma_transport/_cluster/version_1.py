"""Refuses members of protocol version 1 that check in through a store.

They never call the root, whose handshake refuses every other version, but leave keys and wait.
"""

import asyncio
import contextlib
import secrets
from collections.abc import Callable
from typing import NoReturn

from rdma_transport import _core
from rdma_transport._cluster.control import Garbled
from rdma_transport._cluster.store_client import StoreClient
from rdma_transport._errors import ConfigError
from rdma_transport._members import Members

# A check-in that takes less than this looks for nobody.
INTERVAL = 1.0
# Version 1 raises ConfigError on a value that is not an object, and takes an empty one for absent.
_REFUSAL = f"protocol version {_core.PROTOCOL_VERSION}"
_CLEARED: dict[str, object] = {}


class Watch:
    """`torchrun` is whether version 1 would begin by agreeing on an attempt."""

    def __init__(self, store: StoreClient, members: Members, *, torchrun: bool) -> None:
        self._store = store
        self._members = members
        self._torchrun = torchrun
        self._attempt_key = f"attempt/{len(members.names)}"

    async def run(self, absent: Callable[[], list[int]]) -> NoReturn:
        """Looks for the first of the absent ranks, until it finds one of version 1 and raises."""
        await asyncio.sleep(INTERVAL)
        store = self._store.duplicate()
        try:
            # Under torchrun, the other ranks of version 1 write nothing until rank 0 has.
            token = secrets.token_hex(16)
            if self._torchrun and self._members.rank == 0:
                await store.set(self._attempt_key, {"token": token, "probe": True})
            while True:
                for rank in absent()[:1]:
                    if keys := await self._find(store, rank, token):
                        await self._refuse(store, rank, *keys)
                await asyncio.sleep(INTERVAL)
        finally:
            # The caller may close the store next, and a last read may be in progress.
            store.close(INTERVAL)

    async def _find(self, store: StoreClient, rank: int, token: str) -> tuple[str, str] | None:
        """The key that `rank` has set, and the one that it awaits from this member."""
        get, me = store.get_if_set, self._members.rank
        # Garbled is another member's refusal.
        with contextlib.suppress(Garbled):
            # `entry` and `go` mark a check-in that has ended, whose keys an earlier job has left.
            if not self._torchrun:
                if await get(f"here/{rank}") and not await get(f"entry/{rank}"):
                    return f"here/{rank}", f"here/{me}"
            elif me == 0:
                if await get(f"{token}/seen/{rank}"):
                    return f"{token}/seen/{rank}", self._attempt_key
            elif (attempt := await get(self._attempt_key)) and "probe" not in attempt:
                token = attempt.text("token")
                if not await get(f"{token}/go"):
                    return self._attempt_key, f"{token}/seen/{me}"
        return None

    async def _refuse(self, store: StoreClient, rank: int, found: str, awaited: str) -> NoReturn:
        await store.set(awaited, _REFUSAL)
        # Both keys stay until every member has looked, and must not refuse the store's next job.
        await asyncio.sleep(2 * INTERVAL)
        for key in (found, awaited):
            await store.set(key, _CLEARED)
        name = self._members.names[rank]
        raise ConfigError(
            f"{self._members.name} cannot check in through the store: {name} speaks protocol "
            f"version 1 and {self._members.name} version {_core.PROTOCOL_VERSION}; install one "
            "release of rdma_transport on both",
            peer=name,
        )
