"""Decides where to run, and turns the outcome into an exit status."""

import os
import signal
import sys

import rdma_transport as rt
from rdma_transport.bench import _cuda, _one_host, _options, _two_hosts
from rdma_transport.bench._errors import BenchError
from rdma_transport.bench._report import Report


def main(argv: list[str] | None = None) -> int:
    """Runs the benchmark with `argv` (by default the process's arguments); returns its status."""
    try:
        options = _options.parse(argv)
    except SystemExit as request:
        return int(request.code or 0)

    try:
        _run(options)
    except KeyboardInterrupt:
        return _fail("interrupted", 128 + signal.SIGINT)
    except BrokenPipeError:
        # Otherwise the interpreter complains when it flushes the stream at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    except rt.PeerLostError as error:
        return _fail(f"the other rank is gone: {error}")
    except (BenchError, rt.TransportError, OSError, MemoryError) as error:
        return _fail(str(error))
    return 0


def _run(options: _options.Options) -> None:
    if options.hosts and options.rank == 1:
        _two_hosts.follow(options.hosts)
        return
    report = Report(options.json)
    if options.hosts:
        _two_hosts.lead(options.hosts, options, report)
    elif options.device == "cuda":
        _cuda.run(options, report)
    else:
        _one_host.run(options, report)
    report.finish()


def _fail(message: str, status: int = 1) -> int:
    print(f"bench: {message}", file=sys.stderr)
    return status
