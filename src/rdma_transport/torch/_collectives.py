"""torch's collective methods, each as the operations of one call."""

import functools
from typing import Any

import torch
import torch.distributed as dist

from rdma_transport.collectives import Call
from rdma_transport.torch import _forms
from rdma_transport.torch._communicator import Communicator
from rdma_transport.torch._dynamo import untraced
from rdma_transport.torch._forms import only
from rdma_transport.torch._work import Finish, Work

# An operation and its kind are unequal, but both hash to its number.
_OPS = {
    hash(dist.ReduceOp.SUM): "sum",
    hash(dist.ReduceOp.AVG): "mean",
    hash(dist.ReduceOp.MIN): "min",
    hash(dist.ReduceOp.MAX): "max",
    hash(dist.ReduceOp.PRODUCT): "product",
    hash(dist.ReduceOp.BAND): "and",
    hash(dist.ReduceOp.BOR): "or",
    hash(dist.ReduceOp.BXOR): "xor",
}


def _listed(tensors: Any) -> list[Any]:
    """A copy, since the caller may reuse its list. torch also takes a tensor for a list of one."""
    if type(tensors) is not list and isinstance(tensors, torch.Tensor):
        return [tensors]
    return list(tensors)


def _inner(lists: Any) -> list[Any]:
    """The one list in a list of lists, which is empty where only the root has one."""
    return list(only(lists) if lists and not isinstance(lists[0], torch.Tensor) else lists)


def _op(opts: Any) -> str:
    """torch also takes the operation alone. One that we lack keeps its name, to be refused."""
    if opts is None:
        return "sum"
    op = getattr(opts, "reduceOp", opts)
    return _OPS.get(hash(op)) or str(getattr(op, "op", op).name)


def _root(opts: Any) -> int:
    return 0 if opts is None else int(getattr(opts, "rootRank", opts))


def _rows(sizes: Any) -> list[int] | None:
    return [int(it) for it in sizes] or None


