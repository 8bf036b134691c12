"""A parameter server and a worker that pulls its variables, each in a forked process."""

import contextlib
import ctypes
import itertools
import logging
import multiprocessing
import os
import resource
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from rdma_transport.bench._errors import BenchError

Shape = tuple[int, ...]

_LONGEST_CALL = 600


def vgg16_shapes() -> tuple[Shape, ...]:
    widths = [3, 64, 64, 128, 128, 256, 256, 256, *[512] * 6]
    layers = [(3, 3, inputs, outputs) for inputs, outputs in itertools.pairwise(widths)]
    layers += [(7 * 7 * 512, 4096), (4096, 4096), (4096, 1000)]
    return tuple(shape for layer in layers for shape in (layer, layer[-1:]))


class _Task:
    """What the parent may call."""

    def __init__(self) -> None:
        import tensorflow as tf

        self.tf = tf

    def serve(self, spec: dict[str, list[str]], protocol: str) -> None:
        self.server = self.tf.distribute.Server(spec, "ps", 0, protocol)

    def connect(self, spec: dict[str, list[str]], protocol: str) -> None:
        cluster = self.tf.train.ClusterSpec(spec)
        self.tf.config.experimental_connect_to_cluster(cluster, "worker", protocol=protocol)

    def load(self, shapes: Sequence[Shape]) -> None:
        tf = self.tf
        self.pull = self.variables = None
        with tf.device("/job:ps/task:0"):
            variables = [tf.Variable(tf.random.uniform(shape)) for shape in shapes]
            self.sums = [_checksum(tf, variable) for variable in variables]

        @tf.function(autograph=False)
        def pull() -> Any:
            with tf.device("/job:worker/task:0"):
                return [tf.identity(variable) for variable in variables]

        self.variables, self.pull = variables, pull
        self.time(2, 0)

    def time(self, least: int, seconds: float) -> list[float]:
        """The last pull is checked."""
        assert self.pull
        times: list[float] = []
        deadline = time.perf_counter() + seconds
        while len(times) < least or time.perf_counter() < deadline:
            pulled = None
            started = time.perf_counter()
            pulled = self.pull()
            times.append(time.perf_counter() - started)
        assert pulled
        if any("/job:ps" in it.backing_device for it in pulled):
            raise BenchError("a tensor stayed on the parameter server")
        if [_checksum(self.tf, it) for it in pulled] != self.sums:
            raise BenchError("a tensor arrived changed")
        return times

    def memory(self) -> int:
        """Resident bytes."""
        return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()

    def stats(self) -> dict[str, Any]:
        from rdma_transport.tensorflow import stats

        return stats()


def _checksum(tf: Any, tensor: Any) -> int:
    return int(tf.reduce_sum(tf.bitcast(tensor, tf.int32)))


def _obey(pipe: Connection, link: str) -> None:
    # 1 is PR_SET_PDEATHSIG, and 9 is SIGKILL.
    ctypes.CDLL(None).prctl(1, 9)
    if link != "grpc":
        os.environ["RDMA_TRANSPORT_TRANSPORT"] = link
    # Each task is killed in the end, which its peer would report.
    logging.getLogger("rdma_transport").addFilter(lambda record: " lost " not in record.msg)
    task = _Task()
    while True:
        name, arguments = pipe.recv()
        try:
            pipe.send((getattr(task, name)(*arguments), None))
        except Exception as error:
            pipe.send((None, f"{type(error).__name__}: {error}"))


class Process:
    def __init__(self, link: str) -> None:
        context = multiprocessing.get_context("fork")
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=_obey, args=(theirs, link), daemon=True)
        self._process.start()
        theirs.close()

    def call(self, name: str, *arguments: object) -> Any:
        try:
            self._pipe.send((name, arguments))
            if not self._pipe.poll(_LONGEST_CALL):
                raise BenchError(f"a task did not finish {name!r} in {_LONGEST_CALL} s")
            value, failure = self._pipe.recv()
        except (EOFError, ConnectionError):
            raise BenchError(f"a task died during {name!r}") from None
        if failure:
            raise BenchError(failure)
        return value

    def close(self) -> None:
        self._process.kill()
        self._process.join()


@dataclass(frozen=True)
class Job:
    ps: Process
    worker: Process


_ports = itertools.count(2222)


@contextlib.contextmanager
def job(link: str) -> Iterator[Job]:
    """`link` is "grpc" for the stock protocol. The ports are free in a namespace of our own."""
    spec = {name: [f"localhost:{next(_ports)}"] for name in ("ps", "worker")}
    protocol = "grpc" if link == "grpc" else "grpc+verbs"
    with contextlib.closing(Process(link)) as ps, contextlib.closing(Process(link)) as worker:
        ps.call("serve", spec, protocol)
        worker.call("connect", spec, protocol)
        yield Job(ps, worker)
