"""Kills, freezes, cancels and aborts at random. CHAOS_SEED and CHAOS_ROUNDS vary the run."""

import collections
import itertools
import os
import random
import time

import pytest
from chaos_worker import SIZES, ChaosWorker
from holdings import holdings, memory
from remote_process import PEER_TIMEOUT, SMALL, await_link, give, take

import rdma_transport as rt
from support import SLOWNESS, eventually, loopback_cluster

SEED = int(os.environ.get("CHAOS_SEED", 1))
ROUNDS = int(os.environ.get("CHAOS_ROUNDS", 3 if SLOWNESS == 1 else 1))
SIZE = 3
SETTINGS = {"peer_timeout": PEER_TIMEOUT, "max_buffered_bytes": 4 * SIZES[-1]}


def begin(me, life):
    me.chaos_worker = ChaosWorker(me, SEED, life)


def report(me):
    return me.chaos_worker.report()


def stop(me):
    return vars(me).pop("chaos_worker").stop()


def measure(me):
    return holdings(), memory("RssAnon", "RssShmem")


def share(me):
    rt.empty(1)


def close(me):
    me.close(0)


def link_all(members):
    for (src, sender), (dst, receiver) in itertools.permutations(enumerate(members), 2):
        sender.ask(give, "calm", dst, SMALL)
        receiver.ask(take, "calm", src, SMALL)


def check(reports):
    """Every tensor came at most once, in order, and not if its send was cancelled."""
    received, withdrawn, endings = set(), set(), collections.Counter()
    for receives, cancelled_sends, counts in reports:
        latest = {}
        for _, key, label in sorted(receives):
            channel = (label.life, key, label.step)
            assert label.serial > latest.get(channel, -1), f"{label} came out of order"
            latest[channel] = label.serial
            assert (label.life, label.serial) not in received
            received.add((label.life, label.serial))
        withdrawn.update(cancelled_sends)
        endings.update(counts)
    assert not received & withdrawn
    sizes = {int(key) for receives, _, _ in reports for _, key, _ in receives}
    print(f"seed {SEED}: {len(received)} received, {dict(endings)}")
    assert sizes == set(SIZES)
    for kind in (rt.PeerLostError, rt.StepAbortedError, rt.TransferCancelledError):
        assert endings[kind.__name__], f"the run was too calm to cause a {kind.__name__}"


def settle(members):
    for (_, one), (rank, _) in itertools.permutations(enumerate(members), 2):
        one.ask(await_link, rank)


@pytest.mark.slow
@pytest.mark.timeout((60 + 10 * ROUNDS) * SLOWNESS)
def test_chaos_leaves_no_wrong_byte_no_hang_and_no_leak(member):
    chance = random.Random(SEED)
    cluster = loopback_cluster(SIZE)
    members = [member(cluster, rank, **SETTINGS) for rank in range(SIZE)]
    # Rank 1 is never killed, so whatever it leaks adds up. It both wins and loses crossed calls.
    witness = members[1]
    link_all(members)
    # A calm life first, to see what a process keeps for good, such as an open device.
    witness.ask(share)
    witness.ask(close)
    unused, resident = witness.ask(measure)
    witness.reopen()
    settle(members)
    linked, _ = witness.ask(measure)
    lives = itertools.count()
    for one in members:
        one.ask(begin, next(lives))

    reports = []
    for _ in range(ROUNDS):
        for blow in chance.sample(["kill", "kill", "pause", "freeze"], 4):
            time.sleep(chance.uniform(0.1, 0.4) * SLOWNESS)
            rank = chance.choice([0, 2] if blow == "kill" else range(SIZE))
            if blow == "kill":
                reports.append(members[rank].ask(report))
                members[rank].kill()
                members[rank] = member(cluster, rank, **SETTINGS)
                members[rank].ask(begin, next(lives))
            else:
                members[rank].freeze()
                time.sleep(PEER_TIMEOUT * (1.3 if blow == "freeze" else chance.uniform(0, 0.5)))
                members[rank].thaw()
    reports += [one.ask(stop) for one in members]
    check(reports)

    settle(members)
    link_all(members)
    # A call that lost to another may be open for a moment longer.
    eventually(lambda: len(witness.ask(measure)[0]["descriptors"]) <= len(linked["descriptors"]))
    witness.ask(close)
    held, now_resident = witness.ask(measure)
    assert held == unused
    assert held["registrations"] == 0
    assert now_resident - resident < 4 * SIZES[-1] + (4 << 20)