@untraced
class Collectives(Communicator):
    def barrier(self, opts: Any = None) -> Work:
        return self._start("barrier", opts, [], [], Call.barrier)

    def broadcast(self, tensors: Any, opts: Any = None) -> Work:
        tensors = _listed(tensors)

        def add(call: Call) -> None:
            call.broadcast(only(tensors), _root(opts))

        return self._start("broadcast", opts, tensors, tensors, add)

    def allreduce(self, tensors: Any, opts: Any = None) -> Work:
        tensors = _listed(tensors)

        def add(call: Call) -> Finish | None:
            tensor = tensors[0] if len(tensors) == 1 else only(tensors)
            if tensor.is_sparse:
                return _forms.all_reduce_sparse(call, tensor, _op(opts), len(self._ranks))
            call.all_reduce(tensor, _op(opts))
            return None

        return self._start("all_reduce", opts, tensors, tensors, add)

    def allreduce_coalesced(self, tensors: Any, opts: Any = None) -> Work:
        tensors = _listed(tensors)

        def add(call: Call) -> None:
            op = _op(opts)
            _forms.coalesced(
                call, "all_reduce", tensors, tensors, lambda it, _: call.all_reduce(it, op)
            )

        return self._start("all_reduce", opts, tensors, tensors, add, tracked=True)

    def reduce(self, tensors: Any, opts: Any = None, op: Any = None) -> Work:
        tensors = _listed(tensors)

        def add(call: Call) -> None:
            call.reduce(only(tensors), _op(opts if hasattr(opts, "reduceOp") else op), _root(opts))

        return self._start("reduce", opts, tensors, tensors, add)

    def allgather(self, output_tensors: Any, input_tensors: Any, opts: Any = None) -> Work:
        outputs, inputs = _inner(output_tensors), _listed(input_tensors)

        def add(call: Call) -> None:
            call.all_gather(only(inputs), outputs)

        return self._start("all_gather", opts, inputs, outputs, add, tracked=True)

    def all_gather_single(self, output: Any, input: Any, opts: Any = None) -> Work:
        def add(call: Call) -> None:
            call.all_gather(input, output)

        return self._start("all_gather", opts, [input], [output], add, tracked=True)

    def all_gather_single_coalesced(self, outputs: Any, inputs: Any, opts: Any = None) -> Work:
        outputs, inputs = list(outputs), list(inputs)

        def add(call: Call) -> None:
            _forms.coalesced(call, "all_gather", inputs, outputs, call.all_gather)

        return self._start("all_gather", opts, inputs, outputs, add, tracked=True)

    def allgather_coalesced(self, output_lists: Any, input_list: Any, opts: Any = None) -> Work:
        outputs, inputs = [list(of_rank) for of_rank in output_lists], list(input_list)
        results = [tensor for of_rank in outputs for tensor in of_rank]

        def add(call: Call) -> None:
            _forms.all_gather_coalesced(call, inputs, outputs)

        return self._start("all_gather", opts, inputs, results, add, tracked=True)

    def gather(self, output_tensors: Any, input_tensors: Any, opts: Any = None) -> Work:
        outputs, inputs = _inner(output_tensors), _listed(input_tensors)

        def add(call: Call) -> None:
            call.gather(only(inputs), outputs, _root(opts))

        return self._start("gather", opts, inputs, outputs, add, tracked=True)

    def gather_single(self, output: Any, input: Any, opts: Any = None) -> Work:
        def add(call: Call) -> None:
            call.gather(input, output, _root(opts))

        return self._start("gather", opts, [input], [output], add, tracked=True)

    def scatter(self, output_tensors: Any, input_tensors: Any, opts: Any = None) -> Work:
        outputs, inputs = _listed(output_tensors), _inner(input_tensors)

        def add(call: Call) -> None:
            call.scatter(inputs, only(outputs), _root(opts))

        return self._start("scatter", opts, inputs, outputs, add)

    def reduce_scatter(self, output_tensors: Any, input_tensors: Any, opts: Any = None) -> Work:
        outputs, inputs = _listed(output_tensors), _inner(input_tensors)

        def add(call: Call) -> None:
            call.reduce_scatter(inputs, only(outputs), _op(opts))

        return self._start("reduce_scatter", opts, inputs, outputs, add, tracked=True)

    def reduce_scatter_single(self, output: Any, input: Any, opts: Any = None) -> Work:
        def add(call: Call) -> None:
            call.reduce_scatter(input, output, _op(opts))

        return self._start("reduce_scatter", opts, [input], [output], add, tracked=True)

    def reduce_scatter_single_coalesced(self, outputs: Any, inputs: Any, opts: Any = None) -> Work:
        outputs, inputs = list(outputs), list(inputs)

        def add(call: Call) -> None:
            each = functools.partial(call.reduce_scatter, op=_op(opts))
            _forms.coalesced(call, "reduce_scatter", inputs, outputs, each)

        return self._start("reduce_scatter", opts, inputs, outputs, add, tracked=True)

    def alltoall(self, output_tensors: Any, input_tensors: Any, opts: Any = None) -> Work:
        outputs, inputs = list(output_tensors), list(input_tensors)

        def add(call: Call) -> None:
            call.all_to_all(inputs, outputs)

        return self._start("all_to_all", opts, inputs, outputs, add, tracked=True)

    def all_to_all_single(
        self,
        output: Any,
        input: Any,
        output_split_sizes: Any,
        input_split_sizes: Any,
        opts: Any = None,
    ) -> Work:
        def add(call: Call) -> None:
            call.all_to_all(input, output, _rows(input_split_sizes), _rows(output_split_sizes))

        return self._start("all_to_all", opts, [input], [output], add)

    # torch's older names for them.
    _allgather_base = all_gather_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    gather_into_tensor = gather_single
    _reduce_scatter_base = reduce_scatter_single
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced
    alltoall_base = all_to_all_single
