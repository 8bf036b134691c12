"""Two processes that import TensorFlow once, and then run one test after another as a cluster."""

import functools
import importlib
import inspect
import os
import traceback

import rdma_transport as rt
from support import SLOWNESS, Remote, loopback_cluster

# With no compiler and an empty cache, any attempt to build the plug-in fails.
ENVIRONMENT = {
    "KERAS_BACKEND": "tensorflow",
    "NO_GCE_CHECK": "true",
    "TF_CPP_MIN_LOG_LEVEL": "2",
    "CXX": "absent",
    "XDG_CACHE_HOME": "/dev/null",
}


class _Imported:
    """A module that only the ranks import."""

    def __init__(self, name):
        self._name = name

    def __getattr__(self, name):
        # pytest looks at everything in a module.
        if name.startswith(("_", "pytestmark")):
            raise AttributeError(name)
        return getattr(importlib.import_module(self._name), name)


tf = _Imported("tensorflow")
keras = _Imported("keras")
rtf = _Imported("rdma_transport.tensorflow")
rtk = _Imported("rdma_transport.keras")


def _serve(parent):
    os.environ.update(ENVIRONMENT)
    # Several threads, so that ops which nothing orders do run out of order.
    tf.config.threading.set_inter_op_parallelism_threads(4)
    tf.config.threading.set_intra_op_parallelism_threads(1)
    while True:
        module, name, cluster, rank, fixtures = parent.hear(3600)
        try:
            test = inspect.unwrap(getattr(importlib.import_module(module), name))
            rt.init(cluster, rank=rank, timeout=30 * SLOWNESS)
            keras.utils.set_random_seed(rank)
            test(rank, **fixtures)
            failure = None
        except BaseException:
            failure = f"rank {rank}:\n{traceback.format_exc()}"
        rt.shutdown()
        keras.backend.clear_session(free_memory=False)
        parent.say(failure)


class Ranks:
    def __init__(self):
        self.processes = {}

    def start(self, test, size=2, **fixtures):
        """Calls `test(rank, **fixtures)` in each, with a new default endpoint."""
        cluster = loopback_cluster(size)
        for rank in range(size):
            if rank not in self.processes or not self.processes[rank].process.is_alive():
                self.processes[rank] = Remote(_serve)
            self.processes[rank].say((test.__module__, test.__name__, cluster, rank, fixtures))

    def finish(self, *ranks):
        try:
            failures = [self.processes[rank].hear(100) for rank in ranks]
        except BaseException:
            self.close()
            raise
        assert not any(failures), "\n".join(filter(None, failures))

    def close(self):
        while self.processes:
            self.processes.popitem()[1].close()


def on_ranks(size):
    """Runs the test on each rank. Its fixtures and parameters must be picklable."""

    def decorate(test):
        @functools.wraps(test)
        def run(ranks, **fixtures):
            ranks.start(test, size, **fixtures)
            ranks.finish(*range(size))

        signature = inspect.signature(test)
        rank, *others = signature.parameters.values()
        run.__signature__ = signature.replace(parameters=[rank.replace(name="ranks"), *others])
        return run

    return decorate
