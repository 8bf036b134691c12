"""Compiling once, and saying why it cannot be done. The other tests use the real compiler."""

import dataclasses
import os
import sys
from pathlib import Path

import pytest
from tf_tasks import ENVIRONMENT, Failed

from support.namespaces import output_of

pytestmark = [pytest.mark.framework, pytest.mark.slow, pytest.mark.timeout(600)]

# It leaves half a file for a while, as a linker does.
COMPILER = """
echo run >> "$(dirname "$0")/runs"
while [ "$1" != -o ]; do shift; done
printf half > "$2"; sleep 0.5; printf whole > "$2"
"""


@pytest.fixture
def builder(task, tmp_path):
    def make(script=COMPILER, **variables):
        (tmp_path / "compiler").write_text(script)
        defaults = {"CXX": f"sh {tmp_path}/compiler", "XDG_CACHE_HOME": f"{tmp_path}/cache"}
        return task(**{**defaults, **variables})

    return make


def build(package, how="find_or_build", **changes):
    from rdma_transport.tensorflow import _build

    _build.PACKAGE = package
    tensorflow = dataclasses.replace(_build.installed_tensorflow(), **changes)
    library = getattr(_build, how)(tensorflow)
    return library, library.read_text()


def runs(folder):
    return len((folder / "runs").read_text().split())


def test_processes_that_start_together_compile_once(builder, tmp_path):
    tasks = [builder() for _ in range(4)]
    for task in tasks:
        task.start(build, tmp_path)
    [(library, content)] = {task.result() for task in tasks}
    assert (content, runs(tmp_path)) == ("whole", 1)
    assert library.parent == tmp_path / "cache/rdma_transport/tensorflow"
    others = [tasks[0].run(build, tmp_path, **it) for it in ({"version": "2.23.1"}, {"build": "x"})]
    assert (len({library, *(path for path, _ in others)}), runs(tmp_path)) == (3, 3)


def test_what_was_built_ahead_needs_no_compiler_and_no_cache(builder, tmp_path):
    built, _ = builder().run(build, tmp_path, "install")
    assert (built.parent, built.stat().st_mode & 0o777) == (tmp_path, 0o755)
    elsewhere = builder(CXX="absent", XDG_CACHE_HOME="/dev/null")
    assert elsewhere.run(build, tmp_path) == (built, "whole")


@pytest.mark.parametrize(
    ("variables", "changes", "cause"),
    [
        ({"CXX": "", "PATH": "/nowhere"}, {}, r"C\+\+ compiler once, and none was found"),
        ({"CXX": "g++-99 -O2"}, {}, r"CXX names 'g\+\+-99', which was not found"),
        ({"CXX": "'g++"}, {}, "CXX is not a command"),
        ({"XDG_CACHE_HOME": "/dev/null"}, {}, "Set XDG_CACHE_HOME"),
        ({}, {"version": "2.9.1"}, "TensorFlow 2.9.1 is not supported"),
        ({}, {"version": "3.0.0rc0"}, "TensorFlow 3.0.0rc0 is not supported"),
    ],
)
def test_what_is_missing_is_named(builder, tmp_path, variables, changes, cause):
    with pytest.raises(Failed, match=f"MissingError: .*{cause}"):
        builder(**variables).run(build, tmp_path, **changes)


def test_a_failed_build_shows_the_error_and_is_not_kept(builder, tmp_path):
    failing = f"{COMPILER}\necho noise >&2; echo 'step.h:9: error: no such base' >&2; exit 1"
    with pytest.raises(Failed, match=r"tested with TensorFlow .*\nstep\.h:9: error: no such base"):
        builder(failing).run(build, tmp_path)
    assert [it.suffix for it in tmp_path.glob("cache/**/plugin*")] == [".lock"]
    assert builder().run(build, tmp_path)[1] == "whole"


def command(host, *arguments, **variables):
    environment = {**ENVIRONMENT, **variables}
    return output_of(host.start(sys.executable, *arguments, environment=environment))


def test_the_command_prints_the_library(tf_host, tf_forker):
    status, printed = command(tf_host, "-m", "rdma_transport.tensorflow", CXX="absent")
    assert status == 0, printed
    assert Path(printed.splitlines()[-1]).read_bytes().startswith(b"\x7fELF")


ON_DEMAND = """
import os, sys, pytest, tensorflow as tf
from tensorflow.python.eager.context import context

tf.__git_version__ = "one that nothing was compiled for"
import rdma_transport.tensorflow as rtf

assert rtf.all_reduce(2.0) == 2
tf.distribute.Server({"ps": ["localhost:0"]})
cluster = tf.train.ClusterSpec({"ps": ["localhost:1999"]})
for use in (
    lambda: tf.distribute.Server(cluster, protocol="grpc+verbs"),
    lambda: tf.distribute.Server(tf.train.ServerDef(protocol="grpc+verbs")),
    lambda: tf.config.experimental_connect_to_cluster(cluster, protocol="grpc+verbs"),
    lambda: context().enable_collective_ops(tf.train.ServerDef(protocol="grpc+verbs")),
    lambda: tf.compat.v1.Session(b"grpc+verbs://localhost:1999"),
    lambda: tf.compat.v1.InteractiveSession(target="grpc+verbs://localhost:1999"),
    lambda: rtf.send("key", 1.0),
):
    with pytest.raises(ImportError, match="CXX names 'absent'"):
        use()
os.environ["CXX"] = sys.argv[1]
server = tf.distribute.Server(cluster, protocol="grpc+verbs")
with tf.Graph().as_default(), tf.compat.v1.Session(server.target) as session:
    print("ran", session.run(tf.constant(7)))
"""


def find_library():
    from rdma_transport.tensorflow import _build

    return _build.find_or_build(_build.installed_tensorflow())


def test_it_is_compiled_only_when_the_protocol_is_first_used(tf_host, task, tmp_path):
    library = task().run(find_library)
    (tmp_path / "compiler").write_text(f'while [ "$1" != -o ]; do shift; done; cp "{library}" "$2"')
    variables = {"CXX": "absent", "XDG_CACHE_HOME": str(tmp_path)}
    status, printed = command(tf_host, "-c", ON_DEMAND, f"sh {tmp_path}/compiler", **variables)
    assert (status, "ran 7" in printed) == (0, True), printed


def test_without_tensorflow_the_extra_is_named_and_help_still_works(tf_host, tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import sys; sys.modules['tensorflow'] = None")
    path = os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("PYTHONPATH")]))
    advice = "TensorFlow is not installed: pip install 'rdma_transport[tensorflow]'\n"
    module = ("-m", "rdma_transport.tensorflow")
    assert command(tf_host, *module, PYTHONPATH=path) == (1, f"rdma_transport: {advice}")
    status, printed = command(tf_host, *module, "--help", PYTHONPATH=path)
    assert (status, printed.startswith("usage:")) == (0, True)
    _, printed = command(tf_host, "-c", "import rdma_transport.tensorflow", PYTHONPATH=path)
    assert printed.endswith(advice)
