"""What the benchmarks' command lines have in common."""

import argparse
import json
import os
import platform
import re
import signal
import sys
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NoReturn

import numpy as np

import rdma_transport as rt
from harness.peers import DEFAULT_FOLDER
from rdma_transport.bench._errors import BenchError

RESULTS = DEFAULT_FOLDER.parent / "benchmarks"


def some_of(choices: Iterable[str]) -> Callable[[str], list[str]]:
    known = list(choices)

    def read(text: str) -> list[str]:
        chosen = {part.strip().lower() for part in text.split(",")}
        if unknown := chosen - {choice.lower() for choice in known}:
            raise argparse.ArgumentTypeError(f"{min(unknown)!r} is not one of {', '.join(known)}")
        return [choice for choice in known if choice.lower() in chosen]

    return read


def positive(kind: type[int] | type[float]) -> Callable[[str], float]:
    def number(text: str) -> float:
        if not 0 < kind(text) < float("inf"):
            raise argparse.ArgumentTypeError(f"{text} is not a number above 0")
        return kind(text)

    return number


def add_selection(parser: argparse.ArgumentParser, name: str, choices: Iterable[str]) -> None:
    known = list(choices)
    help = f"any of {','.join(known)} (default: all)"
    parser.add_argument(name, type=some_of(known), default=known, metavar="A,B", help=help)


def make_parser(description: str | None, name: str, seconds: float) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "--repeats", type=positive(int), default=3, help="turns for each contender (default: 3)"
    )
    parser.add_argument(
        "--seconds",
        type=positive(float),
        default=seconds,
        help=f"time to measure one row in one turn (default: {seconds})",
    )
    parser.add_argument(
        "--json",
        type=Path,
        default=RESULTS / f"{name}.json",
        metavar="FILE",
        help=f"where the results go (default: build/benchmarks/{name}.json)",
    )
    return parser


def add_peers(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--peers",
        type=lambda text: Path(text).resolve(),
        default=DEFAULT_FOLDER,
        metavar="FOLDER",
        help="where to install the libraries that are missing (default: build/peers)",
    )


def prepare_output(path: Path) -> None:
    """Fails now, and not after the whole run."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
        raise BenchError(f"cannot write to {path}")


def machine() -> dict[str, Any]:
    model = re.search(r"^model name\s*: (.*)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    return {
        "processor": model[1] if model else platform.machine(),
        "cores": len(os.sched_getaffinity(0)),
        "kernel": platform.release(),
        "python": platform.python_version(),
        "numpy": np.__version__,
        "rdma_transport": rt.__version__,
    }


def write_json(path: Path, **report: object) -> None:
    path.write_text(json.dumps({"machine": machine(), **report}, indent=1) + "\n")


def run(main: Callable[[], None]) -> NoReturn:
    """A missed target is a result, and no failure."""
    try:
        main()
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
    except (BenchError, rt.TransportError, OSError) as error:
        sys.exit(f"{Path(sys.argv[0]).name}: {error}")
    sys.exit(0)
