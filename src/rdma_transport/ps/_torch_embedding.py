"""A table as a torch module."""

from collections.abc import Callable, Mapping
from typing import Any, Self

import torch

import rdma_transport as rt
from rdma_transport.ps._sparse import Table


class _LookUp(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(context: Any, weight: torch.Tensor, ids: torch.Tensor, lookup: Any) -> Any:
        context.save_for_backward(ids)
        context.shape = weight.shape
        return lookup(ids)

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        ids = context.saved_tensors[0].reshape(1, -1).to("cpu", torch.int64, copy=True)
        rows = gradient.reshape(-1, context.shape[1]).cpu()
        return torch.sparse_coo_tensor(ids, rows, context.shape, check_invariants=False), None, None


def _needs_worker(ids: Any) -> None:
    raise rt.ConfigError(
        "a TorchEmbedding's rows are on the servers, so it works only within a TorchWorker; "
        "elsewhere, load a checkpoint into an nn.Embedding in its place"
    )


class TorchEmbedding(torch.nn.Module):  # type: ignore[misc]
    """As `nn.Embedding(rows, dim, sparse=True)`, with its rows in a `Table` on the servers.

    Its `weight` takes the gradient. It has no memory, and reads as NaN.
    """

    def __init__(self, rows: int, dim: int, *, std: float = 1.0, seed: int = 0) -> None:
        super().__init__()
        self.table = Table(rows, dim, std=std, seed=seed)
        self.num_embeddings, self.embedding_dim = self.table.rows, self.table.dim
        nothing = torch.full((1, 1), torch.nan, dtype=torch.float32, device="cpu")
        self.weight = torch.nn.Parameter(nothing.expand(self.table.rows, self.table.dim))
        self._dtype = torch.get_default_dtype()
        # A TorchWorker replaces these.
        self._lookup: Callable[[Any], Any] = _needs_worker
        self._prefetch: Callable[[Any], None] = _needs_worker

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        vectors: torch.Tensor = _LookUp.apply(self.weight, ids, self._lookup)
        return vectors.to(self._dtype)

    def prefetch(self, ids: torch.Tensor) -> None:
        """Starts the look-up of these ids that will follow the worker's next step."""
        self._prefetch(ids)

    def extra_repr(self) -> str:
        return f"{self.num_embeddings}, {self.embedding_dim}"

    def __getstate__(self) -> dict[str, Any]:
        """A copy belongs to no worker."""
        return {**self.__dict__, "_lookup": _needs_worker, "_prefetch": _needs_worker}

    def _apply(self, convert: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Self:
        """`to` and its like change only the dtype of the results, which go where their ids are."""
        self._dtype = convert(torch.empty(0, dtype=self._dtype)).dtype
        return self

    def _load_from_state_dict(self, state: Mapping[str, Any], prefix: str, *rest: Any) -> None:
        """Within a worker, a table's values could not be loaded, and would be lost in silence."""
        weight, errors = state.get(f"{prefix}weight"), rest[-1]
        if weight is not None and any(weight.stride()) and self._lookup is not _needs_worker:
            errors.append(
                f"{prefix}weight is on the servers, which load only their own checkpoints"
            )
