"""Two forked processes that train one model, by `fit` or under MultiWorkerMirroredStrategy."""

import contextlib
import ctypes
import itertools
import json
import logging
import multiprocessing
import os
import time
from collections.abc import Iterator, Sequence
from multiprocessing.connection import Connection
from typing import Any

import numpy as np

import rdma_transport as rt
from rdma_transport.bench._errors import BenchError

STRATEGY = "strategy"
RANKS = 2
BATCH = 32

_LONGEST_CALL = 600
_ports = itertools.count(2222)


def _model(widths: Sequence[int]) -> tuple[Any, Any]:
    import keras

    keras.utils.set_random_seed(0)
    layers = [keras.layers.Dense(width, "tanh") for width in widths[1:]]
    return keras.Sequential([keras.Input(widths[:1]), *layers]), keras.optimizers.SGD(0.01)


def _batches(widths: Sequence[int], rank: int) -> Any:
    import tensorflow as tf

    random = np.random.default_rng(rank)
    batch = [random.normal(size=(BATCH, widths[end])).astype(np.float32) for end in (0, -1)]
    return tf.data.Dataset.from_tensors(tuple(batch)).repeat()


class _Fit:
    def __init__(self, link: str, rank: int, widths: Sequence[int]) -> None:
        import rdma_transport.keras as rtk

        rt.init(transport=link)
        self.model, optimizer = _model(widths)
        self.model.compile(rtk.DistributedOptimizer(optimizer), "mse")
        self._batches, self._synchronize = _batches(widths, rank), rtk.Synchronize()

    def train(self, steps: int) -> list[float]:
        import keras

        starts: list[float] = []
        clock = keras.callbacks.LambdaCallback(
            on_train_batch_begin=lambda batch, logs: starts.append(time.perf_counter())
        )
        options = {"callbacks": [self._synchronize, clock], "verbose": 0, "shuffle": False}
        self.model.fit(self._batches, steps_per_epoch=steps, **options)
        return starts


class _Strategy:
    """Keras's optimizer sums the replicas' gradients itself, in one packed all-reduce."""

    def __init__(self, widths: Sequence[int]) -> None:
        import tensorflow as tf

        strategy = tf.distribute.MultiWorkerMirroredStrategy()
        with strategy.scope():
            model, optimizer = _model(widths)
            optimizer.build(model.trainable_weights)

        def step(inputs: Any, targets: Any) -> Any:
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean(tf.square(model(inputs, training=True) - targets)) / RANKS
            optimizer.apply(tape.gradient(loss, model.trainable_weights), model.trainable_weights)
            return loss

        batches = strategy.distribute_datasets_from_function(
            lambda context: _batches(widths, context.input_pipeline_id)
        )
        self.model, self._batches = model, iter(batches)
        self._step = tf.function(lambda it: strategy.run(step, next(it)), autograph=False)

    def train(self, steps: int) -> list[float]:
        starts = []
        for _ in range(steps):
            starts.append(time.perf_counter())
            self._step(self._batches)
        return starts


def _obey(pipe: Connection, link: str, config: dict[str, Any], widths: Sequence[int]) -> None:
    """For each count of steps, answers with when they began and with the first layer's biases."""
    # 1 is PR_SET_PDEATHSIG, and 9 is SIGKILL.
    ctypes.CDLL(None).prctl(1, 9)
    os.environ["TF_CONFIG"] = json.dumps(config)
    # Each rank is killed in the end, which its peer would report.
    logging.getLogger("rdma_transport").addFilter(lambda record: " lost " not in record.msg)
    try:
        rank = config["task"]["index"]
        trainer = _Strategy(widths) if link == STRATEGY else _Fit(link, rank, widths)
        while True:
            starts = trainer.train(pipe.recv())
            pipe.send(((starts, trainer.model.weights[1].numpy()), None))
    except Exception as error:
        pipe.send((None, f"{type(error).__name__}: {error}"))


class Job:
    def __init__(self, pipes: list[Connection]) -> None:
        self._pipes = pipes
        self.biases = np.empty(0)

    def train(self, steps: int) -> list[float]:
        """Returns the times of rank 0's steps, but for the first and the last."""
        for pipe in self._pipes:
            pipe.send(steps)
        (starts, self.biases), (_, others) = map(self._answer, self._pipes)
        if not np.array_equal(self.biases, others):
            raise BenchError("the ranks' weights differ")
        return [end - start for start, end in itertools.pairwise(starts[1:])]

    @staticmethod
    def _answer(pipe: Connection) -> Any:
        try:
            if not pipe.poll(_LONGEST_CALL):
                raise BenchError(f"a rank did not finish in {_LONGEST_CALL} s")
            value, failure = pipe.recv()
        except (EOFError, ConnectionError):
            raise BenchError("a rank died") from None
        if failure:
            raise BenchError(failure)
        return value


@contextlib.contextmanager
def job(link: str, widths: Sequence[int]) -> Iterator[Job]:
    """`link` may be STRATEGY. The ports are free in a namespace of our own."""
    cluster = {"worker": [f"localhost:{next(_ports)}" for _ in range(RANKS)]}
    context = multiprocessing.get_context("fork")
    with contextlib.ExitStack() as processes:
        pipes = []
        for rank in range(RANKS):
            config = {"cluster": cluster, "task": {"type": "worker", "index": rank}}
            ours, theirs = context.Pipe()
            process = context.Process(target=_obey, args=(theirs, link, config, widths))
            process.start()
            theirs.close()
            processes.callback(process.join)
            processes.callback(process.kill)
            pipes.append(ours)
        yield Job(pipes)
