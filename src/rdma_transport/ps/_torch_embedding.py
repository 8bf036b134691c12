"""A table as a torch module."""

from collections.abc import Callable, Mapping
from typing import Any, NoReturn, Self

import torch

import rdma_transport as rt
from rdma_transport.ps._sparse import Table
from rdma_transport.ps._worker import Worker


class TableWeight(torch.Tensor):  # type: ignore[misc]
    """Stands for a table among a module's parameters, and takes its gradient. It has no values."""

    table: Table
    # The step of the table that it stands for. None until a worker has joined with it.
    step: int | None
    # That worker, and its name for the table.
    source: tuple[Worker, str] | None

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, table: Table, step: int | None = None) -> Self:
        shape = table.rows, table.dim
        self: Self = cls._make_wrapper_subclass(cls, shape, dtype=torch.float32, device="cpu")
        self.table, self.step, self.source = table, step, None
        return self

    @classmethod
    def __torch_dispatch__(cls, function: Any, types: Any, args: Any, kwargs: Any = None) -> Self:
        if function not in (torch.ops.aten.detach.default, torch.ops.aten.alias.default):
            cls._refuse(str(function))
        return cls(args[0].table, args[0].step)

    @staticmethod
    def _refuse(use: str) -> NoReturn:
        raise rt.ConfigError(
            f"a TorchEmbedding's weight is on the servers, so {use} cannot use it. Call the module "
            "to read rows. Its std, or load_state_dict, sets their initial values, and the "
            "servers' optimizer and clip_norm update them"
        )

    @property
    def data(self) -> torch.Tensor:
        return self.detach()

    @data.setter
    def data(self, value: torch.Tensor) -> None:
        self._refuse("an assignment to .data")

    def __repr__(self) -> str:
        return repr(self.table)

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        """A copy belongs to no worker."""
        return _rebuild(self.table, self.step, self._is_trained())

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        if self.step is not None:
            raise rt.ConfigError(
                "a TorchEmbedding's weight is on the servers, so it cannot be saved here. Give "
                "them a checkpoint_dir, and read that with ps.load_checkpoint"
            )
        return _rebuild, (self.table, None, self._is_trained())

    def _is_trained(self) -> bool | None:
        """None if it is no parameter, as in a state dict."""
        return self.requires_grad if isinstance(self, torch.nn.Parameter) else None


def _rebuild(table: Table, step: int | None, is_trained: bool | None) -> torch.Tensor:
    weight = TableWeight(table, step)
    return weight if is_trained is None else torch.nn.Parameter(weight, is_trained)


def _source_of(weight: TableWeight) -> tuple[Worker, str]:
    if weight.source is None:
        raise rt.ConfigError(
            "a TorchEmbedding's rows are on the servers, so it works only within a TorchWorker, "
            "or once a checkpoint has been loaded into it"
        )
    return weight.source


class _LookUp(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(context: Any, weight: TableWeight, ids: torch.Tensor) -> Any:
        context.save_for_backward(ids)
        context.shape = weight.shape
        worker, name = _source_of(weight)
        return worker.lookup(name, ids)

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
        ids = context.saved_tensors[0].reshape(1, -1).to("cpu", torch.int64, copy=True)
        rows = gradient.reshape(-1, context.shape[1]).cpu()
        return torch.sparse_coo_tensor(ids, rows, context.shape, check_invariants=False), None


class TorchEmbedding(torch.nn.Module):  # type: ignore[misc]
    """As `nn.Embedding(rows, dim, sparse=True)`, with its rows in a `Table` on the servers.

    If it is given values, by `load_state_dict` or as its `weight`, it holds them as that one does.
    """

    sparse = True

    def __init__(self, rows: int, dim: int, *, std: float = 1.0, seed: int = 0) -> None:
        super().__init__()
        self.table = Table(rows, dim, std=std, seed=seed)
        self.num_embeddings, self.embedding_dim = self.table.rows, self.table.dim
        self.weight = torch.nn.Parameter(TableWeight(self.table))
        # Has the dtype and the device that the module has been given.
        self._example = torch.empty(0)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        if not isinstance(ids, torch.Tensor):
            raise TypeError(f"the ids must be a tensor, not a {type(ids).__name__}")
        if not isinstance(self.weight, TableWeight):
            return torch.nn.functional.embedding(ids, self.weight, sparse=True)
        return _LookUp.apply(self.weight, ids).to(self._example.dtype)

    def prefetch(self, ids: torch.Tensor) -> None:
        """Starts the look-up of these ids that will follow the worker's next step."""
        if isinstance(self.weight, TableWeight):
            worker, name = _source_of(self.weight)
            worker.prefetch(name, ids)

    def extra_repr(self) -> str:
        return f"{self.num_embeddings}, {self.embedding_dim}"

    def _apply(self, convert: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Self:
        """For a table, `to` changes only the dtype of the results, which go where their ids are."""
        self._example = convert(self._example)
        if not isinstance(self.weight, TableWeight):
            super()._apply(convert, recurse)
        return self

    def _load_from_state_dict(self, state: Mapping[str, Any], prefix: str, *rest: Any) -> None:
        ours, theirs = self.weight, state.get(f"{prefix}weight")
        *_, missing, _, errors = rest
        if not isinstance(ours, TableWeight):
            super()._load_from_state_dict(state, prefix, *rest)
        elif isinstance(theirs, TableWeight):
            if (theirs.table, theirs.step or 0) != (ours.table, ours.step or 0):
                errors.append(
                    f"{prefix}weight is on the servers, and this state dict does not hold its rows "
                    "of that time; resume the servers from a checkpoint"
                )
        elif theirs is None:
            missing.append(f"{prefix}weight")
        elif ours.source and not ours.source[0]._closed:
            errors.append(
                f"{prefix}weight is on the servers, which load only their own checkpoints; to "
                "start from these values, load them before making the TorchWorker"
            )
        elif (shape := getattr(theirs, "shape", None)) != ours.shape:
            errors.append(f"{prefix}weight has the shape {ours.shape}, and was given {shape}")
        else:
            values = theirs.detach().to(self._example, copy=True)
            self.weight = torch.nn.Parameter(values, ours.requires_grad)
