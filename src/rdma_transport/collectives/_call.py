"""One member's part in one collective: its step, deadline, transfers and failure."""

import contextlib
import numbers
import traceback
from collections.abc import Callable
from time import monotonic
from typing import Any, TypeVar

import rdma_transport as rt
from rdma_transport._torch_tensors import note_write
from rdma_transport.collectives import _failures, _signatures, _staging
from rdma_transport.collectives._group import Group
from rdma_transport.collectives._kernels import Reducer, ends_with, pack
from rdma_transport.collectives._staging import Array

_Result = TypeVar("_Result")
# Errors that may only be the echo of a failure elsewhere.
_ECHOES = (rt.StepAbortedError, rt.PeerLostError, rt.TransferTimeoutError, rt.TensorMismatchError)


def _check_timeout(timeout: Any) -> None:
    if isinstance(timeout, bool) or not (isinstance(timeout, numbers.Real) and float(timeout) >= 0):
        raise rt.ConfigError(
            f"a timeout must be a number of seconds from 0 up, not {timeout!r:.80}"
        )


class Call:
    """Making one counts it, so that members stay in step whatever becomes of it.

    Peers are positions in the group. With `tracked`, autograd is told of every write.
    """

    __slots__ = (
        "_awaited",
        "_name",
        "_pending",
        "_started",
        "_timeout",
        "_tracked",
        "_write_backs",
        "group",
        "step",
    )

    def __init__(
        self, group: Group, name: str, timeout: float | None, tracked: bool = True
    ) -> None:
        self.group = group
        self.step = next(group.steps)
        self._name = name
        self._timeout = timeout
        self._tracked = tracked
        self._started = 0.0
        self._pending: dict[rt.Transfer, None] = {}
        self._awaited: list[rt.Transfer] = []
        self._write_backs: list[_staging.WriteBack] = []

    def __str__(self) -> str:
        return f"{self._name} (call {self.step})"

    def run(self, operation: Callable[..., _Result], *arguments: Any) -> _Result:
        """However `operation(self, *arguments)` ends, no transfer outlives this."""
        self._started = monotonic()
        try:
            timeout = self._timeout
            if timeout is not None and not (type(timeout) is float and timeout >= 0):
                _check_timeout(timeout)
            result = operation(self, *arguments)
            if self._pending:
                self.see_off(list(self._pending))
        except BaseException as error:
            failure = self._fail(error)
            # An array of a tensor's memory stops its resizing, so the error must not keep any.
            traceback.clear_frames(error.__traceback__)
            self._awaited, self._write_backs = [], []
            del operation, arguments
            if failure is error:
                raise
            raise failure from error
        for write_back in self._write_backs:
            write_back()
        self._write_backs.clear()
        return result

    def target(self, tensor: Any, keep: bool = False) -> Array:
        """A dense array whose values the tensor has once the call has succeeded."""
        array, write_back = _staging.writable(tensor, keep)
        if self._tracked:
            note_write(tensor)
        if write_back:
            self._write_backs.append(write_back)
        return array

    # ---- Transfers ----

    def isend(self, key: str, array: Array, peer: int) -> rt.Transfer:
        transfer = self.group.scope.isend(key, array, self.group.ranks[peer], step=self.step)
        self._pending[transfer] = None
        return transfer

    def irecv(self, key: str, peer: int, out: Array | None = None) -> rt.Transfer:
        transfer = self.group.scope.irecv(key, self.group.ranks[peer], step=self.step, out=out)
        self._pending[transfer] = None
        return transfer

    def collect(self, receives: list[rt.Transfer]) -> list[Array]:
        self._awaited = receives
        arrays = rt.wait_all(receives, self._time_left())
        self._awaited = []
        for transfer in receives:
            del self._pending[transfer]
        return arrays

    def see_off(self, transfers: list[rt.Transfer]) -> None:
        """`wait_all` would withdraw sends, and their receivers fail before they are told why."""
        for transfer in transfers:
            transfer.wait(self._time_left())
            del self._pending[transfer]

    def _time_left(self) -> float | None:
        if self._timeout is None:
            return None
        left = self._timeout - (monotonic() - self._started)
        return left if left > 0 else 0.0

    # ---- Agreement ----

    def agree(
        self, signature: bytes, values: Array | None = None, reducer: Reducer | None = None
    ) -> None:
        """Returns once every member is known to have come with this signature.

        With a reducer, the same messages reduce `values` in place.
        """
        group = self.group
        if group.size == 1:
            return
        message = pack(values, signature)
        if group.children:
            below = self._hear(group.children, signature)
            if reducer and values is not None:
                reducer.fold([message, *below], message[: values.nbytes], 1)
        if group.parent is None:
            self._tell(group.other_tops, message)
            messages = self._hear(group.other_tops, signature)
            if reducer and values is not None:
                messages.insert(group.position, message)
                reducer.fold(messages, values, group.size)
        else:
            self._tell([group.parent], message)
            [message] = self._hear([group.parent], signature)
            if values is not None:
                values.ravel()[:] = message[: values.nbytes].view(values.dtype)
        if group.children:
            self._tell(group.children, pack(values, signature))

    def _tell(self, peers: list[int], message: Array) -> None:
        group = self.group
        for peer in peers:
            group.scope.send(
                "call", message, group.ranks[peer], step=self.step, timeout=self._time_left()
            )

    def _hear(self, peers: list[int], signature: bytes) -> list[Array]:
        group = self.group
        if len(peers) == 1:
            rank = group.ranks[peers[0]]
            messages = [group.scope.recv("call", rank, step=self.step, timeout=self._time_left())]
        else:
            messages = self.collect([self.irecv("call", peer) for peer in peers])
        for index, message in enumerate(messages):
            if not ends_with(message, signature):
                name = group.names[peers[index]]
                raise rt.TensorMismatchError(
                    f"{group.name} called {_signatures.read(signature)}, "
                    f"but {name} called {_signatures.read(message)}",
                    peer=name,
                )
        return messages

    # ---- Failure ----

    def abandon(self, error: BaseException) -> None:
        """Fails the call on every member. Any thread may do this."""
        with contextlib.suppress(rt.TransportError):
            self.group.scope.abort(self.step, _failures.reason_for(error, self.group.name))

    def _fail(self, error: BaseException) -> BaseException:
        try:
            self.abandon(
                self._lateness(error) if isinstance(error, rt.TransferTimeoutError) else error
            )
        finally:
            with contextlib.suppress(rt.TransportError):
                rt.wait_all(self._pending, 0)
            self._pending.clear()
        reason = self._first_reason() if isinstance(error, _ECHOES) else None
        if reason is None:
            return error
        return _failures.error_from(reason, str(self), self.step)

    def _lateness(self, error: rt.TransferTimeoutError) -> rt.TransferTimeoutError:
        absent = [it.peer for it in self._awaited if it.exception()] or [error.peer]
        names = [name for name in dict.fromkeys(absent) if name]
        group = self.group
        relayed = group.parent is not None or len(group.other_tops) < group.size - 1
        return rt.TransferTimeoutError(
            f"the timeout came after {monotonic() - self._started:.3g} s of waiting for "
            f"{_failures.list_names(names)}{', or for members behind them' if relayed else ''}",
            peer=names[0] if len(names) == 1 else None,
        )

    def _first_reason(self) -> str | None:
        """A member that left because another was lost has said so first, and gets no blame."""
        group = self.group
        try:
            group.scope.recv("reason", group.name, step=self.step, timeout=0)
        except rt.StepAbortedError as aborted:
            return aborted.reason
        except rt.TransportError:
            pass
        return None
