"""A worker's look-ups in the tables. native/lookups.h gives the messages."""

import itertools
import time
from collections.abc import Callable

import numpy as np

import rdma_transport as rt
from rdma_transport.ps import _messages, _native
from rdma_transport.ps._layout import Array
from rdma_transport.ps._requests import Requests

_numbers = itertools.count()


class Lookup:
    """Asks each server for the distinct ids that it holds, as they are at `step` or later."""

    def __init__(self, requests: Requests, table: int, ids: Array, step: int) -> None:
        self.ids, self.step = ids.copy(), step
        scope, servers, session = requests.scope, requests.servers, requests.session
        assert requests.job is not None and session is not None
        distinct, self._places, bounds = _native.deduplicate(ids, len(servers))
        number = next(_numbers)
        header = requests.job, session, number, step, table
        self._transfers: list[rt.Transfer] = []
        self._receives: list[rt.Transfer] = []
        for server, (start, stop) in zip(servers, itertools.pairwise(bounds), strict=True):
            if start < stop:
                request = np.concatenate([header, distinct[start:stop]])
                self._transfers.append(scope.isend("lookup", request, server))
                self._receives.append(scope.irecv(f"vectors {number}", server, step=session))

    def wait(
        self, endpoint: rt.Endpoint, width: int, on_delay: Callable[[float, str], None]
    ) -> tuple[Array, int]:
        """Returns a row for each id, and the earliest step that they are of."""
        started, quiet_wait = time.monotonic(), _messages.longest_quiet_wait(endpoint)
        try:
            for transfer in (*self._transfers, *self._receives):
                while not _messages.succeeds_within(transfer, quiet_wait):
                    on_delay(
                        time.monotonic() - started, f"waiting for {transfer.peer} to look up rows"
                    )
            answers = [receive.wait() for receive in self._receives]
        except BaseException:
            self.discard()
            raise
        for receive, answer in zip(self._receives, answers, strict=True):
            if answer is rt.DEAD:
                raise rt.PeerLostError(
                    f"{receive.peer} refused a look-up: it has restarted, or has no memory for it",
                    peer=receive.peer,
                )
        rows = np.concatenate([np.empty((0, width), np.float32), *(it["rows"] for it in answers)])
        step = min((int(it["step"]) for it in answers), default=self.step)
        return rows.take(self._places, 0).reshape(*self.ids.shape, width), step

    def discard(self) -> None:
        """The answers are still received, or they would be kept for a later receive."""
        for receive in self._receives:
            receive.add_done_callback(lambda _: None)
