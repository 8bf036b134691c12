"""One group of ranks: how it starts calls and transfers, and how it ends."""

import contextlib
import datetime
import os
import sys
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

import rdma_transport as rt
from rdma_transport import interop
from rdma_transport.collectives import Call, Group
from rdma_transport.torch import _profiler
from rdma_transport.torch._dynamo import untraced
from rdma_transport.torch._forms import only
from rdma_transport.torch._links import Links
from rdma_transport.torch._work import (
    CollectiveWork,
    Finish,
    TransferWork,
    Work,
    for_torch,
    seconds_of,
)

# Adds a collective's operations to a call.
Operation = Callable[[Call], Finish | None]

# Sends and receives have a step only so that `abort` can end them.
_STEP = 0
# Every link copies so few bytes into a message, so their send is over at once and needs no Work.
_COPIED = 8 << 10

_open: list["Communicator"] = []


class Membership(NamedTuple):
    links: Links
    # The members' ranks on the links' endpoint.
    ranks: list[int]
    name: str
    timeout: float
    owns_links: bool

    @property
    def position(self) -> int:
        return self.ranks.index(self.links.endpoint.rank)


def _destroyed() -> rt.TransportError:
    return rt.TransferCancelledError("its process group was destroyed")


def _flat_target(tensor: Any, timeout: float) -> tuple[Any, Callable[[], None] | None]:
    """What to receive into without telling autograd, and what then fills a strided tensor."""
    if tensor.is_cuda:
        tensor = interop.unwrap(tensor, True)
        if tensor.is_contiguous():
            # Unlike a detached view, `data` has a version of its own.
            return tensor.data.view(-1), None
    elif (array := interop.as_array(tensor, True)).flags.c_contiguous:
        return array.ravel(), None
    target = interop.Target(tensor, timeout=timeout)
    dense = np.empty(target.shape, target.dtype)
    return dense.ravel(), lambda: target.fill(dense)


