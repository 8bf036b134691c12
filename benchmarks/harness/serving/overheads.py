"""What resharding costs in bytes: those that a reader receives, and the publisher's memory."""

import contextlib
import functools
from multiprocessing.connection import Connection

import numpy as np

import rdma_transport as rt
from harness import footprint
from harness.serving.cases import SOURCE, Memory, Times, run_ends
from harness.serving.ours import alone, state_dict
from rdma_transport.bench._contender import LOOPBACK, Array
from rdma_transport.bench._errors import BenchError

PUBLISHERS, READERS = 4, 8


def _shards(wholes: list[Array], axis: int, part: int, parts: int) -> list[rt.Shard]:
    """Dense copies of one part of each tensor. Vectors are split along their only axis."""
    shards = []
    for whole in wholes:
        along = min(axis, whole.ndim - 1)
        split = np.array_split(whole, parts, along)
        offset = [0] * whole.ndim
        offset[along] = sum(it.shape[along] for it in split[:part])
        shards.append(rt.Shard(split[part].copy(), offset, whole.shape))
    return shards


def _blank(shards: list[rt.Shard]) -> list[rt.Shard]:
    return [rt.Shard(np.zeros_like(it.tensor), it.offset, it.shape) for it in shards]


def _check(found: list[rt.Shard], expected: list[rt.Shard]) -> None:
    for index, (mine, right) in enumerate(zip(found, expected, strict=True)):
        if mine.tensor.tobytes() != right.tensor.tobytes():
            raise BenchError(f"a reader has wrong data in its shard of tensor {index}")


def received_over_shard(link: str) -> float:
    """The most for any reader, when publishers hold rows and readers want columns."""
    wholes, ratios = Memory.of("resnet", SOURCE).tensors, []
    with contextlib.ExitStack() as endpoints:
        publishers = [endpoints.enter_context(alone(link)) for _ in range(PUBLISHERS)]
        for part, publisher in enumerate(publishers):
            publisher.publish("policy", state_dict(_shards(wholes, 0, part, PUBLISHERS)))
        for part in range(READERS):
            expected = _shards(wholes, 1, part, READERS)
            out = _blank(expected)
            with alone(link) as me:
                sources = [me.connect(it.listen(f"{LOOPBACK}:0")) for it in publishers]
                me.fetch("policy", sources, out=state_dict(out))
                received = sum(it["bytes_received"] for it in me.stats()["peers"].values())
            _check(out, expected)
            ratios.append(received / sum(it.tensor.nbytes for it in out))
    return max(ratios)


def _publish(link: str, pipe: Connection) -> Times:
    state = state_dict(Memory.of("resnet", SOURCE).tensors)
    rise = footprint.watch_peak()
    with alone(link) as me:
        pipe.send(me.listen(f"{LOOPBACK}:0"))
        pipe.recv()
        with me.publish("policy", state):
            pipe.recv()
    return {"bytes": rise()}


def _read_at_once(link: str, pipe: Connection) -> Times:
    wholes, address = Memory.of("resnet", SOURCE).tensors, pipe.recv()
    # Two replicas that want everything, and three that have two ranks.
    parts = [(0, 1)] * 2 + [(0, 2), (1, 2)] * 3
    expected = {part: _shards(wholes, 1, *part) for part in set(parts)}
    outs = [_blank(expected[part]) for part in parts]
    with contextlib.ExitStack() as endpoints:
        fetches = []
        for out in outs:
            me = endpoints.enter_context(alone(link))
            fetches.append(me.ifetch("policy", me.connect(address), out=state_dict(out)))
        pipe.send(None)
        rt.wait_all(fetches)
        pipe.send(None)
    for out, part in zip(outs, parts, strict=True):
        _check(out, expected[part])
    return {}


def publisher_memory(link: str) -> float:
    """How far its resident memory rose with eight readers, the endpoint and its links included."""
    ends = functools.partial(_publish, link), functools.partial(_read_at_once, link)
    return run_ends(*ends)["bytes"]
