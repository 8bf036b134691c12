"""The process group. The names and arguments of its methods are torch's."""

import contextlib
import datetime
import os
import sys
from typing import Any

import torch
import torch.distributed as dist

import rdma_transport as rt
from rdma_transport import _core, _exit
from rdma_transport.collectives import _operations
from rdma_transport.collectives._group import Group
from rdma_transport.collectives._staging import WriteBack, readable, writable
from rdma_transport.torch import _cuda, _forms
from rdma_transport.torch._forms import name_of, only
from rdma_transport.torch._links import Links
from rdma_transport.torch._turns import Turns
from rdma_transport.torch._work import TransferWork, Work, for_torch, seconds_of

# Sends and receives have a step only so that `abort` can end them.
_STEP = 0
# Every link copies so few bytes into a message, so their send is over at once and needs no Work.
_COPIED = 8 << 10

_open: list["ProcessGroup"] = []


def _listed(tensors: Any) -> list[Any]:
    """A copy, since the caller may reuse its list. torch also takes a tensor for a list of one."""
    return [tensors] if isinstance(tensors, torch.Tensor) else list(tensors)


def _inner(lists: Any) -> list[Any]:
    """The one list in a list of lists, which is empty where only the root has one."""
    return list(only(lists) if lists and not isinstance(lists[0], torch.Tensor) else lists)


def _op(opts: Any) -> str:
    """In place of options, torch also takes the operation alone."""
    return "sum" if opts is None else name_of(getattr(opts, "reduceOp", opts))


def _root(opts: Any) -> int:
    return 0 if opts is None else int(getattr(opts, "rootRank", opts))


def _held(item: Any, written: set[int]) -> Any:
    """Replaces tensors in host memory with arrays, which keep that memory in place."""
    if isinstance(item, list | tuple):
        return [_held(it, written) for it in item]
    if isinstance(item, torch.Tensor) and not item.is_cuda:
        # The call refuses a bad one in its turn, so that the other ranks hear of it.
        with contextlib.suppress(TypeError, rt.ConfigError):
            return _core.as_array(item, id(item) in written)
    return item


