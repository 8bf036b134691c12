"""Which tensors the latest steps have changed, so that a worker pulls only those."""

import collections
import itertools

from rdma_transport.ps._layout import Names, union
from rdma_transport.ps._membership import Request


def changes_of(requests: list[Request]) -> tuple[int, int]:
    """The masks of the tensors that these pushes change as a whole, and in some rows."""
    return union(it.dense | it.assigned for it in requests), union(it.sparse for it in requests)


class History:
    def __init__(self, names: Names, step: int) -> None:
        self._names = names
        # The first step that is remembered, and the changes from there on.
        self.first = step
        self._whole: collections.deque[int] = collections.deque()
        self._rows: collections.deque[int] = collections.deque()
        # By name, the latest step in which a worker gave it new values.
        self._assigned: dict[str, int] = {}

    def record(self, requests: list[Request], most: int) -> None:
        changes, step = changes_of(requests), self.first + len(self._whole)
        self._assigned |= dict.fromkeys(self._names.of(union(it.assigned for it in requests)), step)
        self._whole.append(changes[0])
        self._rows.append(changes[1])
        while len(self._whole) > most:
            self._whole.popleft()
            self._rows.popleft()
            self.first += 1

    def assigned_alone(self, request: Request) -> int:
        """The mask of what a declined push assigns, and no step since its basis has assigned."""
        names = self._names.of(request.assigned)
        return self._names.mask(it for it in names if self._assigned.get(it, -1) < request.basis)

    def needs(self, request: Request, coming: tuple[int, int] = (0, 0)) -> tuple[int, int]:
        """What a worker must pull, as a whole and by rows, after the changes that are `coming`."""
        model = self._names.model
        # A pack may be sent before its new rows are in, so these go with a whole tensor too.
        new_rows = coming[1] & model
        if not request.intact or request.basis < self.first:
            return model, new_rows
        skipped = request.basis - self.first
        whole = coming[0] | union(itertools.islice(self._whole, skipped, None))
        rows = union(itertools.islice(self._rows, skipped, None))
        return whole, new_rows | (rows & model & ~whole)
