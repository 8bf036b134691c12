"""What readers cost their publisher in memory."""

import re
from pathlib import Path

import numpy as np

import rdma_transport as rt
from support import SLOWNESS

READERS = 8
LIMIT = 64 << 20
# 72 MiB, so a copy of one tensor passes the limit. So does a copy of all the readers' boxes.
SHAPE = (4608, 4096)
PARTS = 2 if SLOWNESS == 1 else 8


def numbered(first):
    return np.arange(first, first + SHAPE[0] * SHAPE[1], dtype=np.uint32).reshape(SHAPE)


def resident(field):
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def _publish(parent, link):
    weights = {"by rows": numbered(0), "by columns": numbered(1)}
    # This makes the kernel forget the peak so far.
    Path("/proc/self/clear_refs").write_text("5")
    before = resident("VmRSS")
    with rt.Endpoint(rank=0, size=1, transport=link, peer_timeout=30 * SLOWNESS) as me:
        parent.say(me.listen())
        parent.hear(100)
        with me.publish("policy", weights):
            parent.hear(100)
        return resident("VmHWM") - before


def test_eight_readers_at_once_cost_the_publisher_under_64_mib(endpoint, remote, link):
    trainer = remote(_publish, link)
    address = trainer.hear()
    wholes = {"by rows": numbered(0), "by columns": numbered(1)}
    fetches, checks = [], []
    for index in range(READERS):
        reader, out = endpoint(transport=link), {}
        for axis, (name, whole) in enumerate(wholes.items()):
            part = np.split(whole, PARTS, axis)[index % PARTS]
            offset = [0, 0]
            offset[axis] = index % PARTS * part.shape[axis]
            out[name] = rt.Shard(np.zeros(part.shape, part.dtype), offset, SHAPE)
            checks.append((out[name].tensor, part))
        fetches.append(reader.ifetch("policy", reader.connect(address), out=out))
    trainer.say()
    rt.wait_all(fetches, timeout=60 * SLOWNESS)
    trainer.say()
    extra = trainer.hear()
    assert all(np.array_equal(*it) for it in checks)
    assert extra < LIMIT, f"{extra >> 20} MiB"
