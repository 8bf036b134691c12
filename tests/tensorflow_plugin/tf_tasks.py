"""TensorFlow's tasks, forked from one process that has done the slow import.

They live in a network namespace with only loopback, since gRPC listens on every interface.
"""

import contextlib
import ctypes
import functools
import importlib
import inspect
import itertools
import multiprocessing
import os
import signal
import traceback
from multiprocessing.connection import Client, Listener

from support import SLOWNESS

VERBS = "grpc+verbs"
ENVIRONMENT = {"NO_GCE_CHECK": "true", "TF_CPP_MIN_LOG_LEVEL": "1"}
_PR_SET_PDEATHSIG = 1


class _Imported:
    """A module that only the tasks import."""

    def __init__(self, name):
        self._name = name

    def __getattr__(self, name):
        # pytest looks at everything in a module.
        if name.startswith(("_", "pytestmark")):
            raise AttributeError(name)
        return getattr(importlib.import_module(self._name), name)


tf = _Imported("tensorflow")
plugin = _Imported("rdma_transport.tensorflow")
# What a task keeps from one call to the next.
kept = {}


class Failed(Exception):
    """`kind` is the name of the exception in the task, and `message` its text."""

    def __init__(self, kind, message, trace):
        super().__init__(trace)
        self.kind, self.message = kind, message


def _obey(path, environment):
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    os.environ.update(environment)
    with Client(path) as pipe, contextlib.suppress(EOFError):
        while True:
            module, name, arguments, options = pipe.recv()
            try:
                function = inspect.unwrap(getattr(importlib.import_module(module), name))
                pipe.send((function(*arguments, **options), None))
            except BaseException as error:
                pipe.send((None, (type(error).__name__, str(error), traceback.format_exc())))


def fork_on_demand(parent):
    importlib.import_module("rdma_transport.tensorflow._servers").register()
    parent.say()
    children = {}
    while True:
        verb, *arguments = parent.hear(3600)
        if verb == "fork":
            child = multiprocessing.get_context("fork").Process(target=_obey, args=arguments)
            child.start()
            children[child.pid] = child
        elif child := children.pop(arguments[0], None):
            child.kill()
            child.join()
        parent.say(child and child.pid)


class Task:
    """A process that runs functions from the top level of the tests' modules."""

    def __init__(self, forker, path, environment):
        self._forker = forker
        with Listener(path) as listener:
            forker.say(("fork", path, environment))
            self.pid = forker.hear()
            self._pipe = listener.accept()

    def start(self, function, *arguments, **options):
        self._pipe.send((function.__module__, function.__name__, arguments, options))

    def result(self):
        assert self._pipe.poll(90 * SLOWNESS), "the task did not answer"
        value, failure = self._pipe.recv()
        if failure:
            raise Failed(*failure)
        return value

    def run(self, function, *arguments, **options):
        self.start(function, *arguments, **options)
        return self.result()

    def stats(self):
        return self.run(_stats)

    def kill(self):
        self._forker.say(("kill", self.pid))
        self._forker.hear()
        self._pipe.close()


def _stats():
    from rdma_transport.tensorflow import _library

    return {**plugin.stats(), "steps": _library.counts().steps}


def serve(spec, name, protocol=VERBS):
    job, index = name.split(":")
    kept["server"] = tf.distribute.Server(spec, job, int(index), protocol)


_ports = itertools.count(2000)


def new_spec(**jobs):
    """The namespace is the tests' own, so its ports are free."""
    return {job: [f"localhost:{next(_ports)}" for _ in range(size)] for job, size in jobs.items()}


class Cluster(dict):
    """Tasks by name, each with a server."""

    def __init__(self, make_task, protocol=VERBS, environment=None, **jobs):
        self.spec = new_spec(**jobs)
        self._make_task = functools.partial(make_task, **(environment or {}))
        self._protocol = protocol
        self.start(*(f"{job}:{index}" for job, size in jobs.items() for index in range(size)))

    def start(self, *names):
        for name in names:
            self[name] = self._make_task()
            self[name].start(serve, self.spec, name, self._protocol)
        for name in names:
            self[name].result()


def is_idle(task):
    stats = task.stats()
    return not stats["pending"] and not stats["waiting_requests"]


def in_a_task(test):
    """Runs the test in a process of its own. Its fixtures and parameters must be picklable."""

    @functools.wraps(test)
    def run(task, **fixtures):
        task().run(test, **fixtures)

    signature = inspect.signature(test)
    task = inspect.Parameter("task", inspect.Parameter.POSITIONAL_OR_KEYWORD)
    run.__signature__ = signature.replace(parameters=[task, *signature.parameters.values()])
    return run
