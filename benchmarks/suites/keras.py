"""A step of Keras's `fit` on two ranks, against a custom loop under MultiWorkerMirroredStrategy."""

import functools
import json
import os
from collections.abc import Callable, Sequence
from time import perf_counter
from typing import Any

import numpy as np

import rdma_transport as rt
from benchmarks.launch import Job
from benchmarks.member import Member
from benchmarks.suites.tensorflow import VARIABLES
from benchmarks.tables import Row, Table, versus
from benchmarks.turns import LINKS, OURS, Contest, Runs
from rdma_transport.bench import BenchError

REPEATS, SECONDS = 5, 0.5

_RANKS, _BATCH = 2, 32
# The widths of the input and of each layer, and about how many steps take a second.
_MODELS = {
    "4 variables, 0.4 MB": ((784, 128, 10), 200),
    "100 variables, 13 MB": ((256,) * 51, 16),
    "6 variables, 101 MB": ((1024, 4096, 4096, 1024), 4),
}
_LEARNED = ", norm of the first biases"

# A model, and a function that trains it for so many steps and returns when each began.
Trainer = tuple[Any, Callable[[int], list[float]]]


def _model(widths: Sequence[int]) -> tuple[Any, Any]:
    import keras

    keras.utils.set_random_seed(0)
    layers = [keras.layers.Dense(width, "tanh") for width in widths[1:]]
    return keras.Sequential([keras.Input(widths[:1]), *layers]), keras.optimizers.SGD(0.01)


def _batches(widths: Sequence[int], rank: int) -> Any:
    import tensorflow as tf

    random = np.random.default_rng(rank)
    batch = [random.normal(size=(_BATCH, widths[end])).astype(np.float32) for end in (0, -1)]
    return tf.data.Dataset.from_tensors(tuple(batch)).repeat()


def _by_fit(rank: int, widths: Sequence[int]) -> Trainer:
    import keras

    import rdma_transport.keras as rtk

    model, optimizer = _model(widths)
    model.compile(rtk.DistributedOptimizer(optimizer), "mse")
    batches, synchronize = _batches(widths, rank), rtk.Synchronize()

    def train(steps: int) -> list[float]:
        starts: list[float] = []
        clock = keras.callbacks.LambdaCallback(
            on_train_batch_begin=lambda batch, logs: starts.append(perf_counter())
        )
        options = {"callbacks": [synchronize, clock], "verbose": 0, "shuffle": False}
        model.fit(batches, steps_per_epoch=steps, **options)
        return starts

    return model, train


def _by_strategy(strategy: Any, widths: Sequence[int]) -> Trainer:
    """Keras's optimizer sums the replicas' gradients itself, in one packed all-reduce."""
    import tensorflow as tf

    with strategy.scope():
        model, optimizer = _model(widths)
        optimizer.build(model.trainable_weights)

    def replica_step(inputs: Any, targets: Any) -> Any:
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.square(model(inputs, training=True) - targets)) / _RANKS
        optimizer.apply(tape.gradient(loss, model.trainable_weights), model.trainable_weights)
        return loss

    batches = iter(
        strategy.distribute_datasets_from_function(
            lambda it: _batches(widths, it.input_pipeline_id)
        )
    )
    step = tf.function(lambda it: strategy.run(replica_step, next(it)), autograph=False)

    def train(steps: int) -> list[float]:
        starts = []
        for _ in range(steps):
            starts.append(perf_counter())
            step(batches)
        return starts

    return model, train


def _rank(link: str | None, member: Member) -> None:
    """With no link, it is the strategy."""
    import tensorflow as tf

    task = {"type": "worker", "index": member.rank}
    os.environ["TF_CONFIG"] = json.dumps({"cluster": {"worker": member.addresses}, "task": task})
    if link:
        make = functools.partial(_by_fit, rt.init(transport=link).rank)
    else:
        make = functools.partial(_by_strategy, tf.distribute.MultiWorkerMirroredStrategy())
    trainer = functools.cache(make)

    def turn(row: str) -> float:
        widths, rate = _MODELS[row.removesuffix(_LEARNED)]
        model, train = trainer(widths)
        if row.endswith(_LEARNED):
            mine, others = member.gather(model.weights[1].numpy())
            if not np.array_equal(mine, others):
                raise BenchError("the ranks' weights differ")
            return float(np.linalg.norm(mine))
        # Every contender makes the same steps. The first and the last are not timed.
        return float(np.diff(train(2 + max(2, round(rate * member.seconds)))[1:]).mean())

    member.serve(turn)


def measure(contest: Contest) -> None:
    links = {"strategy": None, **{f"{OURS} ({link})": link for link in LINKS}}
    rows = [row + suffix for row in _MODELS for suffix in ("", _LEARNED)]
    jobs = {
        name: Job(functools.partial(_rank, it), _RANKS, VARIABLES) for name, it in links.items()
    }
    contest.run({name: (job, rows) for name, job in jobs.items()})
    for row in _MODELS:
        contest.require_same(row + _LEARNED, 1e-3)


def tables(runs: Runs) -> list[Table]:
    return [versus("Model", runs, [Row(row, "The strategy", row, ["strategy"]) for row in _MODELS])]
