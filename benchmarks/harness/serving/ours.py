"""rdma_transport as a contender: a lone endpoint and its guest, with default settings."""

import contextlib
import functools
from collections.abc import Sequence
from multiprocessing.connection import Connection
from typing import Any

import numpy as np

import rdma_transport as rt
from harness.serving.cases import READER, SOURCE, Memory, Times, run_ends, time_of, time_reads
from rdma_transport.bench import _payloads
from rdma_transport.bench._contender import LOOPBACK, Array

MANY, MANY_BYTES = 37_000, 1 << 10


def alone(link: str) -> rt.Endpoint:
    return rt.Endpoint(rank=0, size=1, transport=link)


def state_dict(tensors: Sequence[Any]) -> dict[str, Any]:
    return {f"model.layers.{index}.weight": tensor for index, tensor in enumerate(tensors)}


def _value(memory: Memory) -> Any:
    if memory.pages is None:
        return state_dict(memory.tensors)
    return rt.Rows(memory.tensors[0], memory.pages)


def _serve_case(me: rt.Endpoint, reader: str, case: str) -> None:
    value = _value(Memory.of(case, SOURCE))
    with rt.register(value), contextlib.ExitStack() as published:
        if case in ("resnet", "pages"):
            published.enter_context(me.publish(case, value))
        while me.recv("more", reader):
            if case == "pages-send":
                me.send(case, value, reader)
            else:
                published.close()
                published.enter_context(me.publish(case, value))


def _read_case(me: rt.Endpoint, source: str, case: str, seconds: float) -> float:
    memory = Memory.of(case, READER)
    out, step = _value(memory), -1

    def fetch() -> None:
        me.fetch(case, source, out=out)

    def receive() -> None:
        pages = me.irecv(case, source, out=out)
        me.send("more", True, source)
        pages.wait()

    def fetch_new() -> None:
        nonlocal step
        me.send("more", True, source)
        me.fetch(case, source, newer_than=step, out=out)
        step += 1

    with rt.register(out):
        read = {"pages-send": receive, "resnet-new": fetch_new}.get(case, fetch)
        time = time_reads(read, memory, seconds)
    me.send("more", False, source)
    return time


def _source(link: str, cases: Sequence[str], pipe: Connection) -> Times:
    with alone(link) as me:
        pipe.send(me.listen(f"{LOOPBACK}:0"))
        pipe.recv()
        for case in cases:
            _serve_case(me, me.guests[0], case)
    return {}


def _reader(link: str, cases: Sequence[str], seconds: float, pipe: Connection) -> Times:
    with alone(link) as me:
        source = me.connect(pipe.recv())
        pipe.send(None)
        return {case: _read_case(me, source, case, seconds) for case in cases}


def measure(link: str, cases: Sequence[str], seconds: float) -> Times:
    return run_ends(
        functools.partial(_source, link, cases), functools.partial(_reader, link, cases, seconds)
    )


def _many_tensors() -> list[Array]:
    return [np.full(MANY_BYTES // 4, 0, np.float32) for _ in range(MANY)]


def _publish_many(link: str, pipe: Connection) -> Times:
    tensors, times = _many_tensors(), {}
    _payloads.fill(tensors, 1)
    state = state_dict(tensors)
    with alone(link) as me:
        pipe.send(me.listen(f"{LOOPBACK}:0"))
        for name in ("first publish", "next publish"):
            pipe.recv()
            with contextlib.ExitStack() as published:
                times[name] = time_of(lambda: published.enter_context(me.publish("many", state)))
                pipe.send(None)
                pipe.recv()
    return times


def _fetch_many(link: str, pipe: Connection) -> Times:
    memory, times = Memory(_many_tensors()), {}
    out = state_dict(memory.tensors)
    with alone(link) as me:
        source = me.connect(pipe.recv())
        for names in (("first fetch", "second fetch"), ("fetch of the next version",)):
            pipe.send(None)
            pipe.recv()
            for name in names:
                memory.clear()
                times[name] = time_of(lambda: me.fetch("many", source, out=out))
                memory.check()
            pipe.send(None)
    return times


def measure_many(link: str) -> Times:
    """Each call on a state dict of very many tensors, once."""
    return run_ends(functools.partial(_publish_many, link), functools.partial(_fetch_many, link))
