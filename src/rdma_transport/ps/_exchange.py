"""A server's part in a step: it takes the gradients in, and applies all of them or none."""

import collections
import contextlib
import itertools
from collections.abc import Generator, Sequence

import numpy as np

import rdma_transport as rt
from rdma_transport.ps import _native
from rdma_transport.ps._layout import Array, union, working_dtype
from rdma_transport.ps._lending import Lending
from rdma_transport.ps._messages import EXTRAS_KEY, Pull, Push, withdraw
from rdma_transport.ps._share import Portion, Share, Step
from rdma_transport.ps._sparse import Rows

# Receives in flight. What lies beyond them stays with the workers, however many there are.
_WINDOW = 4


def _mean_of_rows(parts: list[Rows], count: int) -> Rows:
    ids, values = parts[0]
    if len(parts) > 1:
        ids, values = map(np.concatenate, zip(*parts, strict=True))
        ids, values, _ = _native.sum_rows(ids, values)
    values /= count
    return Rows(ids, values)


class Exchange:
    def __init__(self, scope: rt.Scope, share: Share) -> None:
        self.share = share
        self.lending = Lending(scope, share)
        self._scope = scope
        largest = max((portion.piece.size for portion in share.portions), default=0)
        # Besides the window, one holds a sum and one is being added to it.
        self._buffers = [rt.empty(largest, np.uint8) for _ in range(_WINDOW + 2)]
        # Of the step that has been prepared.
        self._step = Step(0, 0, {})
        self._pulls: Sequence[Pull] = ()
        self._sparse = 0
        self._rows: dict[str, Rows] = {}
        self._updated: list[Portion] = []

    def seed(self, worker: str, ticket: int) -> str | None:
        """Takes a worker's values as the parameters, or says why not."""
        try:
            rt.wait_all(
                self._scope.irecv(it.piece.gradient_key, worker, step=ticket, out=it.params)
                for it in self.share.portions
            )
        except rt.TransportError as error:
            return str(error)
        return None

    def prepare(self, pushes: Sequence[Push], pulls: Sequence[Pull], number: int) -> str | None:
        """Takes in the whole of each gradient, or says why not. `commit` or `undo` must follow."""
        dense = union(push.dense for push in pushes)
        self._pulls, self._sparse = pulls, union(push.sparse for push in pushes) & ~dense
        try:
            assigned, rows = self._take_extras(pushes)
        except rt.TransportError as error:
            return str(error)
        self._step = Step(number, dense, assigned)
        # Where some workers have a dense gradient and others a sparse one, the mean is dense.
        mixed = {name: rows.pop(name) for name in list(rows) if self.share.names.bits[name] & dense}
        self._rows = rows
        portions = self.share.portions_of(dense)
        with contextlib.closing(self._means(portions, pushes)) as means:
            for portion in portions:
                # An error from the optimizer is not one that sending again would mend.
                try:
                    mean = next(means)
                except rt.TransportError as error:
                    return str(error)
                if mixed:
                    self.share.add_rows(portion, mean, mixed)
                if portion.deferred is None:
                    self._update(portion, mean)
                    self._updated.append(portion)
        return None

    def sum_of_squares(self) -> float:
        """Of this server's part of the mean gradient, when all of it is deferred."""
        means = [it.deferred for it in self.share.portions_of(self._step.dense)]
        return sum(
            _native.sum_of_squares(it.astype(working_dtype(it.dtype), copy=False))
            for it in (*means, *(rows.values for rows in self._rows.values()))
            if it is not None
        )

    def commit(self, scale: float, forget_before: int) -> None:
        share, step = self.share, self._step._replace(scale=scale)
        self._step = step
        self._updated.clear()
        for portion in share.portions_of(step.dense):
            if portion.deferred is not None:
                self._update(portion, portion.deferred)
        for portion in share.portions_of(share.names.mask(step.assigned)):
            if not portion.piece.mask & step.dense:
                self.lending.take_back([portion])
                share.update(portion, None, step)
        self.lending.take_back_tensors(self._sparse)
        for name, rows in self._rows.items():
            share.update_rows(name, rows, step)
        for name in share.names.of(step.dense | self._sparse):
            share.updates[name] += 1
        touched = {name: rows.ids for name, rows in self._rows.items() if name not in share.tables}
        self.lending.note_rows(step.number, touched, forget_before)
        self.lending.lend_rest(self._pulls, lent=step.dense)
        self._step, self._rows = Step(0, 0, {}), {}

    def undo(self) -> None:
        self.lending.take_back(self._updated)
        while self._updated:
            self.share.undo(self._updated.pop())

    def _update(self, portion: Portion, mean: Array) -> None:
        self.lending.take_back([portion])
        self.share.update(portion, mean, self._step)
        self.lending.lend(portion, self._pulls)

    def _take_extras(self, pushes: Sequence[Push]) -> tuple[dict[str, Array], dict[str, Rows]]:
        """The first worker's value for each tensor that is assigned, and the mean rows."""
        assigned: dict[str, Array] = {}
        parts: dict[str, list[Rows]] = {}
        for push in pushes:
            if push.sparse or push.assigned:
                values, rows = self._scope.recv(EXTRAS_KEY, push.worker, step=push.ticket)
                assigned = values | assigned
                for name, pair in rows.items():
                    parts.setdefault(name, []).append(Rows(*pair))
        return assigned, {name: _mean_of_rows(it, len(pushes)) for name, it in parts.items()}

    def _means(
        self, portions: list[Portion], pushes: Sequence[Push]
    ) -> Generator[Array, None, None]:
        """Sums in the order of `pushes`, whatever the order of arrival."""
        free = list(self._buffers)
        senders = [[push for push in pushes if push.dense & it.piece.mask] for it in portions]
        wanted = (
            (portion, push, push is its_senders[0])
            for portion, its_senders in zip(portions, senders, strict=True)
            for push in its_senders
        )
        posted: collections.deque[tuple[rt.Transfer, list[Array]]] = collections.deque()

        def post(count: int) -> None:
            for portion, push, is_first in itertools.islice(wanted, count):
                out = portion.deferred if is_first else None
                borrowed = [free.pop()] if out is None else []
                out = portion.piece.within(borrowed[0], 0) if out is None else out
                key = portion.piece.gradient_key
                receive = self._scope.irecv(key, push.worker, step=push.ticket, out=out)
                posted.append((receive, borrowed))

        def take() -> tuple[Array, list[Array]]:
            gradient = posted[0][0].wait()
            post(1)
            return gradient, posted.popleft()[1]

        try:
            post(_WINDOW)
            for its_senders in senders:
                mean, held = take()
                if len(pushes) > 1:
                    total = mean.astype(working_dtype(mean.dtype), copy=False)
                    for _ in its_senders[1:]:
                        gradient, borrowed = take()
                        total += gradient
                        free += borrowed
                    np.divide(total, len(pushes), out=mean, casting="unsafe")
                yield mean
                free += held
        finally:
            withdraw(receive for receive, _ in posted)
