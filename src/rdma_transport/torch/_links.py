"""The endpoint that a process group shares with its subgroups."""

import collections
import hashlib
import os
from collections.abc import Sequence
from typing import Any

from rdma_transport import interop
from rdma_transport.torch._threads import Threads

# For the callbacks of the futures that closing fails.
_GRACE = 5.0


class Links:
    """Members are named rank:0 and so on, so that errors speak of ranks."""

    def __init__(self, store: Any, rank: int, size: int, timeout: float) -> None:
        patience = None if os.environ.get("RDMA_TRANSPORT_CONNECT_TIMEOUT") else timeout
        self.endpoint = interop.fresh_endpoint(
            store, "rank", rank, size, timeout, connect_timeout=patience
        )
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
