"""Runs in each of two guests with two cards, and writes down which cards each link has."""

import json
import logging
import logging.handlers
import os
import subprocess
import time
from pathlib import Path

import numpy as np

import rdma_transport as rt

HOST = int(os.environ["SOFTROCE_HOST"])
OUT = Path(os.environ["SOFTROCE_OUT"])
ADDRESSES = os.environ["SOFTROCE_ADDRESSES"].split(",")
PATIENCE = 90
TENSOR = np.arange(100_000, dtype=np.int32)


def meet(name):
    (OUT / f"{name}.{HOST}").touch()
    deadline = time.monotonic() + PATIENCE
    while not (OUT / f"{name}.{1 - HOST}").exists():
        assert time.monotonic() < deadline, "the other host did not come"
        time.sleep(0.02)


def play(name, port, ranks_per_host=1, **settings):
    """Every member sends to every other."""
    warnings = logging.handlers.BufferingHandler(capacity=10_000)
    warnings.setLevel(logging.WARNING)
    logging.getLogger("rdma_transport").addHandler(warnings)
    offsets = range(ranks_per_host)
    cluster = {"worker": [f"{host}:{port + it}" for host in ADDRESSES for it in offsets]}
    members = [
        rt.Endpoint(cluster, rank=HOST * ranks_per_host + it, timeout=PATIENCE, **settings)
        for it in offsets
    ]
    meet(f"{name}.open")
    pairs = [(me, peer) for me in members for peer in me.members if peer != me.name]
    sends = [me.isend("w", TENSOR, peer) for me, peer in pairs]
    for me, peer in pairs:
        assert np.array_equal(me.recv("w", peer), TENSOR)
    rt.wait_all(sends)
    cards = {
        f"{me.name} {peer}": [it["device"] for it in me.stats()["peers"][peer]["lanes"]]
        for me, peer in pairs
    }
    facts = {"cards": cards, "warnings": [it.getMessage() for it in warnings.buffer]}
    (OUT / f"{name}-{HOST}.json").write_text(json.dumps(facts))
    meet(f"{name}.done")
    for me in members:
        me.close(5)


if __name__ == "__main__":
    play("no setting", 5000)
    play("rails", 5010, rails=1 if HOST else None)
    play("interface", 5020, interface="eth1" if HOST else None)
    play("exclusion", 5030, verbs_device="^rxe0")
    play("two ranks", 5040, ranks_per_host=2, transport="verbs")
    subprocess.run(
        ["tc", "qdisc", "add", "dev", "eth1", "root", "netem", "loss", "100%"], check=True
    )
    play("silent cable", 5050)
