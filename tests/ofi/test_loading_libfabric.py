"""Loading libfabric leaves the process as it was, and a failure says what to install."""

import os
import subprocess
import sys

import pytest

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


def test_the_applications_signal_handlers_stay():
    assert python(HANDLERS, "ours") == "True"


def test_even_where_a_library_of_libfabrics_takes_them(as_efa, tmp_path):
    wrapper = os.environ["LD_LIBRARY_PATH"].split(":")[0]
    shared = ["gcc", "-shared", "-fPIC", "-x", "c", "-", "-x", "none", "-Wl,--no-as-needed", "-o"]
    subprocess.run([*shared, tmp_path / "libinfinipath.so"], input=INFINIPATH.encode(), check=True)
    needed = [tmp_path / "libinfinipath.so", f"{wrapper}/libfabric.so.1"]
    subprocess.run([*shared, tmp_path / "libfabric.so.1", *needed], input=b"", check=True)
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
