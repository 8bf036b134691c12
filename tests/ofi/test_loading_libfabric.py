"""Loading libfabric leaves the process as it was, and a failure says what to install."""

import os
import subprocess
import sys

import pytest

from support import libfabric

pytestmark = [pytest.mark.ofi, pytest.mark.slow]

HANDLERS = """
import ctypes, signal, sys
from rdma_transport import _core

def handlers():
    actions = [(ctypes.c_size_t * 32)() for _ in range(31)]
    for number, action in enumerate(actions, 1):
        ctypes.CDLL(None).sigaction(number, None, action)
    return [action[0] for action in actions]

before = handlers()
if sys.argv[1] == "bare":
    ctypes.CDLL("libfabric.so.1")
else:
    _core.list_ofi_routes("tcp", "127.0.0.1")
print(handlers() == before)
"""

# What Debian's libfabric brings with it on x86-64, for any version and processor.
INFINIPATH = """
#include <signal.h>
#include <unistd.h>
static void leave(int number) { _exit(number); }
__attribute__((constructor)) static void take_signals(void) { signal(SIGINT, leave); }
"""


def python(program, *arguments, **variables):
    command = [sys.executable, "-c", program, *arguments]
    return subprocess.check_output(command, text=True, env=os.environ | variables).strip()


def build_library(path, source, *needed):
    shared = ["gcc", "-shared", "-fPIC", "-x", "c", "-", "-x", "none", "-Wl,--no-as-needed"]
    subprocess.run([*shared, "-o", path, *needed], input=source.encode(), check=True)


@pytest.fixture
def wrapper(as_efa):
    return os.environ["LD_LIBRARY_PATH"].split(":")[0] + "/libfabric.so.1"


def test_the_applications_signal_handlers_stay():
    assert python(HANDLERS, "ours") == "True"


def test_even_where_a_library_of_libfabrics_takes_them(wrapper, tmp_path):
    build_library(tmp_path / "libinfinipath.so", INFINIPATH)
    build_library(tmp_path / "libfabric.so.1", "", tmp_path / "libinfinipath.so", wrapper)
    program = HANDLERS.replace('"tcp", "127.0.0.1"', '"efa"')
    assert python(program, "bare", LD_LIBRARY_PATH=str(tmp_path)) == "False"
    assert python(program, "ours", LD_LIBRARY_PATH=str(tmp_path)) == "True"


ASK = """
import rdma_transport as rt
try:
    rt.Endpoint(transport="ofi")
except rt.ConfigError as error:
    print(error)
"""


def test_a_library_that_cannot_be_loaded_is_named_with_the_cure(tmp_path):
    (tmp_path / "libfabric.so.1").write_text("not a library")
    message = python(ASK, LD_LIBRARY_PATH=str(tmp_path))
    assert f"libfabric cannot be loaded ({tmp_path}" in message
    assert "apt-get install libfabric1" in message


@pytest.mark.parametrize(
    ("minor", "provider", "complaint"),
    [
        (17, "net", "'net' of libfabric 1.17 is not thread-safe; install 1.19"),
        (17, "Net;ofi_rxm", "'net' of libfabric 1.17 is not thread-safe"),
        (18, "tcp", "'tcp' of libfabric 1.18 is not thread-safe"),
        (19, "tcp", "libfabric 1.19 has no device for the provider 'tcp'"),
    ],
)
def test_a_provider_is_refused_in_the_versions_that_are_not_thread_safe(
    wrapper, tmp_path, minor, provider, complaint
):
    version = f"unsigned fi_version(void) {{ return 1 << 16 | {minor}; }}"
    build_library(tmp_path / "libfabric.so.1", version, wrapper)
    variables = {"LD_LIBRARY_PATH": str(tmp_path), libfabric.VARIABLE: provider}
    assert complaint in python(ASK, **variables)
