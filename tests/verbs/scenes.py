"""For scripts that run in each of two guests, and write down what happened for a test to judge."""

import contextlib
import itertools
import json
import logging
import logging.handlers
import os
import subprocess
import time
import traceback
from pathlib import Path

import numpy as np

import rdma_transport as rt

HOST = int(os.environ["SOFTROCE_HOST"])
OTHER = 1 - HOST
OUT = Path(os.environ["SOFTROCE_OUT"])
ADDRESSES = os.environ["SOFTROCE_ADDRESSES"].split(",")
PATIENCE = 90

ports = itertools.count(5000)


def run(command):
    return subprocess.run(command.split(), check=True, stdout=subprocess.PIPE, text=True).stdout


def tensor(size, seed):
    return np.random.default_rng(seed).integers(0, 256, size, np.uint8)


def packets_received(card=0):
    return int(Path(f"/sys/class/infiniband/rxe{card}/ports/1/hw_counters/rcvd_pkts").read_text())


def transport(endpoint):
    return endpoint.stats()["peers"][f"worker:{OTHER}"]["transport"]


def error_of(call):
    try:
        call()
    except rt.TransportError as error:
        return {"class": type(error).__name__, "text": str(error)}
    return {"class": None, "text": ""}


class Scene:
    """What one scene's two halves share. They meet through files, as the cable may be down."""

    def __init__(self, name, cleanup, warnings):
        self.name = name
        self.warnings = warnings
        self.cleanup = cleanup
        self.meetings = itertools.count()
        self.move()

    def move(self):
        """To new ports, so that the next endpoints have no past."""
        self.cluster = {"worker": [f"{address}:{next(ports)}" for address in ADDRESSES]}

    def until(self, condition):
        deadline = time.monotonic() + PATIENCE
        while not condition():
            assert not (OUT / f"{self.name}.failed").exists(), "the other host failed"
            assert time.monotonic() < deadline, "waited in vain"
            time.sleep(0.02)

    def meet(self):
        meeting = f"{self.name}.{next(self.meetings)}"
        (OUT / f"{meeting}.{HOST}").touch()
        self.until((OUT / f"{meeting}.{OTHER}").exists)

    @contextlib.contextmanager
    def endpoint(self, **settings):
        endpoint = rt.Endpoint(self.cluster, rank=HOST, **settings)
        try:
            self.meet()
            yield endpoint
            self.meet()
        finally:
            endpoint.close(5)
        self.meet()

    def change(self, command, undo):
        run(command)
        self.cleanup.callback(run, undo)

    def add_netem(self, options=""):
        add = f"tc qdisc add dev eth0 root handle 1: netem {options}"
        self.change(add, undo="tc qdisc del dev eth0 root")


def exchange(endpoint, key, size, *, into_out=False):
    """Whether the other host's tensor arrived intact."""
    out = np.zeros(size, np.uint8) if into_out else None
    receive = endpoint.irecv(key, OTHER, out=out)
    send = endpoint.isend(key, tensor(size, [size, HOST]))
    got, _ = rt.wait_all([receive, send], PATIENCE)
    return np.array_equal(got, tensor(size, [size, OTHER]))


def play(script):
    warnings = logging.handlers.BufferingHandler(capacity=10_000)
    warnings.setLevel(logging.WARNING)
    logger = logging.getLogger("rdma_transport")
    start = time.monotonic()
    try:
        with contextlib.ExitStack() as cleanup:
            logger.addHandler(warnings)
            cleanup.callback(logger.removeHandler, warnings)
            facts = script(Scene(script.__name__, cleanup, warnings.buffer))
    except Exception:
        (OUT / f"{script.__name__}.failed").touch()
        facts = {"failure": traceback.format_exc()}
    facts["warnings"] = [record.getMessage() for record in warnings.buffer]
    (OUT / f"{script.__name__}-{HOST}.json").write_text(json.dumps(facts))
    print(f"{script.__name__} took {time.monotonic() - start:.1f} s")
