"""Runs in each of two guests, and writes down what happened for test_two_hosts.py to judge."""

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
from rdma_transport._cluster import rdma

HOST = int(os.environ["SOFTROCE_HOST"])
OTHER = 1 - HOST
OUT = Path(os.environ["SOFTROCE_OUT"])
ADDRESSES = os.environ["SOFTROCE_ADDRESSES"].split(",")
PATIENCE = 90

COUNTED_SIZE = 2 << 20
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


def tcp_segments_received():
    rows = [line.split() for line in Path("/proc/net/snmp").read_text().splitlines()]
    names, counts = (row for row in rows if row[0] == "Tcp:")
    return int(counts[names.index("InSegs")])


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
    facts = {"size": COUNTED_SIZE}
    payload = tensor(COUNTED_SIZE, 0)
    with scene.endpoint() as endpoint:
        exchange(endpoint, "link", 1)
        segments = tcp_segments_received()
        # One way at a time, since acknowledgements count as packets too.
        for sender in (0, 1):
            before = packets_received()
            scene.meet()
            if sender == HOST:
                endpoint.isend("w", payload).wait(PATIENCE)
            else:
                facts["intact"] = np.array_equal(endpoint.recv("w", timeout=PATIENCE), payload)
                facts["packets"] = packets_received() - before
        return facts | {
            "transport": transport(endpoint),
            "port_mtu": rdma.list_ports()[0].mtu,
            "tcp_segments": tcp_segments_received() - segments,
        }


def strided(array):
    spread = np.zeros(2 * array.size, array.dtype)[::2]
    spread[:] = array
    return spread


def in_pool(array):
    pooled = rt.empty(array.shape, array.dtype)
    pooled[:] = array
    return pooled


# What each makes of the source and of `out`, and the size.
PATHS = {
    "eager": (np.copy, None, 5000),
    "largest eager": (np.copy, np.copy, 8192),
    "from slots into the pool": (np.copy, None, 50_000),
    "streamed into a small out": (np.copy, np.copy, 50_000),
    "registered for the transfer": (np.copy, np.copy, 300_001),
    "between registered buffers": (in_pool, in_pool, (1 << 20) + 1),
    "from strides": (strided, None, 200_000),
    "into strides": (np.copy, strided, 200_000),
}


def travel(endpoint, path, receiver_first):
    make_source, make_out, size = PATHS[path]
    out = make_out(np.zeros(size, np.uint8)) if make_out else None
    starts = {
        "recv": lambda: endpoint.irecv(path, OTHER, out=out),
        "send": lambda: endpoint.isend(path, make_source(tensor(size, [size, HOST]))),
    }
    transfers = {}
    for name in sorted(starts, reverse=not receiver_first):
        transfers[name] = starts[name]()
        # The link keeps order, so the other's request or header has come when this has.
        exchange(endpoint, "after", 1)
    got, _ = rt.wait_all([transfers["recv"], transfers["send"]], PATIENCE)
    return np.array_equal(got, tensor(size, [size, OTHER]))


def paths(scene):
    with scene.endpoint() as endpoint:
        intact = {
            f"{path}, {first} first": travel(endpoint, path, first == "receiver")
            for path in PATHS
            for first in ("sender", "receiver")
        }
        return {"transport": transport(endpoint), "intact": intact}


def lossy(scene):
    # Half the default's second for each lost last packet. Less would not outlast a paused guest.
    with scene.endpoint(verbs_timeout=17) as endpoint:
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


def lowered(scene):
    drop_full_sized_packets(scene)
    with scene.endpoint(verbs_mtu=512 if HOST else None) as endpoint:
        return {"intact": exchange(endpoint, "w", 700), "transport": transport(endpoint)}


def insisting(scene):
    """The path is broken one way only."""
    if HOST == 1:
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
    for script in (plain, paths, lossy, narrow, lowered, insisting, cut):
        play(script)
