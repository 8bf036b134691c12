"""Forked processes for all work that touches hardware, so that a hang or a crash costs one path."""

import contextlib
import ctypes
import multiprocessing
import os
import signal
import tempfile
import time
from collections.abc import Callable, Collection
from multiprocessing.connection import Connection, wait
from typing import Any, Literal, NoReturn, TypedDict

import rdma_transport as rt
from rdma_transport.doctor._finding import warnings_as

_PR_SET_PDEATHSIG = 1
_LONGEST_TEXT = 600


class Absent(Exception):
    """The hardware does not have the path."""


class Failure(Exception):
    """A check has failed."""


class Outcome(TypedDict):
    # "abandoned" is a failure that the other end's may have caused.
    status: Literal["ok", "absent", "failed", "abandoned"]
    text: str
    facts: dict[str, Any]
    warnings: list[str]


def failed(text: str) -> Outcome:
    return Outcome(status="failed", text=text, facts={}, warnings=[])


class Parent:
    """A child's view of the doctor."""

    def __init__(self, pipe: Connection) -> None:
        self._pipe = pipe
        self.doing = "starting"

    def tell(self, kind: str, value: object) -> None:
        self._pipe.send((kind, value))

    def hear(self) -> Any:
        return self._pipe.recv()

    def begin(self, doing: str) -> None:
        """Names the work, for the report of a failure."""
        self.doing = doing
        self.tell("doing", doing)

    def freeze(self, seconds: float) -> None:
        """Has every thread of this process stopped for that long."""
        self.tell("freeze", seconds)
        self.hear()

    def attempt(self, work: Callable[[], dict[str, Any]]) -> None:
        """Reports the work's outcome, and ends the process unless it is good."""
        outcome = failed("")
        with warnings_as("log", "note") as logged:
            try:
                outcome["facts"], outcome["status"] = work(), "ok"
            except Absent as reason:
                outcome["status"], outcome["text"] = "absent", str(reason)
            except Exception as error:
                kind = "" if isinstance(error, Failure) else f"{type(error).__name__}: "
                outcome["text"] = f"while {self.doing}: {kind}{error}"[:_LONGEST_TEXT]
                if isinstance(error, rt.PeerLostError):
                    outcome["status"] = "abandoned"
        outcome["warnings"] = [it.summary for it in logged]
        self.tell("outcome", outcome)
        if outcome["status"] != "ok":
            os._exit(1)


class Child:
    """It is killed when the thread that made it ends."""

    def __init__(self, work: Callable[[Parent], None]) -> None:
        self.outcome: Outcome | None = None
        self.address: str | None = None
        self._doing = "starting"
        self._thaw_at: float | None = None
        self._output = tempfile.TemporaryFile()  # noqa: SIM115
        self.pipe, theirs = multiprocessing.Pipe()
        with theirs:
            self._pid = os.fork() or self._live(work, theirs)

    def _live(self, work: Callable[[Parent], None], pipe: Connection) -> NoReturn:
        try:
            ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
            for descriptor in (1, 2):
                os.dup2(self._output.fileno(), descriptor)
            work(Parent(pipe))
        finally:
            os._exit(1)

    def tell(self, value: object) -> None:
        # If it has died, the next read says so.
        with contextlib.suppress(OSError):
            self.pipe.send(value)

    def read(self) -> None:
        try:
            kind, value = self.pipe.recv()
        except (EOFError, OSError):
            code = os.waitstatus_to_exitcode(os.waitpid(self._pid, 0)[1])
            self._pid = 0
            how = signal.strsignal(-code) if code < 0 else f"exit status {code}"
            self.give_up(f"its process died ({how})")
            return
        if kind == "doing":
            self._doing = value
        elif kind == "address":
            self.address = value
        elif kind == "freeze":
            os.kill(self._pid, signal.SIGSTOP)
            self._thaw_at = time.monotonic() + value
        else:
            self.outcome = value

    def thaw_if_due(self) -> None:
        if self._thaw_at and time.monotonic() >= self._thaw_at:
            self._thaw_at = None
            os.kill(self._pid, signal.SIGCONT)
            self.tell(None)

    def give_up(self, why: str) -> Outcome:
        self._output.seek(0)
        said = self._output.read().decode(errors="replace").strip()[-_LONGEST_TEXT:]
        last_words = f"; it printed {said!r}" if said else ""
        self.outcome = failed(f"while {self._doing}: {why}{last_words}")
        self.close()
        return self.outcome

    def close(self) -> None:
        """Does not wait, since a process that is stuck in a driver may never end."""
        if self._pid:
            os.kill(self._pid, signal.SIGKILL)
        self._pid, self._thaw_at = 0, None
        self.pipe.close()
        self._output.close()


def supervise(
    children: Collection[Child], deadline: float, meanwhile: Callable[[], None] = lambda: None
) -> list[Outcome]:
    """Each child's next outcome. Those that have none by the deadline are killed."""
    while busy := {child.pipe: child for child in children if not child.outcome}:
        if time.monotonic() >= deadline:
            break
        ready = wait(list(busy), 0.01)
        for pipe, child in busy.items():
            child.thaw_if_due()
            if pipe in ready:
                child.read()
        meanwhile()
    why = "it hung, or needs a longer --timeout"
    return [child.outcome or child.give_up(why) for child in children]
