"""The scenes of test_two_cards.py. Host 0 sends, and the handshake goes over the first cable."""

import contextlib
import json
import os
import subprocess
import sys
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
)

import rdma_transport as rt

SIZE = 32 << 20
CARDS = (0, 1)
MESSAGES = 40
PAYLOAD = tensor(SIZE, 0)


def lanes(endpoint):
    return endpoint.stats()["peers"][f"worker:{OTHER}"]["lanes"]


def devices(endpoint):
    return [lane["device"] for lane in lanes(endpoint)]


def states(endpoint):
    return [lane["up"] for lane in lanes(endpoint)]


@contextlib.contextmanager
def linked(scene, **settings):
    with scene.endpoint(**settings) as endpoint:
        exchange(endpoint, "link", 1)
        yield endpoint


def shape(card, options):
    """A queue of the same kind is changed in place, and keeps its packets."""
    run(f"tc qdisc replace dev eth{card} root handle 1: netem {options}")


def unshape(card):
    shape(card, "rate 0bit")


def queue(card):
    return json.loads(run(f"tc -statistics -json qdisc show dev eth{card}"))[0]


def cross(scene, endpoint, in_the_middle=None, out=None):
    """Moves PAYLOAD, and small tensors both ways. The cables are slow until the middle."""
    out = np.zeros(SIZE, np.uint8) if out is None else out
    before = [packets_received(card) for card in CARDS]
    for card in CARDS if in_the_middle else ():
        shape(card, "rate 16mbit")
    scene.meet()
    large = endpoint.irecv("large", OTHER, out=out) if HOST else endpoint.isend("large", PAYLOAD)
    facts = {}
    if in_the_middle:
        if HOST:
            scene.until(lambda: all(packets_received(it) > before[it] + 100 for it in CARDS))
        scene.meet()
        in_the_middle()
        facts["under_way"] = not large.done()
        scene.meet()
        for card in CARDS:
            if "rate" in queue(card)["options"]:
                unshape(card)
    small = [endpoint.isend("small", number) for number in range(MESSAGES)]
    order = [int(endpoint.recv("small", OTHER, timeout=PATIENCE)) for _ in small]
    rt.wait_all([large, *small], PATIENCE)
    return facts | {
        "intact": order == list(range(MESSAGES)) and (not HOST or np.array_equal(out, PAYLOAD)),
        "packets": [packets_received(card) - before[card] for card in CARDS],
    }


def striped(scene):
    with linked(scene) as endpoint:
        crossings = [cross(scene, endpoint), cross(scene, endpoint, out=rt.empty(SIZE, np.uint8))]
        return {"crossings": crossings, "lanes": lanes(endpoint), "size": SIZE}


def narrowed(scene):
    """Settings at one end, or at both, that leave one card."""
    cases = {"rails": {"rails": 1}, "interface": {"interface": "eth1"}} if HOST else {}
    cases["exclusion"] = {"verbs_device": "^rxe0"}
    found = {}
    for name in ("rails", "interface", "exclusion"):
        scene.move()
        with linked(scene, **cases.get(name, {})) as endpoint:
            found[name] = devices(endpoint) if exchange(endpoint, "w", 400_000) else None
    return {"devices": found}


def silent_from_the_start(scene):
    shape(1, "loss 100%")
    scene.cleanup.callback(unshape, 1)
    with linked(scene) as endpoint:
        return {"devices": devices(endpoint)}


