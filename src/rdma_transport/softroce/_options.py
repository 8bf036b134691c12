"""The command line."""

import argparse
import functools
import math
import re
from dataclasses import dataclass
from pathlib import Path

# The smallest round figure that carries RoCE's largest payload, 4096 bytes, and its headers.
DEFAULT_MTU = 4200
_MTU_RANGE = range(576, 9216 + 1)
_LEAST_MEMORY_MIB = 256
_MOST_CPUS = 64
_MOST_NICS = 8
VARIABLE_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")


@dataclass(frozen=True)
class Options:
    command: list[str]
    hosts: int
    nics: int
    needs_guest: bool
    mtus: list[int]  # One for each host.
    memory_mib: int
    cpus: int | None
    avx: bool
    timeout: float
    out: Path | None
    environment: dict[str, str]
    load_on: str | None
    check: bool


def parse(argv: list[str] | None) -> Options:
    """Parse the arguments. As usual with argparse, bad ones raise `SystemExit`."""
    parser = _make_parser()
    given = parser.parse_args(argv)
    command = given.command[1:] if given.command[:1] == ["--"] else given.command
    if not command and not given.check:
        parser.error("no command given; put it after --")

    mtus = given.mtu or [DEFAULT_MTU]
    if len(mtus) not in (1, given.hosts):
        parser.error(f"--mtu has {len(mtus)} values, but --hosts is {given.hosts}")
    needs_guest = given.guest or given.hosts > 1 or given.mtu is not None or given.nics is not None
    if needs_guest and given.load_on is not None:
        parser.error(
            "--load-on runs on this host, but --guest, --hosts 2, --nics and --mtu need guests"
        )
    if given.out is not None and given.out.exists() and not given.out.is_dir():
        parser.error(f"--out {given.out} is not a folder")

    return Options(
        command=command,
        hosts=given.hosts,
        nics=given.nics or 1,
        needs_guest=needs_guest,
        mtus=mtus if len(mtus) == given.hosts else mtus * given.hosts,
        memory_mib=given.memory,
        cpus=given.cpus,
        avx=given.avx,
        timeout=given.timeout,
        out=given.out,
        environment=dict(given.env),
        load_on=given.load_on,
        check=given.check,
    )


def _make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m rdma_transport.softroce",
        usage="%(prog)s [OPTION ...] -- COMMAND [ARGUMENT ...]",
        description="Run a command against real verbs: on this host's RDMA device if one is "
        "active, and otherwise in a QEMU guest with soft-RoCE.",
        epilog="The exit status is the command's, or 125 if the run could not be set up, "
        "a guest died or time ran out.",
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("command", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
    add(
        "--hosts",
        type=int,
        choices=(1, 2),
        default=1,
        help="with 2, run the command in each of two guests joined by a cable (default: 1)",
    )
    add(
        "--nics",
        type=functools.partial(_count, most=_MOST_NICS),
        metavar="COUNT",
        help=f"network cards of each guest, at most {_MOST_NICS}, each with its own cable and "
        "subnet; implies --guest (default: 1)",
    )
    add("--guest", action="store_true", help="use a guest even if this host has a device")
    add(
        "--mtu",
        type=_mtus,
        metavar="BYTES[,BYTES]",
        help=f"Ethernet MTU, for all guests or for each; implies --guest (default: {DEFAULT_MTU})",
    )
    add(
        "--memory",
        type=_mebibytes,
        default="2G",
        metavar="SIZE",
        help="memory of each guest, such as 512M (default: %(default)s)",
    )
    add(
        "--cpus",
        type=functools.partial(_count, most=_MOST_CPUS),
        metavar="COUNT",
        help="processors of each guest (default: an even share of this host's, at most 4)",
    )
    add("--avx", action="store_true", help="give an emulated x86-64 processor AVX, for TensorFlow")
    add(
        "--timeout",
        type=_seconds,
        default=1800.0,
        metavar="SECONDS",
        help="limit on the boot and the command together (default: %(default)g)",
    )
    add(
        "--out",
        type=Path,
        metavar="DIR",
        help="folder that the command may write to as $SOFTROCE_OUT (default: a temporary one)",
    )
    add(
        "--env",
        type=_variable,
        action="append",
        default=[],
        metavar="NAME=VALUE",
        help="set a variable for the command; may be repeated",
    )
    add(
        "--load-on",
        type=_interface,
        metavar="NETDEV",
        help="load soft-RoCE into this host's kernel on NETDEV, and undo that afterwards",
    )
    add("--check", action="store_true", help="run nothing; say whether a run is possible here")
    return parser


def _mtus(text: str) -> list[int]:
    values = text.split(",")
    if not all(value.isdecimal() and int(value) in _MTU_RANGE for value in values):
        raise argparse.ArgumentTypeError(
            f"{text!r} is not one or two numbers from {_MTU_RANGE[0]} to {_MTU_RANGE[-1]}"
        )
    return [int(value) for value in values]


def _mebibytes(text: str) -> int:
    match = re.fullmatch(r"(\d+)([MG])", text.upper())
    if match is None:
        raise argparse.ArgumentTypeError(f"{text!r} is not a size such as 512M or 2G")
    size = int(match[1]) * (1024 if match[2] == "G" else 1)
    if size < _LEAST_MEMORY_MIB:
        raise argparse.ArgumentTypeError(f"a guest needs at least {_LEAST_MEMORY_MIB}M")
    return size


def _count(text: str, most: int) -> int:
    if not text.isdecimal() or not 1 <= int(text) <= most:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number from 1 to {most}")
    return int(text)


def _seconds(text: str) -> float:
    try:
        seconds = float(text)
    except ValueError:
        seconds = math.nan
    if not 0 < seconds < math.inf:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive number of seconds")
    return seconds


def _variable(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not equals or not VARIABLE_NAME.fullmatch(name):
        raise argparse.ArgumentTypeError(f"{text!r} is not of the form NAME=VALUE")
    return name, value


def _interface(text: str) -> str:
    if not re.fullmatch(r"\w[^/\s]{0,14}", text):
        raise argparse.ArgumentTypeError(f"{text!r} is not the name of a network interface")
    return text
