"""What the library needs of Python's threads: real ones, and work that no signal interrupts."""

import sys
import threading
from collections.abc import Callable

from rdma_transport._errors import ConfigError

# Each library's module, its query, and its names for what the network thread cannot do without.
_MONKEY_PATCHES = (
    ("gevent.monkey", "is_module_patched", ("threading", "socket", "select", "selectors", "queue")),
    ("eventlet.patcher", "is_monkey_patched", ("thread", "socket", "select")),
)


def refuse_green_threads() -> None:
    for name, query, parts in _MONKEY_PATCHES:
        is_patched = getattr(sys.modules.get(name), query, None)
        if is_patched and (patched := list(filter(is_patched, parts))):
            library = name.partition(".")[0]
            raise ConfigError(
                f"{library} has monkey-patched {', '.join(patched)}, but an endpoint needs real "
                "threads and sockets; make it in a process that is not patched, as with "
                "gunicorn's gthread workers or Celery's prefork pool"
            )


def run_shielded(work: Callable[[], object]) -> None:
    """Runs `work` off the main thread, where signal handlers run, and waits for it.

    If a handler raises, `work` still runs to its end, unless it had not been started.
    """
    errors: list[BaseException] = []

    def run() -> None:
        try:
            work()
        except BaseException as error:
            errors.append(error)

    if threading.current_thread() is not threading.main_thread():
        work()
        return
    thread = threading.Thread(target=run, name="rdma_transport shielded", daemon=True)
    try:
        thread.start()
    except RuntimeError as error:
        # Closing must work where no thread can start, as at exit in Python 3.12.
        if "new thread" not in str(error):
            raise
        run()
    else:
        thread.join()
    if errors:
        raise errors.pop()
