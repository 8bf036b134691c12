"""When the exit hooks run, and whether they are told that the program is failing."""

import subprocess
import sys

import pytest

from support import SLOWNESS

pytestmark = pytest.mark.slow

PRELUDE = """
import atexit, contextlib, multiprocessing, os, sys, threading
from sys import exit as imported_exit

def say(*words):
    print(*words, flush=True)

def watch(name="failing:"):
    from rdma_transport import _exit
    _exit.register(lambda: say(name, _exit.failing()))
"""

ENDINGS = {
    "watch()": 0,
    "watch(); sys.exit()": 0,
    "watch(); sys.exit(0)": 0,
    "watch(); sys.exit(1)": 1,
    "watch(); sys.exit('')": 1,
    "watch(); raise SystemExit(2)": 2,
    "watch(); raise type('Stop', (SystemExit,), {})(2)": 2,
    "watch(); imported_exit(3)": 3,
    "sys.exit(watch() or 4)": 4,
    "watch(); 1 / 0": 1,
    "watch()\nwith contextlib.suppress(SystemExit): sys.exit(1)": 0,
    "watch()\ntry: sys.exit(1)\nexcept SystemExit as it: it.code -= 1; raise": 0,
    "watch()\ntry: sys.exit(0)\nfinally: sys.exit(5)": 5,
    "watch(); threading.Thread(target=sys.exit, args=[1]).start()": 0,
    "(it := threading.Thread(target=watch)).start(); it.join(); sys.exit(6)": 6,
    "sys.settrace(lambda *_: None); watch(); sys.exit(7)": 7,
}


@pytest.fixture
def run(tmp_path):
    def run(program, *how):
        (tmp_path / "program.py").write_text(PRELUDE + program)
        command = [sys.executable, *(how or ["program.py"])]
        outcome = subprocess.run(
            command, cwd=tmp_path, capture_output=True, text=True, timeout=60 * SLOWNESS
        )
        return outcome.returncode, outcome.stdout.splitlines()

    return run


@pytest.mark.parametrize(("ending", "status"), ENDINGS.items())
def test_a_program_is_failing_if_its_status_is_not_0(run, ending, status):
    assert run(ending) == (status, [f"failing: {status != 0}"])


@pytest.mark.parametrize("how", [("-m", "program"), ("-c", "import program")])
def test_so_is_a_module_or_a_command(run, how):
    assert run("watch(); sys.exit(1)", *how) == (1, ["failing: True"])


IN_CHILDREN = """
def end(ending):
    exec(ending)

if __name__ == "__main__":
    watch("the parent's hook:")
    multiprocessing.set_forkserver_preload(["rdma_transport"])
    for ending in {endings!r}:
        child = multiprocessing.get_context({method!r}).Process(target=end, args=[ending])
        child.start()
        child.join()
        say(child.exitcode)
"""


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_so_is_a_child_of_multiprocessing_which_runs_only_its_own_hooks(run, method):
    expected = [line for it in ENDINGS.values() for line in (f"failing: {it != 0}", str(it))]
    program = IN_CHILDREN.format(endings=list(ENDINGS), method=method)
    assert run(program) == (0, [*expected, "the parent's hook: False"])


@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_a_hook_runs_that_a_child_registered_while_importing_its_target(run, method):
    program = IN_CHILDREN.format(endings=["sys.exit(1)"], method=method) + "else: watch()"
    assert run(program)[1][:2] == ["failing: True", "1"]


def test_a_forked_child_that_returns_runs_only_its_own_hooks(run):
    program = "watch('parent')\nif os.fork(): os.wait()\nelse: watch('child'); sys.exit(1)"
    assert run(program) == (0, ["child True", "parent False"])


def test_hooks_run_after_threads_and_atexit_handlers_and_before_endpoints_close(run):
    program = """
atexit.register(say, "early handler")
import rdma_transport as rt
from rdma_transport import _exit
_exit.register(lambda: say(me))
_exit.register(lambda: 1 / 0)
me = rt.init()
for _ in range(2):
    _exit.register(say)
atexit.register(say, "late handler")
threading.Thread(target=lambda: (threading.main_thread().join(), say("thread"))).start()
"""
    order = ["thread", "late handler", "early handler", "", "<Endpoint worker:0 of 1>"]
    assert run(program) == (0, order)


def test_a_hook_runs_though_an_atexit_handler_was_the_first_to_import_us(run):
    assert run("atexit.register(watch)") == (0, ["failing: False"])


def test_after_ctrl_c_in_one_hook_the_others_do_not_wait(run):
    program = """
import signal
from rdma_transport import _exit
watch()
_exit.register(lambda: signal.raise_signal(signal.SIGINT))
"""
    assert run(program)[1] == ["failing: True"]


def test_what_a_hook_logs_reaches_the_log_file(run, tmp_path):
    run("""
import logging
from rdma_transport import _exit
logging.basicConfig(filename="log", filemode="w")
_exit.register(lambda: logging.warning("not delivered"))
""")
    assert "not delivered" in (tmp_path / "log").read_text()
