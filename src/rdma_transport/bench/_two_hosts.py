"""A run between two hosts: one process on each, and a fresh endpoint for each link."""

import contextlib
import os
import sys
from collections.abc import Iterator, Sequence

import rdma_transport as rt
from rdma_transport.bench import _control, _workloads
from rdma_transport.bench._control import Control
from rdma_transport.bench._errors import BenchError, UnavailableError
from rdma_transport.bench._measure import measure
from rdma_transport.bench._options import Options
from rdma_transport.bench._ours import LINKS, Ours, open_endpoint
from rdma_transport.bench._report import Report

_LINKING_TIME = 60


def lead(hosts: Sequence[str], options: Options, report: Report) -> None:
    links = [options.transport] if options.transport else list(LINKS)
    workloads = _workloads.plan(options.sizes)
    print(f"bench: waiting at {hosts[0]} for rank 1", file=sys.stderr, flush=True)
    with _control.meet(hosts[0], 0) as control:
        _agree(control, links, options.sizes)
        report.begin(f"between {' and '.join(hosts)}", bool(os.environ.get("SOFTROCE_EMULATED")))
        for link in links:
            try:
                with (
                    _linked(control, hosts, 0, link) as ours,
                    report.section(link, workloads) as add,
                ):
                    for result in measure(ours, workloads):
                        add(result)
            except UnavailableError as error:
                if options.transport:
                    raise BenchError(f"{link} cannot be used: {error}") from None
                report.leave_out(link, str(error))
    if not report.results:
        raise BenchError("no link can be used")


def follow(hosts: Sequence[str]) -> None:
    print(f"bench: calling rank 0 at {hosts[0]}, which prints the results", file=sys.stderr)
    with _control.meet(hosts[0], 1) as control:
        links, sizes = _agree(control, [], None)
        refusals = []
        for link in links:
            try:
                with _linked(control, hosts, 1, link) as ours:
                    for _ in measure(ours, _workloads.plan(sizes)):
                        pass
            except UnavailableError as error:
                refusals.append(f"{link} cannot be used: {error}")
    if len(refusals) == len(links):
        raise BenchError("; ".join(refusals))


def _agree(
    control: Control, links: list[str], sizes: list[int] | None
) -> tuple[list[str], list[int] | None]:
    """Returns the other rank's choices."""
    theirs = control.swap(version=rt.__version__, links=links, sizes=sizes)
    if theirs["version"] != rt.__version__:
        raise BenchError(f"this host has version {rt.__version__}, the other {theirs['version']}")
    return theirs["links"], theirs["sizes"]


@contextlib.contextmanager
def _at_both(control: Control, rank: int) -> Iterator[None]:
    """If the link is refused at either rank, both give it up."""
    mine = None
    try:
        yield
    except (rt.ConfigError, rt.TransferTimeoutError, rt.PeerLostError) as error:
        mine = f"at rank {rank}, {error}"
    theirs = control.swap(refusal=mine)["refusal"]
    if mine or theirs:
        raise UnavailableError(mine or theirs)


@contextlib.contextmanager
def _linked(control: Control, hosts: Sequence[str], rank: int, link: str) -> Iterator[Ours]:
    # Otherwise one rank could call the endpoint that the other had for the last link.
    control.swap(next=link)
    with contextlib.ExitStack() as stack:
        with _at_both(control, rank):
            endpoint = stack.enter_context(open_endpoint(hosts, rank, link))
        with _at_both(control, rank):
            rt.wait_all([endpoint.isend("hello", 0), endpoint.irecv("hello")], _LINKING_TIME)
        yield Ours(endpoint)
