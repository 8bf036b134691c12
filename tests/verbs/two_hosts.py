"""The scenes of test_two_hosts.py."""

import json
import time
from pathlib import Path

import numpy as np
from scenes import (
    ADDRESSES,
    HOST,
    OTHER,
    PATIENCE,
    error_of,
    exchange,
    packets_received,
    play,
    run,
    tensor,
    transport,
)

import rdma_transport as rt
from rdma_transport._cluster import rdma

COUNTED_SIZE = 2 << 20
# Either side of a packet, an eager tensor, a tensor worth registering, and one write.
LOSSY_SIZES = [0, 1, *(edge + by for edge in (1024, 8192, 128 << 10) for by in (-1, 0, 1))]
LOSSY_SIZES += [70_001, (1 << 20) + 1]
CUT_SIZE = 64 << 20
CUT_PEER_TIMEOUT = 8


def tcp_segments_received():
    rows = [line.split() for line in Path("/proc/net/snmp").read_text().splitlines()]
    names, counts = (row for row in rows if row[0] == "Tcp:")
    return int(counts[names.index("InSegs")])


def packets_dropped():
    return json.loads(run("tc -statistics -json qdisc show dev eth0"))[0]["drops"]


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


if __name__ == "__main__":
    for script in (plain, paths, lossy, narrow, lowered, insisting, cut):
        play(script)
