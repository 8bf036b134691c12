"""Runs the ends of paths that rank 0 gives to one member, each in a process of its own."""

import contextlib
import functools
import time
from typing import Any

import rdma_transport as rt
from rdma_transport.doctor._verify import rate
from rdma_transport.doctor._verify.checks import Checks
from rdma_transport.doctor._verify.children import Child, Outcome, Parent, supervise
from rdma_transport.doctor._verify.link import Control
from rdma_transport.doctor._verify.plan import Job


def _run_end(job: Job, seconds: float, parent: Parent) -> None:
    """Checks the path, and then waits for its turn to measure it."""
    deadline = time.monotonic() + seconds
    control: Control

    def check() -> dict[str, Any]:
        nonlocal control
        parent.begin("reaching the other end over tcp")
        # A wait that times out before the process is killed can say what it waited for.
        control = Control(job, 0.7 * seconds, parent)
        return Checks(control, parent).run(deadline)

    parent.attempt(check)
    parent.hear()
    parent.attempt(lambda: rate.measure(control, parent))
    # The other end may not have the last control message yet.
    parent.hear()


class Member:
    def __init__(self, scope: rt.Scope) -> None:
        self._scope = scope
        self._children: dict[tuple[int, bool], Child] = {}

    def close(self) -> None:
        for child in self._children.values():
            child.close()

    def obey(self, task: str, jobs: list[Job], seconds: float) -> list[Outcome]:
        return (self._check if task == "check" else self._measure)(jobs, seconds)

    def _check(self, jobs: list[Job], seconds: float) -> list[Outcome]:
        deadline = time.monotonic() + seconds
        children, leaders, followers = [], {}, {}
        for job in jobs:
            child = Child(functools.partial(_run_end, job, deadline - time.monotonic()))
            children.append(child)
            self._children[job["path"], job["leads"]] = child
            if job["leads"]:
                leaders[child] = job
            else:
                followers[child] = self._scope.irecv("address", job["peer"], step=job["path"])

        def pass_addresses_on() -> None:
            for child in [it for it in leaders if it.address or it.outcome]:
                job = leaders.pop(child)
                address = (child.address or "").encode()
                with contextlib.suppress(rt.TransportError):
                    self._scope.isend("address", address, job["peer"], step=job["path"])
            for child in [it for it in followers if followers[it].done()]:
                receive = followers.pop(child)
                child.tell("" if receive.exception() else receive.result().tobytes().decode())

        return supervise(children, deadline, pass_addresses_on)

    def _measure(self, jobs: list[Job], seconds: float) -> list[Outcome]:
        children = [self._children[job["path"], job["leads"]] for job in jobs]
        for child in children:
            child.outcome = None
            child.tell(None)
        return supervise(children, time.monotonic() + seconds)
