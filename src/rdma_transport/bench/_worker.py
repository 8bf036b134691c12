"""One of the two processes of a run on this host. Its arguments are the folder and its rank."""

import dataclasses
import json
import os
import pickle
import select
import shutil
import sys
import threading
from pathlib import Path

from rdma_transport.bench._contender import Place
from rdma_transport.bench._errors import BenchError, UnavailableError
from rdma_transport.bench._job import EVENT_PIPE, JOB_FILE
from rdma_transport.bench._measure import measure

# Even when escaped, a line then fits in the one write that a pipe keeps whole.
_LONGEST_MESSAGE = 600


def _end_with_parent(events: int, folder: Path) -> None:
    watch = select.poll()
    # The writing end of a pipe reports an error once its reader is gone, however it went.
    watch.register(events, select.POLLERR)
    watch.poll()
    shutil.rmtree(folder, ignore_errors=True)
    os._exit(1)


def _tell(events: int, **event: object) -> None:
    os.write(events, json.dumps(event).encode() + b"\n")


def _work(events: int, folder: Path, rank: int) -> None:
    job, ports = pickle.loads((folder / JOB_FILE).read_bytes())
    try:
        contender = job.connect(Place(rank, ports, folder))
    except ImportError as error:
        raise UnavailableError(f"it cannot be imported: {error}") from None
    for result in measure(contender, job.workloads, job.seconds, job.fit):
        if rank == 0:
            _tell(events, result=result and dataclasses.asdict(result))
    contender.close()


def _main(folder: Path, rank: int) -> None:
    try:
        events = os.open(folder / EVENT_PIPE, os.O_WRONLY | os.O_NONBLOCK)
    except OSError:
        # The parent went while this process was starting.
        shutil.rmtree(folder, ignore_errors=True)
        sys.exit(1)
    threading.Thread(target=_end_with_parent, args=(events, folder), daemon=True).start()
    try:
        _work(events, folder, rank)
    except Exception as error:
        explained = isinstance(error, BenchError)
        message = str(error) if explained else f"at rank {rank}, {type(error).__name__}: {error}"
        unavailable = isinstance(error, UnavailableError)
        _tell(events, failure=message[:_LONGEST_MESSAGE], unavailable=unavailable)
        # A library's own clean-up may wait for the other rank.
        os._exit(1)


if __name__ == "__main__":
    _main(Path(sys.argv[1]), int(sys.argv[2]))
