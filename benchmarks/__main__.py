"""Measures the figures of docs/performance.md, and prints its tables.

Everything runs in a network namespace that has only loopback. Anything else that runs on the
machine meanwhile ruins the figures. `make benchmarks` installs the peers and runs this.
"""

import argparse
import importlib
import json
import math
import re
import signal
import sys
import time
import traceback
from pathlib import Path
from types import ModuleType

from benchmarks import machine, namespaces, plot, tables
from benchmarks.launch import CHECKOUT
from benchmarks.turns import Contest, Runs
from rdma_transport.bench import BenchError

SUITES = (
    *("transfers", "idioms", "veth", "ofi", "collectives", "torch", "tensorflow", "keras"),
    *("serving", "ps", "embeddings", "cards", "memory"),
)


def _suite(name: str) -> ModuleType:
    return importlib.import_module(f"benchmarks.suites.{name}")


def _parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("suites", nargs="*", metavar="SUITE", help=f"any of {', '.join(SUITES)} (default: all)")
    add("--repeats", type=int, help="turns for each contender (default: the suite's)")
    add("--seconds", type=float, help="about how long one turn lasts (default: the suite's)")
    add("--contenders", default="", metavar="REGEX", help="run only these, such as 'shm'")
    add("--rows", default="", metavar="REGEX", help="measure only these, such as '8 B'")
    results = CHECKOUT / "build/benchmarks"
    add("--results", type=Path, default=results, metavar="FOLDER", help="default: build/benchmarks")
    add("--saved", action="store_true", help="measure nothing, and report the saved results")
    add("--update-docs", action="store_true", help="put the saved tables and the plot in docs/")
    options = parser.parse_args()
    options.suites = list(dict.fromkeys(it.strip().lower() for it in options.suites)) or SUITES
    if unknown := [name for name in options.suites if name not in SUITES]:
        parser.error(f"{unknown[0]!r} is not one of {', '.join(SUITES)}")
    if any(it is not None and not 0 < it < math.inf for it in (options.repeats, options.seconds)):
        parser.error("--repeats and --seconds must be numbers above 0")
    for pattern in (options.contenders, options.rows):
        try:
            re.compile(pattern)
        except re.error as error:
            parser.error(f"{pattern!r} is not a regular expression: {error}")
    return options


def _measure(name: str, options: argparse.Namespace) -> Contest:
    """Saves whatever was measured. A failure is reported, and ends only this suite."""
    suite, started = _suite(name), time.monotonic()
    repeats, seconds = options.repeats or suite.REPEATS, options.seconds or suite.SECONDS
    contest = Contest(repeats, seconds, options.contenders, options.rows)
    try:
        suite.measure(contest)
    except Exception as error:
        contest.fail(name, str(error) if isinstance(error, BenchError) else traceback.format_exc())
        # A check between the contenders may have failed, so none of the figures counts.
        contest.runs.clear()
    if contest.runs:
        saved = {"machine": machine.describe(), "seconds": seconds, "runs": contest.runs}
        (options.results / f"{name}.json").write_text(json.dumps(saved, indent=1) + "\n")
    elif not contest.failed:
        contest.fail(name, "it has none of those contenders and rows")
    print(f"{name} took {time.monotonic() - started:.0f} s", file=sys.stderr, flush=True)
    return contest


def _load(folder: Path) -> dict[str, Runs]:
    files = {name: folder / f"{name}.json" for name in SUITES}
    return {name: json.loads(it.read_text())["runs"] for name, it in files.items() if it.exists()}


def _tables(results: dict[str, Runs]) -> list[tables.Table]:
    return tables.merge(it for name, runs in results.items() for it in _suite(name).tables(runs))


def main() -> None:
    options = _parse()
    options.results.mkdir(parents=True, exist_ok=True)
    failed = []
    if options.saved:
        results = {
            name: it for name, it in _load(options.results).items() if name in options.suites
        }
        if not results:
            raise BenchError(f"{options.results} has no results of those suites")
    else:
        namespaces.isolate()
        contests = {name: _measure(name, options) for name in options.suites}
        results = {name: contest.runs for name, contest in contests.items() if contest.runs}
        failed = [it for contest in contests.values() for it in contest.failed]
    print("\n\n".join(map(tables.markdown, _tables(results))), flush=True)
    if options.update_docs:
        everything = _load(options.results)
        tables.update_page(CHECKOUT / "docs/performance.md", _tables(everything))
        if "transfers" in everything:
            plot.draw(everything["transfers"], CHECKOUT / "docs/compare.png")
    if failed:
        raise BenchError(f"these failed, for the reasons above: {', '.join(failed)}")


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        main()
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
    except (BenchError, OSError) as error:
        sys.exit(f"benchmarks: {error}")
