"""Keeps torch.compile out of the backend's methods, as it is out of those of a backend in C++."""

import inspect
from typing import TypeVar

import torch

_Class = TypeVar("_Class", bound=type)

_frames = torch._C._dynamo.eval_frame
# For the frame itself, and for all that it calls.
_SKIP = _frames._FrameExecStrategy(_frames._FrameAction.SKIP, _frames._FrameAction.SKIP)


def untraced(cls: _Class) -> _Class:
    """Marks the methods' code. `torch.compiler.disable` would import Dynamo and slow every call."""
    for method in vars(cls).values():
        if inspect.isfunction(method):
            _frames.set_code_exec_strategy(method.__code__, _SKIP)
            # Stops Dynamo from inlining it into a caller that is being compiled.
            vars(method)["_torchdynamo_disable"] = True
    return cls