def two_ranks_on_each_host(scene):
    """Each sends to its like on the other host, before and after the first cable is pulled."""
    cluster = {"worker": [f"{host}:{6000 + it}" for host in ADDRESSES for it in CARDS]}
    members = [rt.Endpoint(cluster, rank=2 * HOST + it, timeout=PATIENCE) for it in CARDS]
    part = PAYLOAD[: 1 << 20]

    def swap(me, peer):
        send = me.isend("w", part, peer)
        assert np.array_equal(me.recv("w", peer), part)
        send.wait()
        cards = me.stats()["peers"][f"worker:{peer}"]["lanes"]
        return {it["device"]: it["bytes_sent"] // part.size for it in cards}

    for me in members:
        scene.cleanup.callback(me.close, 5)
    scene.meet()
    facts = {"before": [swap(me, me.rank ^ 2) for me in members]}
    facts["unlike"] = [swap(me, me.rank ^ 3) for me in members[:: -1 if HOST else 1]]
    scene.meet()
    if HOST:
        scene.change("ip link set eth0 down", undo="ip link set eth0 up")
    scene.meet()
    facts["after"] = [swap(me, me.rank ^ 2) for me in members]
    scene.meet()
    return facts


def outage(scene, endpoint, host, card, command, undo):
    def do(text):
        return host == HOST and run(text.format(f"eth{card}"))

    def interrupt():
        # A card that was lost and taken back before now does not count for this outage.
        scene.until(lambda: all(states(endpoint)))
        scene.warnings.clear()
        scene.meet()
        do(command)

    facts = cross(scene, endpoint, interrupt)
    scene.until(lambda: not all(states(endpoint)))
    facts |= {"card": card, "states": states(endpoint)}
    facts["lanes_down"] = [rt.totals()[it] for it in ("lanes_down", "lanes")]
    scene.meet()
    do(undo)
    scene.until(lambda: all(states(endpoint)))
    return facts | {"warnings": [record.getMessage() for record in scene.warnings]}


def cables_pulled(scene):
    commands = "ip link set {} down", "ip link set {} up"
    with linked(scene) as endpoint:
        rounds = [(host, card) for host in (0, 1) for card in CARDS]
        return {"outages": [outage(scene, endpoint, *it, *commands) for it in rounds]}


def paths_silenced(scene):
    commands = [f"tc qdisc change dev {{}} root netem rate 0bit {it}" for it in ("loss 100%", "")]
    with linked(scene) as endpoint:
        return {"outages": [outage(scene, endpoint, card, card, *commands) for card in CARDS]}


def held_back(scene):
    """`out` stays registered, and the second cable delivers long after the transfer has ended."""
    out = rt.empty(SIZE, np.uint8)
    with linked(scene) as endpoint:
        facts = cross(scene, endpoint, lambda: HOST or shape(1, "rate 0bit delay 15s"), out)
        out[:] = 0
        scene.meet()
        if not HOST:
            facts["bytes_held"], sent = queue(1)["backlog"], queue(1)["bytes"]
            scene.until(lambda: queue(1)["bytes"] >= sent + facts["bytes_held"])
            unshape(1)
        scene.meet()
        return facts | {"touched": bool(out.any())}


def throttled(scene):
    shape(0, "rate 4mbit")
    scene.cleanup.callback(unshape, 0)
    with linked(scene) as endpoint:
        return cross(scene, endpoint)


def closed_without_the_first_cable(scene):
    endpoint = rt.Endpoint(scene.cluster, rank=HOST)
    scene.cleanup.callback(endpoint.close, 0)
    scene.meet()
    exchange(endpoint, "link", 1)
    if HOST:
        scene.change("ip link set eth0 down", undo="ip link set eth0 up")
    scene.meet()
    if HOST:
        intact = np.array_equal(endpoint.recv("last", timeout=PATIENCE), PAYLOAD[: 1 << 20])
        facts = {"intact": intact, "error": error_of(lambda: endpoint.recv("more", OTHER))}
    else:
        endpoint.isend("last", PAYLOAD[: 1 << 20])
        start = time.monotonic()
        endpoint.close(PATIENCE)
        facts = {"outlasted_the_peer_timeout": time.monotonic() - start > 30}
    scene.meet()
    return facts


def both_cables_pulled(scene):
    with linked(scene, peer_timeout=6) as endpoint:
        for card in CARDS if HOST else ():
            scene.change(f"ip link set eth{card} down", undo=f"ip link set eth{card} up")
        return {"error": error_of(lambda: endpoint.recv("w", OTHER, timeout=PATIENCE))}


def verified(scene):
    """`doctor --verify`, as a launcher would start it. It has no fault, but fewer sizes."""
    config = {"cluster": scene.cluster, "task": {"type": "worker", "index": HOST}}
    doctor = [sys.executable, Path(__file__).parents[1] / "doctor/planting.py", "only:verbs"]
    scene.meet()
    done = subprocess.run(
        [*doctor, "--json", "--timeout", "300"],
        env=os.environ | {"TF_CONFIG": json.dumps(config)},
        stdout=subprocess.PIPE,
        text=True,
    )
    return {"status": done.returncode, "output": done.stdout}


SCENES = [verified, striped, narrowed, cables_pulled, paths_silenced, held_back, throttled]
SCENES += [two_ranks_on_each_host, silent_from_the_start]
SCENES += [closed_without_the_first_cable, both_cables_pulled]

if __name__ == "__main__":
    for script in SCENES:
        if script.__name__ in sys.argv or len(sys.argv) == 1:
            play(script)
