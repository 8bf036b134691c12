"""Readers and publishers that freeze, die or hold the GIL, in other processes."""

import contextlib
import ctypes
import logging
import random
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import rdma_transport as rt
from support import SLOWNESS, assert_same, eventually, pattern

HUGE = (64 << 20) // SLOWNESS


def is_waiting(fetch):
    with pytest.raises(rt.TransferTimeoutError) as caught:
        fetch.wait(0.01)
    return "not published" in str(caught.value)


def alone(link, **settings):
    patient = {"timeout": 20 * SLOWNESS, "peer_timeout": 30 * SLOWNESS}
    return rt.Endpoint(rank=0, size=1, transport=link, **{**patient, **settings})


def _read_once(parent, link, address, stop_itself):
    with alone(link) as me:
        out = np.zeros(HUGE, np.uint8)
        fetch = me.ifetch("policy", me.connect(address), out=out)
        eventually(lambda: is_waiting(fetch))
        parent.say()
        if stop_itself:
            while not (out[0] or fetch.done()):
                pass
            signal.raise_signal(signal.SIGSTOP)
        try:
            return np.unique(fetch.wait(3 * SLOWNESS)).tolist()
        except rt.TransportError as error:
            return type(error).__name__


@pytest.mark.parametrize("when", ["with its lease", "while it reads"])
def test_a_frozen_reader_holds_close_no_longer_than_its_time_out(
    endpoint, remote, link, when, caplog
):
    trainer, weights = endpoint(transport=link), np.ones(HUGE, np.uint8)
    reader = remote(_read_once, link, trainer.listen("127.0.0.1:0"), when == "while it reads")
    reader.hear()
    if when == "with its lease":
        reader.freeze()
    publication = trainer.publish("policy", weights)
    if when == "while it reads":
        status = Path(f"/proc/{reader.process.pid}/status")
        eventually(lambda: "\tT (" in status.read_text())
    started = time.monotonic()
    with caplog.at_level(logging.WARNING):
        publication.close(0.2)
    assert time.monotonic() - started < 10 * SLOWNESS, "it has waited for peer_timeout"
    weights[:] = 2
    reader.thaw()
    outcome = reader.hear()
    if when == "with its lease":
        assert "has cut off readers" in caplog.text
        assert outcome == "TransferCancelledError"
    else:
        assert outcome in ([1], "TransferCancelledError", "PeerLostError")


def test_a_reader_that_dies_does_not_hold_close(endpoint, remote, link, caplog):
    trainer = endpoint(transport=link)
    reader = remote(_read_once, link, trainer.listen("127.0.0.1:0"), False)
    reader.hear()
    reader.freeze()
    publication = trainer.publish("policy", np.ones(HUGE, np.uint8))
    reader.kill()
    with caplog.at_level(logging.WARNING):
        publication.close(float("inf"))
    assert "cut off readers" not in caplog.text


def _publish_and_hold_the_gil(parent, link):
    with alone(link) as me:
        me.publish("policy", {"w": pattern(1_000_000), "b": pattern(10)})
        parent.say(me.listen("127.0.0.1:0"))
        parent.hear()
        parent.say()
        ctypes.PyDLL(None).sleep(1000)


def test_a_fetch_is_served_while_the_publisher_holds_the_gil_and_fails_by_name_once_it_dies(
    endpoint, remote, link
):
    reader, trainer = endpoint(transport=link), remote(_publish_and_hold_the_gil, link)
    name = reader.connect(trainer.hear())
    trainer.say()
    trainer.hear()
    for _ in range(20):
        assert_same(reader.fetch("policy", name)["w"], pattern(1_000_000))
    newer = reader.ifetch("policy", name, newer_than=0)
    trainer.kill()
    with pytest.raises(rt.PeerLostError, match=f"fetch of 'policy' from {name} failed") as caught:
        newer.wait()
    assert (caught.value.key, caught.value.peer) == ("policy", name)


def _publish_huge(parent, link):
    with alone(link) as me:
        me.publish("policy", np.ones(4 * HUGE, np.uint8))
        parent.say(me.listen("127.0.0.1:0"))
        parent.hear()


