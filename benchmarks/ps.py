"""The parameter server's speed beside its rivals', and its memory.

speed       A dense step in sync mode, with no computing between steps, against a server over gRPC
            with the same optimizer code. The two take turns in the same processes, and must end
            with the same weights. It needs grpcio.
embeddings  A step of one embedding, against Gloo's DDP and TensorFlow's ParameterServerStrategy.
            It needs torch and TensorFlow.
"""

import argparse
import importlib.util
import itertools
import statistics
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any

from harness import command, namespaces, ps_embeddings
from harness.ps_jobs import MODELS, OPTIMIZERS, Job, measure_memory, measure_speed

from rdma_transport.bench._errors import BenchError

TARGETS = {"shm": 6, "tcp": 2.5}
TABLE_ROWS = 2_000_000
RIVALS_TARGET = 3
MOST_AT_TEN_TIMES_THE_ROWS = 1.3
MOST_EXTRA_COPIES = 2


def _parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    command.add_selection(parser, "--measure", ["speed", "memory", "embeddings"])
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


def _embeddings(options: argparse.Namespace) -> Iterator[dict[str, Any]]:
    print(
        f"A step of {ps_embeddings.BATCH} ids for each worker, and a worker's peak memory: medians"
    )
    ours = [("Table", TABLE_ROWS), ("Table", 10 * TABLE_ROWS), ("nn.Embedding", TABLE_ROWS)]
    cases = [(*it, link) for link in options.links for it in ours]
    cases += [(rival, TABLE_ROWS, "tcp") for rival in ("Gloo", "TensorFlow")]
    jobs = [ps_embeddings.Job(*it, options.servers, options.workers) for it in cases]
    turns = [list(map(ps_embeddings.measure, jobs)) for _ in range(options.repeats)]
    seconds = {}
    for case, job, measured in zip(cases, jobs, zip(*turns, strict=True), strict=True):
        seconds[case], resident = map(statistics.median, zip(*measured, strict=True))
        least, most = min(measured)[0] * 1e3, max(measured)[0] * 1e3
        print(
            f"  {job.contender:12} {job.rows:10,} rows, {job.link}: {seconds[case] * 1e3:5.2f} ms "
            f"({least:.2f} to {most:.2f}){f', {resident / 1e6:.0f} MB' if resident else ''}"
        )
        yield {**asdict(job), "seconds_and_bytes": measured}
    for link in options.links:
        table = seconds["Table", TABLE_ROWS, link]
        for rival in ("Gloo", "TensorFlow"):
            ratio = seconds[rival, TABLE_ROWS, "tcp"] / table
            verdict = _verdict(ratio >= RIVALS_TARGET)
            print(f"  {link}: {ratio:.2f}x {rival}; {RIVALS_TARGET}x {verdict}")
        growth, most = seconds["Table", 10 * TABLE_ROWS, link] / table, MOST_AT_TEN_TIMES_THE_ROWS
        verdict = _verdict(growth <= most)
        print(f"  {link}: {growth:.2f} at ten times the rows; at most {most} {verdict}")


def main() -> None:
    options = _parse()
    if "speed" in options.measure and not importlib.util.find_spec("grpc"):
        raise BenchError("measuring speed needs gRPC: pip install grpcio")
    command.prepare_output(options.json)
    namespaces.isolate()
    measures = {"speed": _speed, "memory": _memory, "embeddings": _embeddings}
    command.write_json(options.json, **{it: list(measures[it](options)) for it in options.measure})


if __name__ == "__main__":
    command.run(main)
