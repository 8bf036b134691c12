"""rdma_transport with the counts of counting.c, which must be preloaded, among its counters."""

import ctypes

from harness.idioms import FromEmpty
from rdma_transport.bench._ours import Ours

DRIVER_COUNTS = ("posts", "doorbells", "receives", "completions", "registrations")


class Counted(Ours):
    def counters(self) -> dict[str, int]:
        process = ctypes.CDLL(None)
        counts = {it: ctypes.c_ulong.in_dll(process, f"count_{it}").value for it in DRIVER_COUNTS}
        return {**super().counters(), **counts}


class CountedFromEmpty(Counted, FromEmpty):
    pass
