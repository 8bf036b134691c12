"""Runs the cases of the installed torch's `distributed_test` on the "rdma" backend.

    python pytorch_suite.py RANKS REPORT [NAME...]

The suite picks its cases by the backend's name when it is imported, and keeps some that need no
GPU for Gloo or MPI alone. So it is imported under each name, and every case is run on "rdma".
"""

import importlib.util
import inspect
import json
import multiprocessing
import os
import sys
import time
import unittest
from pathlib import Path

import torch
import torch._dynamo  # Once here, and not in every rank that makes an optimizer.
from torch.testing._internal.common_distributed import DistTestCases

SUITE = "torch.testing._internal.distributed.distributed_test"


def load_as(backend):
    os.environ["BACKEND"] = backend
    module = importlib.util.module_from_spec(importlib.util.find_spec(SUITE))
    module.__loader__.exec_module(module)
    module.BACKEND = "rdma"

    class Cases(module.TestDistBackend, module.DistributedTest._DistTestBase):
        def setUp(self):
            # Some cases pickle the suite's own classes.
            sys.modules[SUITE] = module
            super().setUp()
            self._start_processes(multiprocessing.get_context("fork").Process)

        def run_test(self, name, pipe):
            # These build their model, on the default group, only for a name that they know.
            if name.startswith("test_accumulate_gradients_no_sync"):
                module.BACKEND = "gloo"
            assert torch.distributed.group.WORLD.name() == "rdma"
            super().run_test(name, pipe)

    return Cases


def applies(method, ranks):
    """Some decorators would say so only once the ranks have started, which takes long."""
    if getattr(method, "__unittest_skip__", False):
        return False
    # torch refuses `monitored_barrier` to every backend that is not named "gloo".
    if method.__name__.startswith("test_monitored_barrier"):
        return False
    while hasattr(method, "__wrapped__"):
        decorator = method.__code__.co_qualname.partition(".")[0]
        on_cpu = inspect.getclosurevars(method).nonlocals.get("allow_cpu")
        if decorator in ("skip_if_no_gpu", "skip_if_lt_x_gpu") and not on_cpu:
            return False
        if decorator == "skip_if_small_worldsize" and ranks < 3:
            return False
        method = method.__wrapped__
    return True


def collect(ranks):
    for feature in ("ddp", "subgroup", "plugin"):
        DistTestCases.backend_feature[feature].add("rdma")
    cases = {}
    # The variable stays at "mpi", which lets the cases with a subgroup of two run on under 8 ranks.
    for backend in ("rdma", "gloo", "mpi"):
        loaded = load_as(backend)
        for name in unittest.defaultTestLoader.getTestCaseNames(loaded):
            if applies(getattr(loaded, name), ranks):
                cases.setdefault(name, loaded)
    return cases


def run(case):
    result = unittest.TestResult()
    unittest.TestSuite([case]).run(result)
    for _, trace in result.errors + result.failures:
        return "failed", trace
    return ("skipped", result.skipped[0][1]) if result.skipped else ("passed", "")


def main(ranks, report, *names):
    os.environ["WORLD_SIZE"] = ranks
    torch.set_num_threads(1)
    outcomes = {}
    for name, loaded in collect(int(ranks)).items():
        if not names or name in names:
            started = time.monotonic()
            outcomes[name] = run(loaded(name))
            print(f"{name}: {outcomes[name][0]} in {time.monotonic() - started:.1f} s", flush=True)
    Path(report).write_text(json.dumps(outcomes))


if __name__ == "__main__":
    main(*sys.argv[1:])
