"""Ranks forked from one process that has imported torch, which is slow and not for pytest's own."""

import datetime
import importlib
import multiprocessing
import signal
import sys
import tempfile
import traceback
from pathlib import Path

LONGEST_RUN = 90


def _be_rank(scenario, rank, size, folder, arguments):
    import torch.distributed as dist

    signal.alarm(LONGEST_RUN)
    try:
        store = dist.FileStore(f"{folder}/store", -1)
        timeout = datetime.timedelta(seconds=60)
        dist.init_process_group("rdma", store=store, rank=rank, world_size=size, timeout=timeout)
        scenario(rank, size, *arguments)
        dist.destroy_process_group()
    except BaseException:
        Path(folder, f"{rank}.txt").write_text(f"rank {rank}: {traceback.format_exc()}")
        sys.exit(1)


def _run(name, size, arguments):
    module, function = name.split(".")
    scenario = getattr(importlib.import_module(module), function)
    with tempfile.TemporaryDirectory() as folder:
        ranks = [
            multiprocessing.get_context("fork").Process(
                target=_be_rank, args=(scenario, rank, size, folder, arguments)
            )
            for rank in range(size)
        ]
        for process in ranks:
            process.start()
        for process in ranks:
            process.join()
        failures = "\n".join(it.read_text() for it in sorted(Path(folder).glob("*.txt")))
    return [process.exitcode for process in ranks], failures


def serve(parent):
    # Each rank would otherwise import these for itself, on first use.
    import torch._dynamo
    import torch.distributed.tensor

    # OpenMP's threads do not survive a fork.
    torch.set_num_threads(1)
    while request := parent.hear(3600):
        parent.say(_run(*request))
