"""The parameter server against one over gRPC with the same optimizer code, and its memory.

A step is a push, an update and a pull in sync mode, with no computing between steps. The two take
turns in the same processes, and must end with the same weights. It needs grpcio.
"""

import argparse
import importlib.util
import itertools
import statistics
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any

from harness import command, namespaces
from harness.ps_jobs import MODELS, OPTIMIZERS, Job, measure_memory, measure_speed

from rdma_transport.bench._errors import BenchError

TARGETS = {"shm": 3, "tcp": 2}
MOST_EXTRA_COPIES = 2


def _parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    command.add_selection(parser, "--measure", ["speed", "memory"])
    command.add_selection(parser, "--models", MODELS)
    command.add_selection(parser, "--optimizers", OPTIMIZERS)
    command.add_selection(parser, "--links", TARGETS)
    for name, default, meaning in [
        ("--servers", 2, "processes"),
        ("--workers", 2, "processes, for speed; memory is measured with 2 and 8"),
        ("--repeats", 5, "turns for each contender"),
        ("--steps", 2, "steps in a turn"),
    ]:
        text = f"{meaning} (default: {default})"
        parser.add_argument(name, type=command.positive(int), default=default, help=text)
    parser.add_argument(
        "--json",
        type=Path,
        default=command.RESULTS / "ps.json",
        metavar="FILE",
        help="where the results go (default: build/benchmarks/ps.json)",
    )
    return parser.parse_args()


def _jobs(options: argparse.Namespace, *workers: int) -> Iterator[Job]:
    choices = options.models, options.optimizers, options.links, [options.servers], workers
    return itertools.starmap(Job, itertools.product(*choices))


def _title(job: Job) -> str:
    return f"{job.model:9} {job.optimizer:4} {job.link} {job.workers} workers:"


def _verdict(met: bool) -> str:
    return "met" if met else "MISSED"


def _speed(options: argparse.Namespace) -> Iterator[dict[str, Any]]:
    print("A step: medians, and the least and greatest ratio of a turn")
    for job in _jobs(options, options.workers):
        turns = measure_speed(job, options.repeats, options.steps)
        ours, theirs = (statistics.median(turn[it] for turn in turns) for it in ("ours", "gRPC"))
        ratios = [turn["gRPC"] / turn["ours"] for turn in turns]
        ratio, target = statistics.median(ratios), TARGETS[job.link]
        print(
            f"  {_title(job)} {ours * 1e3:5.0f} ms, gRPC {theirs * 1e3:5.0f} ms, {ratio:.2f}x "
            f"({min(ratios):.2f} to {max(ratios):.2f}); {target}x {_verdict(ratio >= target)}",
            flush=True,
        )
        yield {**asdict(job), "seconds": turns}


def _memory(options: argparse.Namespace) -> Iterator[dict[str, Any]]:
    print("A server's peak memory, and the copies of its share beyond parameters and state")
    for job in _jobs(options, 2, 8):
        peak, share = measure_memory(job), job.size / job.servers
        extra = peak / share - 1 - job.slots
        print(
            f"  {_title(job)} {peak / 1e6:5.0f} MB for a share of {share / 1e6:.0f} MB, "
            f"{extra:.2f} more; at most {MOST_EXTRA_COPIES} {_verdict(extra <= MOST_EXTRA_COPIES)}",
            flush=True,
        )
        yield {**asdict(job), "peak_bytes": peak, "share_bytes": share}


def main() -> None:
    options = _parse()
    if "speed" in options.measure and not importlib.util.find_spec("grpc"):
        raise BenchError("measuring speed needs gRPC: pip install grpcio")
    command.prepare_output(options.json)
    namespaces.isolate()
    measures = {"speed": _speed, "memory": _memory}
    command.write_json(options.json, **{it: list(measures[it](options)) for it in options.measure})


if __name__ == "__main__":
    command.run(main)
