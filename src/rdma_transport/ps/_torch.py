"""The worker's side of a `torch.nn.Module`. It imports torch only once it has a module."""

import itertools
import sys
from collections.abc import Collection, Mapping
from types import TracebackType
from typing import Any, Self

import rdma_transport as rt
from rdma_transport.ps._layout import DTYPES
from rdma_transport.ps._messages import logger
from rdma_transport.ps._sparse import Sparse
from rdma_transport.ps._worker import Worker


def _can_be_stored(tensor: Any) -> bool:
    is_dense = tensor.layout is sys.modules["torch"].strided
    return is_dense and str(tensor.dtype).removeprefix("torch.") in DTYPES


def _gradient_of(param: Any) -> Any:
    grad = param.grad
    if grad is None or not grad.is_sparse:
        return grad
    # An embedding's gradient has whole rows. Any other sparse layout is given as a dense tensor.
    return Sparse(grad._indices()[0], grad._values()) if grad.sparse_dim() == 1 else grad.to_dense()


class TorchWorker:
    """Joins, and makes the module's parameters and buffers follow the servers'."""

    def __init__(
        self, endpoint: rt.Endpoint, module: Any, address: str | bytes | None = None
    ) -> None:
        if not hasattr(module, "named_parameters"):
            raise TypeError(f"give a torch.nn.Module, not a {type(module).__name__}")
        for name, it in module.named_modules():
            if getattr(it, "max_norm", None) is not None and hasattr(it, "embedding_dim"):
                raise rt.ConfigError(
                    f"{name or 'the module'} has max_norm, by which each worker would change other "
                    "rows of its own copy; normalize the vectors that it returns instead"
                )
        from rdma_transport.ps._torch_edits import Edits
        from rdma_transport.ps._torch_embedding import TableWeight

        self._module = module
        tensors, keys = self._survey()
        self._tables = {name: it for name, it in tensors.items() if isinstance(it, TableWeight)}
        self._names = list(tensors)
        params = tensors | {name: it.table for name, it in self._tables.items()}
        untrained = [name for name, it in tensors.items() if not it.requires_grad]
        self._worker = Worker(endpoint, address)
        try:
            pulled = self._worker._join(params, keys, untrained)
        except BaseException as error:
            self._worker.__exit__(type(error), error, error.__traceback__)
            raise
        for name, weight in self._tables.items():
            weight.source = self._worker, name
        self._edits = Edits(module)
        self._adopt(tensors, pulled)
        self._worker._before_end = self._log_late_edits

    @property
    def global_step(self) -> int:
        return self._worker.global_step

    @property
    def local_step(self) -> int:
        return self._worker.local_step

    def step(self) -> None:
        """Stands for both `optimizer.step()` and `zero_grad()`."""
        self._worker._joined("step")
        tensors = self._current()
        is_sync = self._worker._requests.mode == "sync"
        own = {name: it for name, it in tensors.items() if name not in self._tables}
        # In sync mode it does no harm to push values that the servers already have.
        edited = self._edits.among(own, if_unknown=is_sync)
        for name, tensor in edited.items():
            if tensor.requires_grad and not is_sync:
                raise rt.ConfigError(
                    f"{name!r} was changed since the last step, as by load_state_dict. Outside "
                    "sync mode, keeping that would undo other workers' steps, so nothing was pushed"
                )
        self._refuse_unseen_writes(edited)
        grads = {name: _gradient_of(it) for name, it in tensors.items()}
        self._adopt(tensors, self._worker._push(grads, edited))
        for tensor in tensors.values():
            tensor.grad = None
        self._keep_unapplied_edits(tensors)

    def close(self) -> None:
        try:
            self._report_late_edits()
        finally:
            self._edits.close()
            self._worker.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if error is None:
            self.close()
        else:
            self._edits.close()
            self._worker.__exit__(kind, error, traceback)

    def _keep_unapplied_edits(self, tensors: Mapping[str, Any]) -> None:
        """A worker that was left behind pushes them again with its next step."""
        names = self._worker._joined("step").names.of(self._worker._unapplied)
        self._edits.mark(names)
        if trained := [name for name in names if tensors[name].requires_grad]:
            raise rt.ConfigError(
                f"{trained[0]!r} was changed, as by load_state_dict, but this worker was left "
                "behind, so only its module has the change. Another step() would push it, and "
                "undo the other workers' steps since then"
            )

    def _log_late_edits(self) -> None:
        try:
            self._report_late_edits()
        except rt.ConfigError as error:
            logger.error("%s", error)
        finally:
            self._edits.close()

    def _report_late_edits(self) -> None:
        """To push them would take a step, which other workers' gradients would be averaged with."""
        if self._worker._replica is None:
            return
        own = set(self._names).difference(self._tables)
        found = self._module.named_parameters()
        params = {name: it for name, it in found if name in own and not it.is_meta}
        if edited := list(self._edits.among(params)):
            logger.warning(
                "%r%s was written to after the last step, so the servers and their checkpoint lack "
                "any change to it. In sync mode, one more step() pushes new values",
                *(edited[0], f", like {len(edited) - 1} more," if edited[1:] else ""),
            )
        self._refuse_unseen_writes(edited, is_last=True)

    def _refuse_unseen_writes(self, edited: Collection[str], is_last: bool = False) -> None:
        """They may be many steps old, so pushing them now would not give torch.optim's result."""
        if written := self._worker._joined("step").checksums.take_written(edited, is_last):
            self._edits.mark(written)
            raise rt.ConfigError(
                f"{written[0]!r} has been written to through a view that torch does not report, "
                "as by a C extension, and the servers lack that change. Give such code the "
                "weight's .data"
            )

    def _survey(self) -> tuple[dict[str, Any], dict[str, str]]:
        """The parameters and the state dict's buffers, and which of them each of its keys is."""
        module, state = self._module, self._module.state_dict(keep_vars=True)
        saved = set(map(id, state.values()))
        buffers = ((name, it) for name, it in module.named_buffers() if id(it) in saved)
        tensors = {
            name: it
            for name, it in itertools.chain(module.named_parameters(), buffers)
            if it.requires_grad or _can_be_stored(it)
        }
        names = {id(it): name for name, it in tensors.items()}
        if others := [key for key, it in state.items() if id(it) not in names]:
            logger.warning(
                "%s of the module's state dict stay each worker's own, and are not in checkpoints, "
                "which hold only dense parameters and buffers of %s",
                *(others[:5], ", ".join(DTYPES)),
            )
        return tensors, {key: names[id(it)] for key, it in state.items() if id(it) in names}

    def _current(self) -> dict[str, Any]:
        """The module may have replaced its tensors, as by assigning to a buffer."""
        found = dict(itertools.chain(self._module.named_parameters(), self._module.named_buffers()))
        tensors = {name: found.pop(name, None) for name in self._names}
        gone = [name for name, it in tensors.items() if it is None]
        if odd := gone or [name for name, it in found.items() if it.requires_grad]:
            raise rt.TensorMismatchError(
                f"nothing was pushed: {odd[0]!r} has {'left' if gone else 'joined'} the module "
                "since the worker was made"
            )
        if odd := [name for name, it in self._tables.items() if tensors[name] is not it]:
            raise rt.TensorMismatchError(
                f"nothing was pushed: the table {odd[0]!r} has been replaced since the worker "
                "was made"
            )
        return tensors

    def _adopt(self, tensors: Mapping[str, Any], pulled: dict[str, Any]) -> None:
        """The module then computes on the very memory that is received into."""
        replica = self._worker._joined("step")
        self._edits.adopt(tensors, pulled, replica.names.of(self._worker._changed))
        replica.checksums.keep(self._edits.sampled(tensors))
        for weight in self._tables.values():
            weight.step = self.global_step
