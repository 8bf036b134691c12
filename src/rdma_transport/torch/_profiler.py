"""Events such as `rdma:all_reduce` in torch's profiler, from a call until its work has ended."""

import threading
from collections.abc import Callable
from typing import Any

import torch

from rdma_transport.torch._work import Work

is_profiling: Callable[[], bool] = torch.autograd._profiler_enabled


def _ender(event: Any) -> Callable[[], None]:
    """What ends the event from any thread, at its first call."""
    ended, lock = torch.futures.Future(), threading.Lock()
    # This carries the profiler's thread-local state along.
    torch.ops.profiler._call_end_callbacks_on_jit_fut._RecordFunction(event, ended)

    def end() -> None:
        with lock:
            if not ended.done():
                ended.set_result(None)

    return end


def record(name: str, inputs: list[Any], start: Callable[..., Work], *arguments: Any) -> Work:
    """Runs `start(*arguments)` in an event that has the shapes of `inputs`."""
    event = torch.autograd._record_function_with_args_enter(f"rdma:{name}", *inputs)
    pending = False
    try:
        work = start(*arguments)
        if not work.is_completed():
            end = _ender(event)
            pending = True
            work.when_done(end)
        return work
    finally:
        if not pending:
            torch.autograd._record_function_with_args_exit(event)
