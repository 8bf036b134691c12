"""Other processes, forked from a server that has done the slow imports once."""

import multiprocessing
import os
import signal
import traceback
from pathlib import Path

from support.libfabric import VARIABLE
from support.patience import SLOWNESS, eventually

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["numpy", "pytest", "rdma_transport"])


def _run(function, pipe, arguments, provider):
    # The server's variables are those of the test that first needed it.
    os.environ.pop(VARIABLE, None)
    os.environ.update({VARIABLE: provider} if provider else {})
    try:
        pipe.send(("said", function(_Parent(pipe), *arguments)))
    except BaseException:
        pipe.send(("failed", traceback.format_exc()))


class _Talker:
    def say(self, value=None):
        self._pipe.send(("said", value))

    def hear(self, seconds=30):
        assert self._pipe.poll(seconds * SLOWNESS), "the other process said nothing"
        kind, value = self._pipe.recv()
        assert kind == "said", f"the other process failed:\n{value}"
        return value


class _Parent(_Talker):
    def __init__(self, pipe):
        self._pipe = pipe


class Remote(_Talker):
    """Runs `function(parent, *arguments)`, which must be at the top level of its module.

    Both ends have `say` and `hear`. What the function returns is the last thing that it says.
    """

    def __init__(self, function, *arguments):
        self._pipe, theirs = _context.Pipe()
        self.process = _context.Process(
            target=_run, args=(function, theirs, arguments, os.environ.get(VARIABLE))
        )
        self.process.start()
        theirs.close()

    def freeze(self):
        os.kill(self.process.pid, signal.SIGSTOP)
        threads = Path(f"/proc/{self.process.pid}/task")
        eventually(lambda: all("\tT (" in (it / "status").read_text() for it in threads.iterdir()))

    def thaw(self):
        os.kill(self.process.pid, signal.SIGCONT)

    def kill(self):
        self.process.kill()
        self.process.join()

    def close(self):
        self.kill()
        self._pipe.close()
