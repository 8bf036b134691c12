"""One server's rows of the tables, with their optimizer state."""

import hashlib
from collections.abc import Sequence
from typing import Any

import numpy as np

import rdma_transport as rt
from rdma_transport.ps import _native


def make_rows(name: str, entry: list[Any], server: int, servers: int) -> _native.TableRows:
    """The name goes into the seed, or two tables would start alike."""
    rows, width, std, seed = entry
    digest = hashlib.sha256(f"{seed}:{name}".encode()).digest()
    return _native.TableRows(
        rows, width, std, int.from_bytes(digest[:8], "little"), server, servers
    )


class TableShare:
    """Memory is reserved for every row, and used only by those that have been updated."""

    def __init__(
        self, name: str, entry: list[Any], server: int, servers: int, slots: Sequence[str]
    ) -> None:
        self.server, self.servers = server, servers
        try:
            self.rows = make_rows(name, entry, server, servers)
            shape = self.rows.capacity, entry[1]
            self.state = {slot: np.zeros(shape, np.float32) for slot in slots}
        except MemoryError as error:
            raise rt.ConfigError(
                f"ps:{server} cannot hold its share of {name!r}, a table of {entry[0]} x "
                f"{entry[1]}: {error}; use more servers"
            ) from None
