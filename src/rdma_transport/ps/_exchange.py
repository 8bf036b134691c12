"""A server's traffic in gradients and parameters."""

import collections
import contextlib
import itertools
from collections.abc import Generator, Iterable, Sequence

import numpy as np

import rdma_transport as rt
from rdma_transport.ps._layout import Array
from rdma_transport.ps._messages import Ticket, withdraw
from rdma_transport.ps._share import Portion, Share, working_dtype

# Receives in flight. What lies beyond them stays with the workers, however many there are.
_WINDOW = 4


class Exchange:
    def __init__(self, scope: rt.Scope, share: Share) -> None:
        self.share = share
        self._scope = scope
        largest = max((portion.piece.size for portion in share.portions), default=0)
        # Besides the window, one holds a sum and one is being added to it.
        self._buffers = [rt.empty(largest, np.uint8) for _ in range(_WINDOW + 2)]
        self._sends: dict[Portion, collections.deque[rt.Transfer]] = {
            portion: collections.deque() for portion in share.portions
        }
        self._updated: list[Portion] = []

    def seed(self, ticket: Ticket) -> str | None:
        """Takes a worker's values as the parameters, or says why not."""
        try:
            rt.wait_all(
                self._scope.irecv(it.piece.gradient_key, ticket[0], step=ticket[1], out=it.params)
                for it in self.share.portions
            )
        except rt.TransportError as error:
            return str(error)
        return None

    def lend(self, tickets: Sequence[Ticket]) -> None:
        for portion in self.share.portions:
            sends = self._sends[portion]
            while sends and sends[0].done():
                sends.popleft()
            self._lend(portion, tickets)

    def prepare(self, pushes: Sequence[Ticket], pulls: Sequence[Ticket], step: int) -> str | None:
        """Takes in the whole of each gradient, or says why not. `commit` or `undo` must follow."""
        with contextlib.closing(self._means(pushes)) as means:
            for portion in self.share.portions:
                # An error from the optimizer is not one that sending again would mend.
                try:
                    mean = next(means)
                except rt.TransportError as error:
                    return str(error)
                if portion.deferred is None:
                    self._update(portion, mean, pulls, step)
                    self._updated.append(portion)
        return None

    def commit(self, pulls: Sequence[Ticket], step: int) -> None:
        self._updated.clear()
        for portion in self.share.portions:
            if portion.deferred is not None:
                self._update(portion, portion.deferred, pulls, step)

    def undo(self) -> None:
        while self._updated:
            portion = self._updated.pop()
            self._take_back(portion)
            self.share.undo(portion)

    def close(self) -> None:
        withdraw(itertools.chain(*self._sends.values()))

    def _update(self, portion: Portion, mean: Array, pulls: Sequence[Ticket], step: int) -> None:
        self._take_back(portion)
        self.share.update(portion, mean, step)
        self._lend(portion, pulls)

    def _lend(self, portion: Portion, tickets: Sequence[Ticket]) -> None:
        key = portion.piece.parameter_key
        for worker, number in tickets:
            send = self._scope.isend(key, portion.params, worker, step=number)
            self._sends[portion].append(send)
            if isinstance(send.exception(), rt.PeerLostError):
                # It may be linked again in a moment, and would wait there for what was never sent.
                self._scope.abort(number, f"a server had no link to {worker}")

    def _take_back(self, portion: Portion) -> None:
        """A worker whose pull fails asks again, so failures are of no concern here."""
        for send in self._sends[portion]:
            with contextlib.suppress(rt.TransportError):
                rt.wait_all([send])
        self._sends[portion].clear()

    def _means(self, pushes: Sequence[Ticket]) -> Generator[Array, None, None]:
        """Sums in the order of `pushes`, whatever the order of arrival."""
        free = list(self._buffers)
        wanted = itertools.product(self.share.portions, pushes)
        posted: collections.deque[tuple[rt.Transfer, list[Array]]] = collections.deque()

        def post(wishes: Iterable[tuple[Portion, Ticket]]) -> None:
            for portion, ticket in wishes:
                out = portion.deferred if ticket is pushes[0] else None
                borrowed = [free.pop()] if out is None else []
                out = portion.piece.within(borrowed[0], 0) if out is None else out
                key = portion.piece.gradient_key
                posted.append(
                    (self._scope.irecv(key, ticket[0], step=ticket[1], out=out), borrowed)
                )

        def take() -> tuple[Array, list[Array]]:
            gradient = posted[0][0].wait()
            post(itertools.islice(wanted, 1))
            return gradient, posted.popleft()[1]

        try:
            post(itertools.islice(wanted, _WINDOW))
            for _ in self.share.portions:
                mean, held = take()
                if len(pushes) > 1:
                    total = mean.astype(working_dtype(mean.dtype), copy=False)
                    for _ in pushes[1:]:
                        gradient, borrowed = take()
                        total += gradient
                        free += borrowed
                    np.divide(total, len(pushes), out=mean, casting="unsafe")
                yield mean
                free += held
        finally:
            withdraw(receive for receive, _ in posted)
