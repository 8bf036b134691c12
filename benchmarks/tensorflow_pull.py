"""A TensorFlow worker pulls variables from a parameter server, by stock gRPC and by grpc+verbs.

    100MB      one variable
    resnet50   161 variables, 102 MB
    vgg16      32 variables, 553 MB
    memory     both tasks' resident memory over many pulls of three small variables

Each pull is one call of a tf.function. The tasks share this host, in a network namespace.
"""

import contextlib
import importlib
import math
import os
import statistics
from collections.abc import Mapping

from harness import command, namespaces, scores
from harness.scores import Ratio
from harness.tensorflow_tasks import Job, job, vgg16_shapes
from tqdm import tqdm

from rdma_transport.bench._errors import BenchError
from rdma_transport.bench._resnet import resnet50_shapes
from rdma_transport.bench._tables import format_table, format_time

MODELS = {"100MB": ((25_000_000,),), "resnet50": resnet50_shapes(), "vgg16": vgg16_shapes()}
TARGETS = {("shm", "100MB"): 4.0, ("shm", "resnet50"): 2.0}
# Under and over the size of one message.
SMALL_MODEL = ((16,), (1000,), (32_000,))
MARKS = 5


def received(tasks: Job) -> int:
    peers = tasks.worker.call("stats")["peers"]
    return sum(peer["bytes_received"] for peer in peers.values())


def time_pulls(link: str, tasks: Job, model: str, seconds: float) -> float:
    before = received(tasks)
    times = tasks.worker.call("time", 2, seconds)
    size = 4 * sum(map(math.prod, MODELS[model]))
    if link != "grpc" and received(tasks) - before < len(times) * size:
        raise BenchError(f"some of {model} did not come over {link}")
    return float(statistics.median(times))


def compare(jobs: Mapping[str, Job], model: str, repeats: int, seconds: float) -> list[Ratio]:
    """The contenders take turns, so that a slow spell of the machine falls on them all."""
    for tasks in jobs.values():
        tasks.worker.call("load", MODELS[model])
    times: dict[str, list[float]] = {link: [] for link in jobs}
    for link in tqdm([*jobs] * repeats, model, unit="turn", leave=False, disable=None):
        times[link].append(time_pulls(link, jobs[link], model, seconds))
    stock = times.pop("grpc")
    return [
        Ratio(
            link,
            model,
            format_time(statistics.median(ours)),
            "gRPC",
            format_time(statistics.median(stock)),
            [theirs / mine for mine, theirs in zip(ours, stock, strict=True)],
            TARGETS.get((link, model)),
        )
        for link, ours in times.items()
    ]


def watch_memory(link: str, steps: int) -> dict[str, list[int]]:
    """At the start, which is after a warm-up as long as one interval, and after each interval."""
    marks: dict[str, list[int]] = {"ps": [], "worker": []}
    with job(link) as tasks:
        tasks.worker.call("load", SMALL_MODEL)
        for _ in tqdm(range(MARKS + 1), f"memory, {link}", leave=False, disable=None):
            tasks.worker.call("time", -(-steps // MARKS), 0)
            marks["ps"].append(tasks.ps.call("memory"))
            marks["worker"].append(tasks.worker.call("memory"))
    return marks


def describe_memory(memory: Mapping[str, Mapping[str, list[int]]], steps: int) -> str:
    heading = ["MiB after step", *(f"{mark * steps // MARKS:,}" for mark in range(MARKS + 1))]
    rows = [
        [f"{link} {task}", *(f"{size / 2**20:.1f}" for size in sizes)]
        for link, marks in memory.items()
        for task, sizes in marks.items()
    ]
    return "\n" + format_table([heading, *rows])


def main() -> None:
    parser = command.make_parser(__doc__, "tensorflow_pull", seconds=0.5)
    command.add_selection(parser, "--rows", [*MODELS, "memory"])
    command.add_selection(parser, "--links", ["shm", "tcp"])
    parser.add_argument(
        "--steps", type=command.positive(int), default=10_000, help="for memory (default: 10000)"
    )
    options = parser.parse_args()
    command.prepare_output(options.json)
    namespaces.isolate()
    os.environ["NO_GCE_CHECK"] = "true"
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "1")
    # Once, here, for all the tasks that are forked.
    importlib.import_module("rdma_transport.tensorflow._servers").register()

    links = ["grpc", *options.links]
    ratios = []
    for model in (row for row in options.rows if row in MODELS):
        with contextlib.ExitStack() as running:
            jobs = {link: running.enter_context(job(link)) for link in links}
            ratios += compare(jobs, model, options.repeats, options.seconds)
    print(scores.describe_ratios(ratios))
    memory = {link: watch_memory(link, options.steps) for link in links if "memory" in options.rows}
    if memory:
        print(describe_memory(memory, options.steps))
    command.write_json(
        options.json,
        tensorflow=importlib.import_module("tensorflow").__version__,
        ratios=[ratio.as_json() for ratio in ratios],
        resident_bytes=memory,
    )


if __name__ == "__main__":
    command.run(main)