@untraced
class Communicator:
    """Its public methods have the names and arguments that torch gives them."""

    def __init__(self, membership: Membership) -> None:
        self._links, self._ranks, self._name, self._timeout, self._owns_links = membership
        endpoint = self._links.endpoint
        scope = self._links.new_scope(self._name, self._ranks)
        self._members = Group(endpoint, self._ranks, name=scope)
        self._tags = endpoint.scope(f"{scope}/tags")
        self._sent = Work([])
        # The calls that have not been seen to end, oldest first.
        self._pending: dict[Call, None] = {}
        self._calls_made = 0
        self._closed = False
        _open.append(self)
        interop.at_exit(_shut_all_down)
        if self._owns_links:
            # The death of a rank shows at once only to those that are linked with it.
            try:
                self._call(self._timeout, True, [], lambda call: call.barrier(), False)
            except BaseException:
                self._close(0)
                raise

    def getBackendName(self) -> str:
        return "rdma"

    def set_timeout(self, timeout: datetime.timedelta) -> None:
        self._timeout = timeout.total_seconds()

    def _get_sequence_number_for_group(self) -> int:
        return self._calls_made

    # ---- Ending ----

    def shutdown(self) -> None:
        """On the way out of an exception, the others may never come to what is pending."""
        failing = interop.is_exit_failing() or interop.is_failure(sys.exception())
        self._close(0 if failing else self._timeout)

    def abort(self) -> None:
        with contextlib.suppress(rt.TransportError):
            self._tags.abort(_STEP, f"{self._links.endpoint.name} aborted the process group")
        self._close(0)

    def _close(self, timeout: float) -> None:
        """Lets the calls that were made finish, for so long, and then fails them everywhere."""
        if self._closed:
            return
        self._closed = True
        _open.remove(self)
        deadline = time.monotonic() + timeout
        with contextlib.ExitStack() as afterwards:
            if self._owns_links:
                afterwards.callback(self._links.close, timeout)
                # torch ends groups by name, which may put a subgroup after its links.
                for group in _open:
                    if group._links is self._links:
                        afterwards.callback(group._close, timeout)
            afterwards.callback(self._abandon_pending)
            for call in list(self._pending):
                with contextlib.suppress(rt.TransportError):
                    call.wait(max(0, deadline - time.monotonic()))

    def _abandon_pending(self) -> None:
        for call in list(self._pending):
            if not call.done():
                call.abandon(_destroyed())
        self._pending.clear()

    # ---- Sends and receives ----

    def _peer(self, rank: int) -> int:
        if not 0 <= rank < len(self._ranks):
            raise ValueError(f"a rank must be from 0 to {len(self._ranks) - 1}, not {rank}")
        return self._ranks[rank]

    def send(self, tensors: list[Any], dstRank: int, tag: int) -> Work:
        if _profiler.is_on():
            return _profiler.record("send", tensors, lambda: self._send(tensors, dstRank, tag))
        return self._send(tensors, dstRank, tag)

    def recv(self, tensors: list[Any], srcRank: int | None, tag: int) -> Work:
        if _profiler.is_on():
            name = "recvAnySource" if srcRank is None else "recv"
            return _profiler.record(name, tensors, lambda: self._recv(tensors, srcRank, tag))
        return self._recv(tensors, srcRank, tag)

    def recv_anysource(self, tensors: list[Any], tag: int) -> Work:
        return self.recv(tensors, None, tag)

    # As with Gloo, the two ends may differ in shape, so tensors travel flat.
    def _send(self, tensors: list[Any], rank: int, tag: int) -> Work:
        tensor, key, peer = only(tensors), f"tag {tag}", self._peer(rank)
        if tensor.is_cuda:
            flat = interop.unwrap(tensor).detach().reshape(-1)
        elif (flat := interop.as_array(tensor).ravel()).nbytes <= _COPIED:
            try:
                self._tags.send(key, flat, peer, step=_STEP, timeout=self._timeout)
            except rt.TransportError as error:
                raise for_torch(error) from error
            return self._sent
        return TransferWork([], self._tags.isend(key, flat, peer, step=_STEP), None, self)

    def _recv(self, tensors: list[Any], rank: int | None, tag: int) -> Work:
        flat, write_back = _flat_target(only(tensors), self._timeout)
        source = None if rank is None else self._peer(rank)
        transfer = self._tags.irecv(f"tag {tag}", source, step=_STEP, out=flat)
        return TransferWork(tensors, transfer, write_back, self)

    # ---- Calls ----

    def _start(
        self,
        name: str,
        opts: Any,
        inputs: list[Any],
        results: list[Any],
        operation: Operation,
        tracked: bool = False,
    ) -> Work:
        """`tracked` tells autograd of the writes. Gloo does for only some collectives."""
        timeout = seconds_of(getattr(opts, "timeout", None)) or self._timeout
        blocking = not getattr(opts, "asyncOp", True)
        if _profiler.is_on():
            return _profiler.record(
                name, inputs, lambda: self._call(timeout, blocking, results, operation, tracked)
            )
        return self._call(timeout, blocking, results, operation, tracked)

    def _call(
        self,
        timeout: float,
        blocking: bool,
        results: list[Any],
        operation: Operation,
        tracked: bool,
    ) -> Work:
        if self._closed:
            reason = "the process group has been destroyed, or was made before a fork"
            raise for_torch(rt.TransferCancelledError(reason))
        pending = self._pending
        if pending:
            self._forget_ended()
        self._calls_made += 1
        try:
            with self._members.call(timeout, tracked) as call:
                finish = operation(call)
            pending[call] = None
            if self._closed:
                call.abandon(_destroyed())
            if not blocking:
                return CollectiveWork(results, call, finish, self._links.threads)
            try:
                arrays = call.finish()
            finally:
                pending.pop(call, None)
        except Exception as error:
            if not blocking:
                return Work.failed(error)
            if isinstance(error, rt.TransportError):
                raise for_torch(error) from error
            raise
        if finish:
            finish(arrays)
        return Work(results)

    def _forget_ended(self) -> None:
        for call in list(self._pending):
            if not call.done():
                return
            self._pending.pop(call, None)


def _shut_all_down() -> None:
    while _open:
        _open[-1].shutdown()


def _disown_all() -> None:
    while _open:
        _open.pop()._closed = True


os.register_at_fork(after_in_child=_disown_all)
