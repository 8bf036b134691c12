import contextlib
import functools
import itertools
import tempfile

import pytest
from tf_tasks import ENVIRONMENT, Cluster, Task, fork_on_demand

from support.namespaces import Site


@pytest.fixture(scope="session")
def tf_host(tmp_path_factory):
    with Site(tmp_path_factory.mktemp("site")) as site:
        yield site.host("tensorflow")


@pytest.fixture(scope="session")
def tf_forker(tf_host):
    forker = tf_host.call(fork_on_demand, environment=ENVIRONMENT)
    # It may have to compile the plug-in.
    forker.hear(500)
    return forker


@pytest.fixture
def task(tf_forker):
    """`task(**variables)` starts a process that has imported the plug-in."""
    numbers = itertools.count()
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as tasks:

        def make(**environment):
            made = Task(tf_forker, f"{folder}/{next(numbers)}", environment)
            tasks.callback(made.kill)
            return made

        yield make


@pytest.fixture
def cluster(task):
    """`cluster(ps=2, worker=2)` starts those servers."""
    return functools.partial(Cluster, task)
