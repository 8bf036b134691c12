"""A step of Keras's `fit` on two ranks, against a custom loop under MultiWorkerMirroredStrategy.

    small   4 variables, 0.4 MB
    deep    100 variables, 13 MB
    wide    6 variables, 101 MB

The models are dense networks, trained by SGD on batches of 32 for each rank. The ranks share this
host, in a network namespace.
"""

import contextlib
import importlib
import os
import statistics

import numpy as np
from harness import command, namespaces, scores
from harness.keras_jobs import STRATEGY, job
from harness.scores import Ratio
from tqdm import tqdm

from rdma_transport.bench._errors import BenchError
from rdma_transport.bench._tables import format_time

# The widths of the input and of each layer.
MODELS = {"small": (784, 128, 10), "deep": (256,) * 51, "wide": (1024, 4096, 4096, 1024)}
WARM_UP = 8


def compare(model: str, links: list[str], repeats: int, seconds: float) -> list[Ratio]:
    """The contenders take turns, so that a slow spell of the machine falls on them all."""
    with contextlib.ExitStack() as running:
        jobs = {it: running.enter_context(job(it, MODELS[model])) for it in (STRATEGY, *links)}
        steps = {
            name: max(WARM_UP, round(seconds / statistics.median(it.train(WARM_UP))))
            for name, it in jobs.items()
        }
        wanted = jobs[STRATEGY].biases
        for link in links:
            if not np.allclose(jobs[link].biases, wanted, 0, 1e-3 * np.abs(wanted).max()):
                raise BenchError(f"fit on {link} and the strategy learned different weights")
        times: dict[str, list[float]] = {name: [] for name in jobs}
        for name in tqdm([*jobs] * repeats, model, unit="turn", leave=False, disable=None):
            times[name].append(statistics.mean(jobs[name].train(steps[name])))
    stock = times.pop(STRATEGY)
    return [
        Ratio(
            link,
            model,
            format_time(statistics.median(ours)),
            "MultiWorkerMirroredStrategy",
            format_time(statistics.median(stock)),
            [theirs / mine for mine, theirs in zip(ours, stock, strict=True)],
            1.0,
        )
        for link, ours in times.items()
    ]


def main() -> None:
    parser = command.make_parser(__doc__, "keras_step", seconds=1.0)
    command.add_selection(parser, "--rows", MODELS)
    command.add_selection(parser, "--links", ["shm", "tcp"])
    options = parser.parse_args()
    command.prepare_output(options.json)
    namespaces.isolate()
    os.environ.update(NO_GCE_CHECK="true", KERAS_BACKEND="tensorflow")
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
    # Once, here, for all the ranks that are forked.
    importlib.import_module("rdma_transport.keras")

    ratios = [
        ratio
        for model in options.rows
        for ratio in compare(model, options.links, options.repeats, options.seconds)
    ]
    print(scores.describe_ratios(ratios))
    versions = {it: importlib.import_module(it).__version__ for it in ("tensorflow", "keras")}
    command.write_json(options.json, **versions, ratios=[ratio.as_json() for ratio in ratios])


if __name__ == "__main__":
    command.run(main)
