"""The doctor on a library with faults: planting.py FAULT:TRANSPORT,... [the doctor's arguments]."""

import os
import signal
import socket
import sys
import time

import numpy as np

import rdma_transport as rt
from rdma_transport import doctor
from rdma_transport._cluster import rdma
from rdma_transport.doctor._verify import checks, plan, rate

AWKWARD_SIZE = 65537
FAULTS = {tuple(it.split(":")) for it in sys.argv[1].split(",")}


def hang(*_):
    time.sleep(600)


class Faulty(rt.Endpoint):
    def __init__(self, **settings):
        self.faults = {fault for fault, path in FAULTS if path == settings["transport"]}
        self.receives = []
        if "fallback" in self.faults:
            settings["transport"] = "tcp"
        super().__init__(**settings)

    def isend(self, key, tensor, dst, *, step=None):
        if key == "tensor" and "crash" in self.faults:
            print("the driver's last words", file=sys.stderr, flush=True)
            os.kill(os.getpid(), signal.SIGBUS)
        if key == "tensor" and "hang" in self.faults:
            hang()
        if "wrong byte" in self.faults and np.size(tensor) == AWKWARD_SIZE:
            tensor[0, -1] ^= 1
        return super().isend(key, tensor, dst, step=step)

    def irecv(self, key, src=None, *, step=None, out=None):
        if "overrun" in self.faults and np.size(out) == AWKWARD_SIZE:
            np.lib.stride_tricks.as_strided(out[0], [AWKWARD_SIZE + 1])[-1] = 0
        receive = super().irecv(key, src, step=step, out=out)
        if "late write" in self.faults and step is not None:
            self.receives.append((receive, out))
        return receive

    def stats(self):
        if ("slow", self.name.partition(":")[0]) in FAULTS:
            time.sleep(0.2)
        return super().stats()

    def close(self, timeout=None):
        for receive, out in self.receives:
            if receive.cancelled():
                out[0, 1000] = 0
        super().close(timeout)


def hang_when_measured(control, parent, measure=rate.measure):
    if ("late hang", control.job["settings"]["transport"]) in FAULTS:
        hang()
    return measure(control, parent)


def add_if_wanted(self, name, *arguments, add=plan.Plan._add, **options):
    """`only:WORD` keeps a test to the paths that concern it."""
    if all(word in name for fault, word in FAULTS if fault == "only"):
        add(self, name, *arguments, **options)


rt.Endpoint = Faulty
plan.Plan._add = add_if_wanted
rate.measure = hang_when_measured
if ("crash", "survey") in FAULTS:
    rdma.has_device = lambda: os.kill(os.getpid(), signal.SIGBUS)
if ("takes", "dma-buf") in FAULTS:
    import double

    double.state.card = 1
if ("refusal", "ipc") in FAULTS:
    import double

    double.state.failing = b"cuIpcOpenMemHandle"
if "PRETENDED_HOST" in os.environ:
    socket.gethostname = lambda: os.environ["PRETENDED_HOST"]
# The faults need no more, and the tests are quicker.
checks.SIZES[:] = [0, 1, AWKWARD_SIZE]
checks._ALWAYS = 256 << 10
sys.exit(doctor.main(["--verify", *sys.argv[2:]]))
