"""A TensorFlow worker pulls variables from a parameter server, by stock gRPC and by grpc+verbs."""

import functools
import math
import statistics
from collections.abc import Callable
from time import perf_counter
from typing import Any

from benchmarks.launch import Job
from benchmarks.member import Member
from benchmarks.tables import Row, Table, versus
from benchmarks.turns import LINKS, OURS, Contest, Runs
from rdma_transport.bench import BenchError, resnet50

REPEATS, SECONDS = 5, 0.3

# Otherwise TensorFlow asks a cloud's metadata server where it is.
VARIABLES = {"NO_GCE_CHECK": "true", "KERAS_BACKEND": "tensorflow"}

_MODELS = {"One of 100 MB": ((25_000_000,),), "ResNet-50's 161": resnet50().shapes}


def _puller(tf: Any, row: str) -> Callable[[float], list[float]]:
    """Returns a function that pulls for so many seconds, and checks the last pull."""

    def checksums(tensors: list[Any]) -> list[int]:
        return [int(tf.reduce_sum(tf.bitcast(it, tf.int32))) for it in tensors]

    with tf.device("/job:ps/task:0"):
        variables = [tf.Variable(tf.random.uniform(shape)) for shape in _MODELS[row]]
        expected = checksums(variables)

    @tf.function(autograph=False)
    def pull() -> Any:
        with tf.device("/job:worker/task:0"):
            return [tf.identity(variable) for variable in variables]

    def time_pulls(seconds: float) -> list[float]:
        times: list[float] = []
        while len(times) < 3 or sum(times) < seconds:
            # The last pull's tensors are freed first.
            pulled = None
            started = perf_counter()
            pulled = pull()
            times.append(perf_counter() - started)
        if any("/job:ps" in it.backing_device for it in pulled):
            raise BenchError("a tensor stayed on the parameter server")
        if checksums(pulled) != expected:
            raise BenchError("a tensor arrived changed")
        return times

    pull()
    return time_pulls


def _task(protocol: str, member: Member) -> None:
    import tensorflow as tf

    if protocol != "grpc":
        from rdma_transport.tensorflow import stats

    cluster = tf.train.ClusterSpec({"ps": member.addresses[:1], "worker": member.addresses[1:]})
    if member.rank == 0:
        tf.distribute.Server(cluster, "ps", 0, protocol)
        return member.serve()
    tf.config.experimental_connect_to_cluster(cluster, "worker", protocol=protocol)
    puller = functools.cache(functools.partial(_puller, tf))

    def received() -> int:
        return sum(peer["bytes_received"] for peer in stats()["peers"].values())

    def turn(row: str) -> float:
        time_pulls = puller(row)
        if protocol == "grpc":
            return statistics.median(time_pulls(member.seconds))
        before, times = received(), time_pulls(member.seconds)
        if received() - before < len(times) * 4 * sum(map(math.prod, _MODELS[row])):
            raise BenchError("some tensors came by gRPC")
        return statistics.median(times)

    member.serve(turn)


def measure(contest: Contest) -> None:
    jobs = {"gRPC": Job(functools.partial(_task, "grpc"), variables=VARIABLES)}
    for link in LINKS:
        variables = {**VARIABLES, "RDMA_TRANSPORT_TRANSPORT": link}
        jobs[f"{OURS} ({link})"] = Job(functools.partial(_task, "grpc+verbs"), variables=variables)
    contest.run({name: (job, _MODELS) for name, job in jobs.items()})


def tables(runs: Runs) -> list[Table]:
    return [versus("Variables", runs, [Row(row, "gRPC", row, ["gRPC"]) for row in _MODELS])]