def test_a_publisher_that_freezes_and_wakes_cannot_touch_an_ended_fetch(endpoint, remote, link):
    reader, trainer = endpoint(transport=link), remote(_publish_huge, link)
    name, out = reader.connect(trainer.hear()), np.zeros(4 * HUGE, np.uint8)
    fetch = reader.ifetch("policy", name, out=out)
    while not (out[0] or fetch.done()):
        pass
    trainer.freeze()
    with contextlib.suppress(rt.TransferTimeoutError):
        assert rt.wait_all([fetch], timeout=0.1)[0].all()
    assert fetch.done()
    out[:] = 7
    trainer.thaw()
    with contextlib.suppress(rt.PeerLostError):
        reader.fetch("policy", name, out=rt.Shard(np.zeros(1, np.uint8), [0], out.shape))
    assert (out == 7).all()


# ---- Everything at once ----

SHAPES = {"big": (512, 1024), "small": (6, 5)}
WRONG = "bytes of two steps"


def _come_read_and_go(parent, link, addresses, seed):
    """Says the step of each result, or that it was wrong."""
    chance = random.Random(seed)
    parent.say("started")
    while True:
        with alone(link) as me:
            sources, step = [me.connect(it) for it in addresses], None
            for _ in range(chance.randint(1, 10)):
                out = {n: rt.Shard(np.zeros((s[0], 3)), (0, 1), s) for n, s in SHAPES.items()}
                fetch = me.ifetch(
                    "policy", sources, newer_than=step, out=chance.choice([out, None])
                )
                try:
                    [got] = rt.wait_all([fetch], timeout=chance.choice([0.001, 10 * SLOWNESS]))
                except (rt.TransferCancelledError, rt.TransferTimeoutError):
                    continue
                except rt.PeerLostError:
                    break
                fresh = step is None or fetch.step > step
                step = fetch.step
                same = all((getattr(it, "tensor", it) == step).all() for it in got.values())
                parent.say(step if same and fresh else WRONG)


@pytest.mark.slow
def test_no_fetch_mixes_steps_or_hangs_while_readers_come_go_freeze_and_die(endpoint, remote, link):
    trainers = [endpoint(transport=link) for _ in range(2)]
    addresses, chance, heard = [it.listen("127.0.0.1:0") for it in trainers], random.Random(1), []
    states = [
        {
            n: rt.Shard(np.zeros((s[0] // 2, s[1])), (rank * s[0] // 2, 0), s)
            for n, s in SHAPES.items()
        }
        for rank in range(2)
    ]

    def train(rank, step, pause, timeout):
        for shard in states[rank].values():
            shard.tensor[...] = step
        publication = trainers[rank].publish("policy", states[rank], step=step)
        time.sleep(pause)
        publication.close(timeout)

    def collect(reader):
        count = len(heard)
        while reader._pipe.poll():
            heard.append(reader.hear())
        return len(heard) - count

    def start():
        reader = remote(_come_read_and_go, link, addresses, chance.random())
        reader.hear()
        return reader

    with ThreadPoolExecutor(2) as pool:
        steps = iter(range(1, 10**6))

        def run_step(*timeouts):
            step = next(steps)
            plans = [
                (rank, step, chance.random() / 200, chance.choice(timeouts)) for rank in (0, 1)
            ]
            for future in [pool.submit(train, *plan) for plan in plans]:
                future.result(30 * SLOWNESS)

        readers = [start() for _ in range(2 if SLOWNESS > 1 else 3)]
        for round_ in range(max(12 // SLOWNESS, 3)):
            for _ in range(10):
                run_step(0, 0.001, 0.5)
            victim = readers.pop(0)
            victim.freeze()
            collect(victim)
            for _ in range(3):
                run_step(0, 0.02)
            victim.kill() if round_ % 3 == 2 else victim.thaw()
            readers.append(start() if round_ % 3 == 2 else victim)
        for reader in readers:
            collect(reader)
            eventually(lambda reader=reader: run_step(5 * SLOWNESS) or collect(reader))
    assert WRONG not in heard and len(set(heard)) >= 2
