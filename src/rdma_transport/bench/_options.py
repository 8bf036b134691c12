"""The command line."""

import argparse
import os
from dataclasses import dataclass
from pathlib import Path

from rdma_transport._addresses import parse_address
from rdma_transport._errors import ConfigError
from rdma_transport.bench._ours import LINKS
from rdma_transport.bench._sizes import format_size, parse_sizes
from rdma_transport.bench._workloads import DEFAULT_SIZES

_DESCRIPTION = """\
Measures latency, streaming bandwidth and a round trip of ResNet-50's parameters between two
processes, over every link that they can use, and checks what arrives. It starts both processes on
this host, unless --hosts is given."""


@dataclass(frozen=True)
class Options:
    sizes: list[int] | None
    transport: str | None
    compare: bool
    json: str | None
    hosts: list[str] | None
    rank: int | None
    device: str = "cpu"
    check: bool = False


def _sizes(text: str) -> list[int]:
    try:
        sizes = parse_sizes(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None
    # Otherwise the kernel would find out, and end whichever process it chose.
    if 3 * sizes[-1] > os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"):
        raise argparse.ArgumentTypeError(
            f"this host has no memory for three tensors of {format_size(sizes[-1])}"
        )
    return sizes


def _hosts(text: str) -> list[str]:
    try:
        hosts = [str(parse_address(host, "each")) for host in text.split(",")]
    except ConfigError as error:
        raise argparse.ArgumentTypeError(str(error)) from None
    if len(hosts) != 2 or hosts[0] == hosts[1]:
        raise argparse.ArgumentTypeError(f"{text!r} is not two addresses, such as a:5000,b:5000")
    return hosts


def _output_file(text: str) -> str:
    """Refuses now what would otherwise fail after the whole run."""
    path = Path(text)
    writable = os.access(path, os.W_OK) if path.exists() else os.access(path.parent, os.W_OK)
    if text != "-" and (path.is_dir() or not path.parent.is_dir() or not writable):
        raise argparse.ArgumentTypeError(f"cannot write to {text!r}")
    return text


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m rdma_transport.bench", description=_DESCRIPTION, allow_abbrev=False
    )
    default_sizes = ",".join(format_size(size).replace(" ", "") for size in DEFAULT_SIZES)
    parser.add_argument(
        "--sizes",
        type=_sizes,
        metavar="SIZE,...",
        help="measure only tensors of these sizes, such as 8,4KiB,1M "
        f"(default: {default_sizes}, and ResNet-50)",
    )
    parser.add_argument("--transport", choices=LINKS, help="measure only this link")
    parser.add_argument(
        "--device",
        choices=("cpu", "cuda"),
        default="cpu",
        help="with cuda, measure each path for tensors on a GPU, beside its limit",
    )
    parser.add_argument(
        "--check",
        action="store_true",
        help="with --device cuda, fail unless staging and IPC reach 0.8 of their limits",
    )
    parser.add_argument(
        "--compare",
        action="store_true",
        help="also measure gRPC and Gloo, if grpcio and torch are installed (on one host only)",
    )
    parser.add_argument(
        "--json",
        type=_output_file,
        metavar="FILE",
        help="also write the results there; with -, to standard output, and the tables to "
        "standard error",
    )
    hosts = parser.add_argument_group(
        "between two hosts", "Run it on both. Rank 0's options decide, and it has the results."
    )
    hosts.add_argument(
        "--hosts", type=_hosts, metavar="A:PORT,B:PORT", help="where ranks 0 and 1 listen"
    )
    hosts.add_argument("--rank", type=int, choices=(0, 1), help="which of the two this is")
    return parser


def parse(argv: list[str] | None) -> Options:
    parser = _parser()
    options = Options(**vars(parser.parse_args(argv)))
    if (options.hosts is None) != (options.rank is None):
        parser.error("--hosts and --rank go together")
    if options.hosts and options.compare:
        parser.error("--compare runs on one host only, so it cannot go with --hosts")
    if options.device == "cuda" and (options.hosts or options.compare):
        parser.error("--device cuda cannot go with --hosts or --compare")
    if options.check and options.device != "cuda":
        parser.error("--check needs --device cuda")
    return options
