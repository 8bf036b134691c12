"""Runs in each of two guests, and writes down what happened for test_two_hosts.py to judge."""

import contextlib
import itertools
import json
import logging
import logging.handlers
import os
import re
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

COUNTED_SIZE = 4 << 20
# Either side of a packet, an eager tensor, a tensor worth registering, and one write.
LOSSY_SIZES = [0, 1, *(edge + by for edge in (1024, 8192, 128 << 10) for by in (-1, 0, 1))]
LOSSY_SIZES += [70_001, (1 << 20) + 1]
CUT_SIZE = 64 << 20
CUT_PEER_TIMEOUT = 8

ports = itertools.count(5000)


def run(command):
    return subprocess.run(command.split(), check=True, stdout=subprocess.PIPE, text=True).stdout


def tensor(size, seed):
    return np.random.default_rng(seed).integers(0, 256, size, np.uint8)


def packets_received():
    return int(Path("/sys/class/infiniband/rxe0/ports/1/hw_counters/rcvd_pkts").read_text())


def packets_dropped():
    return json.loads(run("tc -statistics -json qdisc show dev eth0"))[0]["drops"]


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

    def __init__(self, name, cleanup):
        self.name = name
        self.cleanup = cleanup
        self.meetings = itertools.count()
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


def plain(scene):
    with scene.endpoint() as endpoint:
        exchange(endpoint, "link", 1)
        before = packets_received()
        scene.meet()
        # One way only, since acknowledgements count as packets too.
        if HOST == 0:
            endpoint.isend("w", tensor(COUNTED_SIZE, 0)).wait(PATIENCE)
            intact = None
        else:
            intact = np.array_equal(endpoint.recv("w", timeout=PATIENCE), tensor(COUNTED_SIZE, 0))
        sockets = run("ss --no-header --tcp --info --numeric")
        return {
            "transport": transport(endpoint),
            "size": COUNTED_SIZE,
            "intact": intact,
            "packets": packets_received() - before,
            "tcp_bytes": [int(it) for it in re.findall(r"bytes_received:(\d+)", sockets)],
        }


def lossy(scene):
    os.environ["RDMA_QP_TIMEOUT"] = "14"
    scene.cleanup.callback(os.environ.pop, "RDMA_QP_TIMEOUT")
    with scene.endpoint() as endpoint:
        exchange(endpoint, "link", 1)
        scene.add_netem("loss 2%")
        scene.meet()
        intact = {
            f"{size} {into_out}": exchange(endpoint, f"w{size}", size, into_out=into_out)
            for size in LOSSY_SIZES
            for into_out in (False, True)
        }
        return {"transport": transport(endpoint), "intact": intact, "dropped": packets_dropped()}


def drop_full_sized_packets(scene):
    """As a switch with a small MTU does: without a word to the sender, and sparing TCP."""
    # A queue shorter than a packet never takes it, and netem hides that from the driver.
    scene.add_netem()
    run("tc qdisc add dev eth0 parent 1:1 bfifo limit 1000")
    route = f"{ADDRESSES[OTHER]} dev eth0 advmss 400"
    scene.change(f"ip route add {route}", undo=f"ip route del {route}")
    scene.change("ip link set eth0 gso_max_segs 1", undo="ip link set eth0 gso_max_segs 65535")


def narrow(scene):
    drop_full_sized_packets(scene)
    facts = {"transports": [], "intact": []}
    # Twice, to see that the second is not logged. A sixth of peer_timeout goes on each route.
    for _ in range(2):
        with scene.endpoint(peer_timeout=12) as endpoint:
            facts["intact"].append(exchange(endpoint, "w", 10_000))
            facts["transports"].append(transport(endpoint))
    return facts | {"dropped": packets_dropped()}


def insisting(scene):
    drop_full_sized_packets(scene)
    with scene.endpoint(transport="verbs", peer_timeout=12) as endpoint:
        return {"error": error_of(lambda: endpoint.recv("w", OTHER, timeout=PATIENCE))}


def cut(scene):
    """Host 1 sees its port go down, and host 0 only silence."""
    payload = np.zeros(CUT_SIZE, np.uint8)
    with scene.endpoint(transport="verbs", peer_timeout=CUT_PEER_TIMEOUT) as endpoint:
        exchange(endpoint, "link", 1)
        before = packets_received()
        if HOST == 0:
            transfer = endpoint.isend("w", payload)
        else:
            transfer = endpoint.irecv("w", OTHER, out=payload)
            scene.until(lambda: packets_received() > before + 500)
            scene.change("ip link set eth0 down", undo="ip link set eth0 up")
        scene.meet()
        start = time.monotonic()
        facts = {
            "error": error_of(lambda: transfer.wait(PATIENCE)),
            "seconds": time.monotonic() - start,
            "peer_timeout": CUT_PEER_TIMEOUT,
            "packets": packets_received() - before,
            "size": CUT_SIZE,
        }
        scene.meet()
        run("ip link set eth0 up")
        scene.until(lambda: f"worker:{OTHER}" in endpoint.alive)
        facts["intact_afterwards"] = exchange(endpoint, "again", 200_000)
        return facts | {"transport_afterwards": transport(endpoint)}


def play(script):
    warnings = logging.handlers.BufferingHandler(capacity=10_000)
    warnings.setLevel(logging.WARNING)
    logger = logging.getLogger("rdma_transport")
    start = time.monotonic()
    try:
        with contextlib.ExitStack() as cleanup:
            logger.addHandler(warnings)
            cleanup.callback(logger.removeHandler, warnings)
            facts = script(Scene(script.__name__, cleanup))
    except Exception:
        (OUT / f"{script.__name__}.failed").touch()
        facts = {"failure": traceback.format_exc()}
    facts["warnings"] = [record.getMessage() for record in warnings.buffer]
    (OUT / f"{script.__name__}-{HOST}.json").write_text(json.dumps(facts))
    print(f"{script.__name__} took {time.monotonic() - start:.1f} s")


if __name__ == "__main__":
    for script in (plain, lossy, narrow, insisting, cut):
        play(script)