class ProcessGroup(dist.ProcessGroup):  # type: ignore[misc]
    def __init__(self, options: Any) -> None:
        rank, size = options.group_rank, options.group_size
        super().__init__(rank, size)
        self._store = options.store
        self._timeout: float = options.timeout.total_seconds()
        self._name: str = options.group_id
        self._description = ""

        ranks = list(options.global_ranks_in_group)
        world = dist.group.WORLD
        self._owns_links = not (ranks and isinstance(world, ProcessGroup))
        try:
            if self._owns_links:
                self._links: Links = Links(self._store, rank, size, self._timeout)
                ranks = list(range(size))
            else:
                self._links = world._links
        except rt.TransportError as error:
            raise for_torch(error) from error

        scope = self._links.new_scope(self._name, ranks)
        self._members = Group(self._links.endpoint, ranks, scope)
        self._tags = self._links.endpoint.scope(f"{scope}/tags")
        self._sent = Work([])
        self._turns = Turns(self._members, self._links.threads)
        _open.append(self)
        _exit.register(_shut_all_down)
        if self._owns_links:
            self._link_up()

    def _link_up(self) -> None:
        """The death of a rank shows at once only to those that are linked with it."""
        try:
            self._turns.take("making the group", self._timeout, True, [], _operations.barrier)
        except BaseException:
            self._close(0)
            raise

    # ---- What it is ----

    def getBackendName(self) -> str:
        return "rdma"

    def getGroupName(self) -> str:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description

    def get_group_store(self) -> Any:
        return self._store

    def set_timeout(self, timeout: datetime.timedelta) -> None:
        self._timeout = timeout.total_seconds()

    # ---- Ending ----

    def shutdown(self) -> None:
        """On the way out of an exception, the others may never come to what is pending."""
        failing = _exit.failing() or _exit.is_failure(sys.exception())
        self._close(0 if failing else self._timeout)

    def abort(self) -> None:
        with contextlib.suppress(rt.TransportError):
            self._tags.abort(_STEP, f"{self._members.name} aborted the process group")
        self._close(0)

    def _close(self, timeout: float) -> None:
        if self not in _open:
            return
        # torch ends groups in the order of their names, which may put a subgroup after its links.
        for group in reversed(_open.copy()):
            if self._owns_links and group is not self and group._links is self._links:
                group._close(timeout)
        _open.remove(self)
        try:
            self._turns.close(timeout)
        finally:
            if self._owns_links:
                self._links.close(timeout)

    # ---- Sends and receives ----

    def _peer(self, rank: int) -> int:
        if not 0 <= rank < self._members.size:
            raise ValueError(f"a rank must be from 0 to {self._members.size - 1}, not {rank}")
        return self._members.ranks[rank]

    # As with Gloo, the two ends may differ in shape, so tensors travel flat.
    def send(self, tensors: list[Any], dstRank: int, tag: int) -> Work:
        tensor = only(tensors)
        flat = _cuda.flat_source(tensor) if tensor.is_cuda else readable(tensor).ravel()
        key, peer = f"tag {tag}", self._peer(dstRank)
        if flat.nbytes > _COPIED or tensor.is_cuda:
            return TransferWork([], self._tags.isend(key, flat, peer, step=_STEP), None, self)
        try:
            self._tags.send(key, flat, peer, step=_STEP, timeout=self._timeout)
        except rt.TransportError as error:
            raise for_torch(error) from error
        return self._sent

    def recv(self, tensors: list[Any], srcRank: int | None, tag: int) -> Work:
        tensor = only(tensors)
        write_back: WriteBack | None
        if tensor.is_cuda:
            flat, write_back = _cuda.flat_target(tensor, self._timeout)
        else:
            array, write_back = writable(tensor, False)
            flat = array.ravel()
        source = None if srcRank is None else self._peer(srcRank)
        transfer = self._tags.irecv(f"tag {tag}", source, step=_STEP, out=flat)
        return TransferWork(tensors, transfer, write_back, self)

    def recv_anysource(self, tensors: list[Any], tag: int) -> Work:
        return self.recv(tensors, None, tag)

    # ---- Collectives ----

    def _start(self, name: str, opts: Any, results: list[Any], *arguments: Any) -> Work:
        # A forked child may have inherited the group's locks held.
        if self not in _open:
            reason = "the process group has been destroyed, or was made before a fork"
            raise for_torch(rt.TransferCancelledError(reason))
        timeout = seconds_of(getattr(opts, "timeout", None)) or self._timeout
        blocking = not getattr(opts, "asyncOp", True)
        if not blocking:
            arguments = tuple(_held(arguments, set(map(id, results))))
        if _cuda.in_use() and _cuda.holds_cuda(arguments):
            arguments = (_cuda.Staged(name, timeout, results, arguments),)
        return self._turns.take(name, timeout, blocking, results, *arguments)

    def _start_tracked(self, name: str, opts: Any, results: list[Any], *arguments: Any) -> Work:
        """Tells autograd of the write. Gloo does for only some, and programs rely on the rest."""
        torch.autograd.graph.increment_version(results)
        return self._start(name, opts, results, *arguments)

    def barrier(self, opts: Any = None) -> Work:
        return self._start("barrier", opts, [], _operations.barrier)

    def monitored_barrier(
        self, timeout: datetime.timedelta | None = None, wait_all_ranks: bool = False
    ) -> None:
        """Every barrier names the ranks that have not come."""
        seconds = seconds_of(timeout) or self._timeout
        self._turns.take("barrier", seconds, True, [], _operations.barrier).wait()

    def broadcast(self, tensors: Any, opts: Any = None) -> Work:
        tensor = only(_listed(tensors))
        return self._start("broadcast", opts, [tensor], _operations.broadcast, tensor, _root(opts))

    def allreduce(self, tensors: Any, opts: Any = None) -> Work:
        tensor = only(tensors if type(tensors) is list else _listed(tensors))
        operation = _forms.all_reduce_sparse if tensor.is_sparse else _operations.all_reduce
        return self._start("all_reduce", opts, [tensor], operation, tensor, _op(opts))

    def allreduce_coalesced(self, tensors: Any, opts: Any = None) -> Work:
        tensors = _listed(tensors)
        arguments = (_operations.all_reduce_together, tensors, _op(opts))
        return self._start_tracked("all_reduce", opts, tensors, *arguments)

    def reduce(self, tensors: Any, opts: Any = None, op: Any = None) -> Work:
        tensor = only(_listed(tensors))
        name = _op(opts if hasattr(opts, "reduceOp") else op)
        return self._start("reduce", opts, [tensor], _operations.reduce, tensor, name, _root(opts))

    def allgather(self, output_tensors: Any, input_tensors: Any, opts: Any = None) -> Work:
        outputs, tensor = _inner(output_tensors), only(_listed(input_tensors))
        return self._start_tracked(
            "all_gather", opts, outputs, _operations.all_gather, tensor, outputs
        )

    def all_gather_single(self, output: Any, input: Any, opts: Any = None) -> Work:
        return self._start_tracked(
            "all_gather", opts, [output], _forms.all_gather_single, output, input
        )

    def all_gather_single_coalesced(self, outputs: Any, inputs: Any, opts: Any = None) -> Work:
        arguments = (_forms.coalesced, _forms.all_gather_single, list(outputs), list(inputs))
        return self._start_tracked("all_gather", opts, list(outputs), *arguments)

    def allgather_coalesced(self, output_lists: Any, input_list: Any, opts: Any = None) -> Work:
        outputs = [list(of_rank) for of_rank in output_lists]
        results = [tensor for of_rank in outputs for tensor in of_rank]
        arguments = (_forms.all_gather_coalesced, outputs, list(input_list))
        return self._start_tracked("all_gather", opts, results, *arguments)

    def gather(self, output_tensors: Any, input_tensors: Any, opts: Any = None) -> Work:
        outputs, tensor = _inner(output_tensors), only(_listed(input_tensors))
        arguments = (_operations.gather, tensor, outputs, _root(opts))
        return self._start_tracked("gather", opts, outputs, *arguments)

    def scatter(self, output_tensors: Any, input_tensors: Any, opts: Any = None) -> Work:
        output = only(_listed(output_tensors))
        arguments = (_operations.scatter, _inner(input_tensors), output, _root(opts))
        return self._start("scatter", opts, [output], *arguments)

    def reduce_scatter(self, output_tensors: Any, input_tensors: Any, opts: Any = None) -> Work:
        output = only(_listed(output_tensors))
        arguments = (_operations.reduce_scatter, _inner(input_tensors), output, _op(opts))
        return self._start_tracked("reduce_scatter", opts, [output], *arguments)

    def reduce_scatter_single(self, output: Any, input: Any, opts: Any = None) -> Work:
        arguments = (_forms.reduce_scatter_single, output, input, _op(opts))
        return self._start_tracked("reduce_scatter", opts, [output], *arguments)

    def reduce_scatter_single_coalesced(self, outputs: Any, inputs: Any, opts: Any = None) -> Work:
        arguments = (_forms.reduce_scatter_single, list(outputs), list(inputs), _op(opts))
        return self._start_tracked(
            "reduce_scatter", opts, list(outputs), _forms.coalesced, *arguments
        )

    def alltoall(self, output_tensors: Any, input_tensors: Any, opts: Any = None) -> Work:
        outputs = list(output_tensors)
        arguments = (_operations.all_to_all, list(input_tensors), outputs)
        return self._start_tracked("all_to_all", opts, outputs, *arguments)

    def all_to_all_single(
        self,
        output: Any,
        input: Any,
        output_split_sizes: Any,
        input_split_sizes: Any,
        opts: Any = None,
    ) -> Work:
        rows = [[int(it) for it in sizes] for sizes in (output_split_sizes, input_split_sizes)]
        arguments = (_forms.all_to_all_single, output, input, *rows)
        return self._start("all_to_all", opts, [output], *arguments)

    # Their names before torch 2.13.
    _allgather_base = all_gather_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    _reduce_scatter_base = reduce_scatter_single
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced
    alltoall_base = all_to_all_single


def _shut_all_down() -> None:
    while _open:
        _open[-1].shutdown()


os.register_at_fork(after_in_child=_open.clear)
