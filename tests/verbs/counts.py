"""Runs in a guest behind counting.c, and prints counts for test_counts.py.

Both ends are in this process, so the driver's counts are of the two together.
"""

import ctypes
import json
import time

import numpy as np

import rdma_transport as rt
from rdma_transport.bench import resnet50

PATIENCE = 300
LARGE = 32 << 20
REPEATS = 48


def count(name):
    return ctypes.c_ulong.in_dll(ctypes.CDLL(None), f"count_{name}").value


def staged(a, b):
    ends = ((a, b), (b, a))
    return np.array([it.stats()["peers"][peer.name]["bytes_staged"] for it, peer in ends])


def heard(endpoint, peer, message):
    return endpoint.stats()["peers"][peer.name]["received"][message]


def flush(sender, receiver):
    """The link keeps order, so what was said before has been heard when this has."""
    sender.send("flush", 0)
    receiver.recv("flush")


def state_dict(a, b):
    random = np.random.default_rng(0)
    shapes = enumerate(resnet50().shapes)
    sent = {f"layer{index}": random.random(shape, np.float32) for index, shape in shapes}
    facts = {}
    for name, out in (("out", {k: np.zeros_like(it) for k, it in sent.items()}), ("pool", None)):
        before = staged(a, b)
        got, _ = rt.wait_all([b.irecv(name, a.name, out=out), a.isend(name, sent)], PATIENCE)
        facts[name] = {
            "intact": all(np.array_equal(got[key], sent[key]) for key in sent),
            "staged": list((staged(a, b) - before) / sum(it.nbytes for it in sent.values())),
        }
    return facts


def await_message(endpoint, peer, message, before):
    while heard(endpoint, peer, message) == before:
        time.sleep(0.001)


def receiver_first(a, b, sent, out):
    before = heard(a, b, "TENSOR_REQUEST")
    receive = b.irecv("w", a.name, out=out)
    await_message(a, b, "TENSOR_REQUEST", before)
    return [receive, a.isend("w", sent)]


def sender_first(a, b, sent, out):
    before = heard(b, a, "BUFFER_REQUEST")
    send = a.isend("w", sent)
    await_message(b, a, "BUFFER_REQUEST", before)
    return [send, b.irecv("w", a.name, out=out)]


def posts_for_64_kib(a, b):
    """For each array, credit and acknowledgements included."""
    sent = np.ones(64 << 10, np.uint8)
    facts = {}
    for start in (sender_first, receiver_first):
        for name, out in (("out", np.zeros_like(sent)), ("pool", None)):
            before = count("posts")
            for _ in range(REPEATS):
                rt.wait_all(start(a, b, sent, out), PATIENCE)
            facts[f"{start.__name__} {name}"] = (count("posts") - before) / REPEATS
    return facts


def large_array(a, b):
    """Into memory that is registered already, so that all registrations are the sender's."""
    sent = np.arange(LARGE // 8)
    out = rt.empty(sent.shape, sent.dtype)
    rt.wait_all([b.irecv("warm", a.name, out=out), a.isend("warm", -sent)], PATIENCE)
    receive = b.irecv("large", a.name, out=out)
    flush(b, a)
    writes, registrations = count("writes"), count("registrations")
    send = a.isend("large", sent)
    facts = {"writes at return": count("writes") - writes}
    rt.wait_all([receive, send], PATIENCE)
    return facts | {
        "intact": np.array_equal(out, sent),
        "registrations": count("registrations") - registrations,
        "writes at last registration": count("writes_at_registration") - writes,
    }


def pages(a, b):
    """Of 16 KiB, from one cache to another. The first round registers what lasts."""
    cache = np.random.default_rng(0).integers(1, 256, (1024, 16 << 10), np.uint8)
    out = np.zeros_like(cache)
    order = np.random.default_rng(1).permutation(len(cache))

    def move(chosen):
        for _ in range(2):
            out[:] = 0
            before, registrations = staged(a, b), count("registrations")
            receive = b.irecv("pages", a.name, out=rt.Rows(out, chosen[::-1]))
            rt.wait_all([receive, a.isend("pages", rt.Rows(cache, chosen))], PATIENCE)
        return {
            "intact": np.array_equal(out[chosen[::-1]], cache[chosen]),
            "staged": (staged(a, b) - before).tolist(),
            "registrations": count("registrations") - registrations,
        }

    facts = {"half": move(order[:512]), "three": move([0, 1000, 500])}
    with rt.register(cache), rt.register(out):
        return facts | {"three, registered": move([0, 1000, 500])}


def main():
    cluster = {"worker": ["127.0.0.1:5000", "127.0.0.1:5001"]}
    # A heartbeat would be counted as a tensor's work.
    settings = {"transport": "verbs", "timeout": PATIENCE, "peer_timeout": 10**6}
    with (
        rt.Endpoint(cluster, rank=0, **settings) as a,
        rt.Endpoint(cluster, rank=1, **settings) as b,
    ):
        flush(a, b)
        flush(b, a)
        scenes = (posts_for_64_kib, large_array, state_dict, pages)
        print(json.dumps({scene.__name__: scene(a, b) for scene in scenes}))


if __name__ == "__main__":
    main()
