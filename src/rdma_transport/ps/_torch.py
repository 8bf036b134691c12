"""The worker's side of a `torch.nn.Module`. It imports torch only through the module."""

from types import TracebackType
from typing import Any, Self

import rdma_transport as rt
from rdma_transport.ps._worker import Worker


class TorchWorker:
    """Joins, and makes the module's trainable parameters follow the servers'."""

    def __init__(self, endpoint: rt.Endpoint, module: Any) -> None:
        if not hasattr(module, "named_parameters"):
            raise TypeError(f"give a torch.nn.Module, not a {type(module).__name__}")
        self._params = {name: it for name, it in module.named_parameters() if it.requires_grad}
        self._worker = Worker(endpoint)
        try:
            pulled = self._worker.init(self._params)
        except BaseException as error:
            self.__exit__(type(error), error, error.__traceback__)
            raise
        self._adopt(pulled)

    @property
    def global_step(self) -> int:
        return self._worker.global_step

    @property
    def local_step(self) -> int:
        return self._worker.local_step

    def step(self) -> None:
        """Stands for both `optimizer.step()` and `zero_grad()`. No gradient counts as zeros."""
        grads = {
            name: param.new_zeros(param.shape) if param.grad is None else param.grad.to_dense()
            for name, param in self._params.items()
        }
        self._adopt(self._worker.step(grads))
        for param in self._params.values():
            param.grad = None

    def _adopt(self, pulled: dict[str, Any]) -> None:
        """The module then computes on the very memory that is received into."""
        for name, param in self._params.items():
            param.data = pulled[name]

    def close(self) -> None:
        self._worker.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self._worker.__exit__(kind, error, traceback)
