"""One group of ranks: how it starts calls and transfers, and how it ends."""

import contextlib
import datetime
import functools
import os
import sys
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch.distributed as dist

import rdma_transport as rt
from rdma_transport import interop
from rdma_transport.collectives import Call, Group
from rdma_transport.torch._dynamo import untraced
from rdma_transport.torch._forms import only
from rdma_transport.torch._links import Links
from rdma_transport.torch._profiler import is_profiling, record
from rdma_transport.torch._work import (
    CollectiveWork,
    Finish,
    TransferWork,
    Work,
    for_torch,
)

# Adds a collective's operations to a call.
Operation = Callable[[Call], Finish | None]

# Sends and receives have a step only so that `abort` can end them.
_STEP = 0
# Every link copies so few bytes into a message, so their send is over at once and needs no Work.
_COPIED = 8 << 10
# In torch's options, a time-out that is not above this was not given.
_NO_LIMIT = datetime.timedelta(0)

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


@functools.lru_cache(256)
def _key(tag: int) -> str:
    return f"tag {tag}"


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
        self._peers = dict(enumerate(self._ranks))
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
                self.monitored_barrier()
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

    # A small call costs a few microseconds, so these and `_start` make few calls of their own.
    # Under the profiler each calls itself again, with `recorded`.

    def _no_such_rank(self, rank: int) -> ValueError:
        return ValueError(f"a rank must be from 0 to {len(self._ranks) - 1}, not {rank}")

    def send(self, tensors: list[Any], dstRank: int, tag: int, recorded: bool = False) -> Work:
        """As with Gloo, the two ends may differ in shape, so tensors travel flat."""
        if is_profiling() and not recorded:
            return record("send", tensors, self.send, tensors, dstRank, tag, True)
        tensor = tensors[0] if len(tensors) == 1 else only(tensors)
        if (peer := self._peers.get(dstRank)) is None:
            raise self._no_such_rank(dstRank)
        if tensor.is_cuda:
            flat = interop.unwrap(tensor).detach().reshape(-1)
        elif (flat := interop.as_array(tensor).ravel()).nbytes <= _COPIED:
            try:
                self._tags.send(_key(tag), flat, peer, step=_STEP, timeout=self._timeout)
            except rt.TransportError as error:
                raise for_torch(error) from error
            return self._sent
        transfer = self._tags.isend(_key(tag), flat, peer, step=_STEP)
        return TransferWork([], transfer, None, self, dstRank)

    def recv(
        self, tensors: list[Any], srcRank: int | None, tag: int, recorded: bool = False
    ) -> Work:
        if is_profiling() and not recorded:
            name = "recvAnySource" if srcRank is None else "recv"
            return record(name, tensors, self.recv, tensors, srcRank, tag, True)
        tensor = tensors[0] if len(tensors) == 1 else only(tensors)
        peer = None
        if srcRank is not None and (peer := self._peers.get(srcRank)) is None:
            raise self._no_such_rank(srcRank)
        flat, write_back = _flat_target(tensor, self._timeout)
        transfer = self._tags.irecv(_key(tag), peer, step=_STEP, out=flat)
        return TransferWork(tensors, transfer, write_back, self, srcRank)

    def recv_anysource(self, tensors: list[Any], tag: int) -> Work:
        return self.recv(tensors, None, tag)

    # ---- Calls ----

    def _start(
        self,
        name: str,
        opts: Any,
        inputs: list[Any],
        results: list[Any],
        operation: Operation,
        tracked: bool = False,
        recorded: bool = False,
    ) -> Work:
        """`tracked` tells autograd of the writes. Gloo does for only some collectives."""
        if is_profiling() and not recorded:
            arguments = (name, opts, inputs, results, operation, tracked, True)
            return record(name, inputs, self._start, *arguments)
        if self._closed:
            reason = "the process group has been destroyed, or was made before a fork"
            raise for_torch(rt.TransferCancelledError(reason))
        try:
            limit, blocking = opts.timeout, not opts.asyncOp
        except AttributeError:
            limit, blocking = _NO_LIMIT, False
        timeout = limit.total_seconds() if limit > _NO_LIMIT else self._timeout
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
                # Made while the others' messages are on their way.
                work = Work(results)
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
        return work

    def monitored_barrier(self, timeout: Any = None, wait_all_ranks: bool = False) -> None:
        """Every barrier names the ranks that have not come. From C++, `timeout` is options."""
        opts = dist.BarrierOptions()
        opts.timeout, opts.asyncOp = getattr(timeout, "timeout", timeout) or _NO_LIMIT, False
        self._start("barrier", opts, [], [], Call.barrier)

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
