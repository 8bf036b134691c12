"""A server's sends of parameters to the workers that pull."""

import collections
import contextlib
import itertools
from collections.abc import Iterable, Sequence

import numpy as np

import rdma_transport as rt
from rdma_transport.ps import _native
from rdma_transport.ps._layout import Array
from rdma_transport.ps._messages import ROWS_KEY, Pull, withdraw
from rdma_transport.ps._share import Portion, Share


class Lending:
    def __init__(self, scope: rt.Scope, share: Share) -> None:
        self._scope, self._share = scope, share
        self._sends: dict[Portion, collections.deque[rt.Transfer]] = {}
        self._sends_of_rows: collections.deque[rt.Transfer] = collections.deque()
        self._held = share.names.mask(share.runs)
        # The latest steps that updated rows, and by name the ids of those, oldest first.
        self._touched: collections.deque[tuple[int, dict[str, Array]]] = collections.deque()

    def lend(self, portion: Portion, pulls: Sequence[Pull]) -> None:
        """Sends it to those who need it. It must be taken back before it changes."""
        for pull in pulls:
            if portion.piece.mask & pull.whole:
                sends = self._sends.setdefault(portion, collections.deque())
                self._send(sends, portion.piece.parameter_key, portion.params, pull)

    def lend_rest(self, pulls: Sequence[Pull], lent: int = 0) -> None:
        """Sends all that they need, except the portions with a tensor in the mask `lent`."""
        for pull in pulls:
            for portion in self._share.portions_of(pull.whole & ~lent):
                if not portion.piece.mask & lent:
                    self.lend(portion, [pull])
        answers: dict[tuple[int, int], rt.Tree] = {}
        for pull in pulls:
            if mask := pull.rows & self._held:
                if (mask, pull.basis) not in answers:
                    answers[mask, pull.basis] = self._rows_since(mask, pull.basis)
                self._send(self._sends_of_rows, ROWS_KEY, answers[mask, pull.basis], pull)

    def take_back(self, portions: Iterable[Portion]) -> None:
        """A worker whose pull fails asks again, so failures are of no concern here."""
        for portion in portions:
            for send in self._sends.get(portion, ()):
                with contextlib.suppress(rt.TransportError):
                    rt.wait_all([send])
            self._sends.pop(portion, None)

    def take_back_tensors(self, mask: int) -> None:
        self.take_back([portion for portion in self._sends if portion.piece.mask & mask])

    def note_rows(self, step: int, ids: dict[str, Array], forget_before: int) -> None:
        if ids:
            self._touched.append((step, ids))
        while self._touched and self._touched[0][0] < forget_before:
            self._touched.popleft()

    def close(self) -> None:
        withdraw(itertools.chain(self._sends_of_rows, *self._sends.values()))

    def _rows_since(self, mask: int, basis: int) -> rt.Tree:
        steps = list(itertools.takewhile(lambda it: it[0] >= basis, reversed(self._touched)))
        rows = {}
        for name in self._share.names.of(mask):
            if touched := [ids[name] for _, ids in steps if name in ids]:
                ids = _native.deduplicate(np.concatenate(touched), 1)[0]
                rows[name] = ids, self._share.read_rows(name, ids)
        return rt.Tree(rows)

    def _send(
        self, sends: collections.deque[rt.Transfer], key: str, value: object, pull: Pull
    ) -> None:
        while sends and sends[0].done():
            sends.popleft()
        sends.append(self._scope.isend(key, value, pull.worker, step=pull.ticket))
        if isinstance(sends[-1].exception(), rt.PeerLostError):
            # It may be linked again in a moment, and would wait there for what was never sent.
            self._scope.abort(pull.ticket, f"a server had no link to {pull.worker}")
