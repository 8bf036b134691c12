"""A run on this host: a fresh pair of processes for each link, and for each other library."""

import functools
import importlib.util
import os

from rdma_transport.bench import _gloo, _grpc, _links, _workloads
from rdma_transport.bench._errors import BenchError, UnavailableError
from rdma_transport.bench._job import Job
from rdma_transport.bench._options import Options
from rdma_transport.bench._ours import LINKS, Ours
from rdma_transport.bench._pair import run_pair
from rdma_transport.bench._report import Report

# The module to import, the package that has it, and how to connect.
_RIVALS = {"gRPC": ("grpc", "grpcio", _grpc.connect_grpc), "Gloo": ("torch", "torch", _gloo.Gloo)}


def run(options: Options, report: Report) -> None:
    rivals = _RIVALS if options.compare else {}
    missing = {
        name for name, (module, *_) in rivals.items() if not importlib.util.find_spec(module)
    }
    if rivals and missing == set(rivals):
        raise BenchError("--compare needs gRPC or Gloo; run 'pip install grpcio' or install torch")

    workloads = _workloads.plan(options.sizes)
    report.begin("two processes on this host", bool(os.environ.get("SOFTROCE_EMULATED")))
    for link in [options.transport] if options.transport else LINKS:
        job = Job(functools.partial(Ours.connect, link), workloads)
        if reason := _links.why_not(link) or _attempt(link, job, report):
            if options.transport:
                raise BenchError(f"{link} cannot be used: {reason}")
            report.leave_out(link, reason)
    if not report.results:
        raise BenchError("no link can be used")

    for name, (_, package, connect) in rivals.items():
        if name in missing:
            report.leave_out(name, f"{package} is not installed")
        elif reason := _attempt(name, Job(connect, workloads), report):
            report.leave_out(name, reason)


def _attempt(name: str, job: Job, report: Report) -> str | None:
    """Returns the reason if the contender turns out not to be available."""
    try:
        with report.section(name, job.workloads) as add:
            run_pair(job, add)
    except UnavailableError as error:
        return str(error)
    except BenchError as error:
        raise BenchError(f"over {name}, {error}") from None
    return None
