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

# In a rank: its rank, the number of ranks and their folder; and its default groups so far.
_place = []
_backends = []


def _destroy():
    """Gloo fails a rank that is still connecting when another closes, so its ranks meet first."""
    import torch.distributed as dist

    rank, size, folder = _place
    if "gloo" in _backends[-1]:
        store = dist.FileStore(f"{folder}/leaving{len(_backends)}", -1)
        store.set(str(rank), "")
        store.wait([str(it) for it in range(size)], datetime.timedelta(seconds=60))
    dist.destroy_process_group()


def start_again(backend, **keywords):
    """Replaces this rank's default group with one of `backend`."""
    import torch.distributed as dist

    if dist.is_initialized():
        _destroy()
    rank, size, folder = _place
    _backends.append(backend)
    store = dist.FileStore(f"{folder}/store{len(_backends)}", -1)
    timeout = datetime.timedelta(seconds=60)
    dist.init_process_group(backend, None, timeout, size, rank, store, **keywords)


def shared_folder():
    """One that all ranks see, and that is new for each default group."""
    return Path(_place[2], f"files{len(_backends)}")


def _be_rank(scenario, rank, size, folder, arguments):
    signal.alarm(LONGEST_RUN)
    try:
        _place[:] = rank, size, folder
        start_again("rdma")
        scenario(rank, size, *arguments)
        _destroy()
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
