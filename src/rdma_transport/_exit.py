"""Runs the library's hooks when the process ends, and tells them whether it is failing."""

import atexit
import logging
import os
import sys
import threading
import traceback
from collections.abc import Callable
from types import FrameType

from rdma_transport import _exit_status
from rdma_transport._errors import logger

# Their children end with os._exit, after multiprocessing's finalizers.
_FORKING_MODULES = {"multiprocessing.popen_fork", "multiprocessing.forkserver"}

# Each hook, and whether it runs after the others.
_hooks: dict[Callable[[], object], bool] = {}
# In a forked child of multiprocessing, the frame that calls the target and sets the exit code.
_bootstrap: FrameType | None = None
# Set when it is known better than the interpreter's own status tells.
_failed: bool | None = None


def register(hook: Callable[[], object], *, last: bool = False) -> None:
    """Has `hook` run once, after the program's threads and atexit handlers, newest first.

    A forked child starts with no hooks, so register one whenever making what it cleans up.
    """
    if not _hooks:
        _exit_status.watch()
        _watch_multiprocessing_child()
    _hooks[hook] = last


def is_failure(error: BaseException | None) -> bool:
    """Whether a program that ended with this would have a status other than 0."""
    if isinstance(error, SystemExit):
        return error.code % 256 != 0 if isinstance(error.code, int) else error.code is not None
    return not isinstance(error, GeneratorExit | None)


def failing() -> bool:
    """Whether the program has ended in failure, or its exit has been interrupted."""
    if _failed is not None:
        return _failed
    if final_exit := _exit_status.final_exit():
        return is_failure(final_exit)
    # The interpreter keeps an uncaught exception here. A console or pytest keeps a caught one.
    last = getattr(sys, "last_traceback", None)
    uncaught = last is not None and last.tb_frame.f_back is None and not hasattr(sys, "ps1")
    return uncaught and not threading.main_thread().is_alive()


def _run_hooks() -> None:
    global _failed
    while _hooks:
        hook = min(reversed(_hooks.copy()), key=_hooks.__getitem__)
        try:
            hook()
        except Exception:
            logger.exception("closing at exit failed")
        except BaseException:
            _failed = True
        del _hooks[hook]


class _AfterAtexitHandlers:
    """Acts when atexit releases it, which is after every handler, whenever that was registered."""

    called = False

    def __call__(self) -> None:
        self.called = True

    def __del__(self) -> None:
        # It is released uncalled if a handler first imported us, but also as a child starts.
        if self.called or not threading.main_thread().is_alive():
            _run_hooks()
            logging.shutdown()


def _watch_multiprocessing_child() -> None:
    global _bootstrap
    main = sys._current_frames().get(threading.main_thread().ident or 0)
    stack = [frame for frame, _ in traceback.walk_stack(main)] if main else []
    if not any(frame.f_globals.get("__name__") in _FORKING_MODULES for frame in stack):
        return
    from multiprocessing import process, util

    code = process.BaseProcess._bootstrap.__code__  # type: ignore[attr-defined]
    _bootstrap = next((frame for frame in stack if frame.f_code is code), None)
    if _bootstrap:
        util.Finalize(None, _end_multiprocessing_child, exitpriority=-1000)
    else:
        # The child is still importing its target, and will drop the finalizers made until then.
        util.register_after_fork(_watch_multiprocessing_child, lambda watch: watch())


def _end_multiprocessing_child() -> None:
    global _failed
    # Newer Pythons have handled the target's exception by now, and older ones have not.
    exit_code = _bootstrap and _bootstrap.f_locals.get("exitcode")
    _failed = bool(exit_code) or is_failure(sys.exception())
    try:
        if not _failed:
            # As at a program's exit, other threads finish first. Calling this twice is harmless.
            threading._shutdown()  # type: ignore[attr-defined]
    except BaseException:
        _failed = True
    _run_hooks()


atexit.register(_AfterAtexitHandlers())
# The hooks log what was not delivered, so the log files are closed after them.
atexit.unregister(logging.shutdown)
os.register_at_fork(after_in_child=_hooks.clear)
