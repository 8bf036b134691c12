"""Seeded fuzzing of control messages, against endpoints on loopback that the test makes.

FUZZ_SEED and FUZZ_ROUNDS make another or a longer run.
"""

import contextlib
import json
import os
import random
import socket
import struct
import tracemalloc

import pytest
from callers import (
    ENTRY,
    Talk,
    assert_all_talk,
    call,
    check_in_hello,
    frame,
    in_background,
    link_hello,
    member_hello,
    port_of,
)

import rdma_transport as rt
from support import SLOWNESS, eventually, free_ports, loopback_cluster

pytestmark = pytest.mark.slow

SEED = int(os.environ.get("FUZZ_SEED", "1"))
ROUNDS = int(os.environ.get("FUZZ_ROUNDS", "300"))

# No other address or port is among these, so nothing here can send an endpoint elsewhere.
ODD_VALUES = [
    *(None, True, False, -1, 0, 2**32, 2**64 - 1, 2**64, 10**400, 1e308, 1e-300),
    *(float("nan"), float("inf"), "", "\0", "\ud800", "%s\x1b[2J", "ff" * 16, "x" * 30_000),
    *("hello", "refuse", "busy", "secret", "config", [], [[]], [None], ["shm"], [{}], {}),
    json.loads("[" * 500 + "]" * 500),
]
LINK_MESSAGES = [
    {"type": "resume", "seen": 0},
    {"type": "step", "problem": "", "address": ""},
    {"type": "step", "problem": "", "address": "22" * 32},
    {"type": "step", "problem": "no"},
    {"type": "step", "problem": "", "routes": [{"gid": "00" * 16, "roce": 2}]},
]


def damage_fields(chance, message):
    name = chance.choice(list(message))
    if chance.random() < 0.2:
        return {key: value for key, value in message.items() if key != name}
    if (
        isinstance(message[name], list)
        and isinstance(message[name][0], dict)
        and chance.random() < 0.7
    ):
        return {**message, name: [damage_fields(chance, message[name][0]), *message[name][1:]]}
    return {**message, name: chance.choice(ODD_VALUES)}


def damage(chance, message):
    if chance.random() < 0.7:
        return frame(json.dumps(damage_fields(chance, message)).encode())
    body = json.dumps(message).encode()
    cut = chance.randrange(len(body))
    return chance.choice(
        [
            frame(body[:cut]),
            frame(body)[:cut],
            frame(body[:cut] + chance.choice([b"\xff", b"\0", b'"', b"}", b"\\"]) + body[cut:]),
            frame(b"[" * 60_000),
            frame(b'{"version":' + b"9" * 60_000 + b"}"),
            frame(b""),
            b"RDMT" + struct.pack("<I", chance.choice([65_537, 2**30, 2**32 - 1])) + body,
            chance.randbytes(cut),
        ]
    )


def play(chance, talk, messages):
    """Says all the messages with one of them damaged, and waits to be dropped."""
    pieces = [frame(json.dumps(message).encode()) for message in messages]
    place = chance.choice([0, chance.randrange(len(messages))])
    pieces[place] = damage(chance, messages[place])
    with talk:
        with contextlib.suppress(ConnectionError):
            talk.socket.sendall(b"".join(pieces))
        talk.finish()


@pytest.fixture
def chance():
    """Also fails the test if any of it made Python allocate much."""
    tracemalloc.start()
    yield random.Random(SEED)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 32 << 20


@pytest.mark.parametrize("length", [65_537, 2**32 - 1])
def test_an_oversized_message_is_dropped_unread(endpoint, length):
    cluster = loopback_cluster()
    endpoint(cluster, rank=0, peer_timeout=600)
    with call(cluster["worker"][0]) as talk:
        talk.socket.sendall(b"RDMT" + struct.pack("<I", length))
        assert talk.hear_the_rest() == []


@pytest.mark.parametrize("secret", [None, "s"])
def test_damaged_calls_for_a_link(endpoint, chance, caplog, secret):
    cluster = loopback_cluster(3)
    members = [endpoint(cluster, rank=rank, secret=secret, auth=bool(secret)) for rank in (0, 1)]
    assert_all_talk(members)
    proofs = (
        [{"type": "proof", "proof": "00" * 32, "others": [{"proof": "11" * 32}]}] if secret else []
    )
    for _ in range(ROUNDS):
        transports = chance.choice([["shm", "verbs", "tcp"], ["verbs"], ["tcp"]])
        hello = link_hello(cluster, 2, secret=bool(secret), transports=transports)
        play(chance, call(cluster["worker"][0]), [hello, *proofs, *LINK_MESSAGES])
        play(chance, call(cluster["worker"][0]), [{**hello, "probe": True}])
    assert "lost worker:1" not in caplog.text
    members.append(endpoint(cluster, rank=2, secret=secret, auth=bool(secret)))
    members[2].send("here", 0, 0)
    eventually(lambda: "worker:2" in members[0].alive)
    assert_all_talk(members)


def test_damaged_answers_to_a_call_for_a_link(endpoint, chance):
    cluster = loopback_cluster()
    with socket.create_server(("127.0.0.1", port_of(cluster["worker"][1]))) as listener:
        listener.settimeout(20 * SLOWNESS)
        for _ in range(ROUNDS // 3):
            with rt.Endpoint(cluster, rank=0, auth=False) as me:
                me.irecv("x", 1)
                refusal = {"type": "refuse", "cause": "busy", "reason": "no"}
                messages = [member_hello(1), {"type": "accept"}, *LINK_MESSAGES]
                play(
                    chance, Talk(listener.accept()[0]), chance.choice([messages] * 5 + [[refusal]])
                )
                me.send("alive", 5, 0)
                assert me.recv("alive", 0) == 5
                me.close(0)
            hang_up_on_waiting_calls(listener)


def hang_up_on_waiting_calls(listener):
    listener.setblocking(False)
    with contextlib.suppress(BlockingIOError):
        while True:
            listener.accept()[0].close()
    listener.settimeout(20 * SLOWNESS)


def test_damaged_check_ins_before_and_after_the_cluster_forms(endpoint, chance):
    port, unused = free_ports(2)
    root = f"127.0.0.1:{port}"

    def start(rank):
        return in_background(
            endpoint, rank=rank, size=3, root=root, connect_timeout=100, auth=False
        )

    def fuzz(rounds):
        for _ in range(rounds):
            play(chance, call(root), [check_in_hello(1, 3, unused)])

    starting = [start(0)]
    fuzz(ROUNDS // 2)
    members = [it.result() for it in [*starting, start(1), start(2)]]
    assert_all_talk(members)
    fuzz(ROUNDS // 2)
    assert_all_talk(members)


def test_damaged_answers_from_a_root(chance):
    (unused,) = free_ports(1)
    entries = [{**ENTRY, "port": unused}] * 2
    hello = {"type": "hello", "version": 2, "nonce": "00" * 16, "secret": False}
    table = {"type": "address_table", "token": "44" * 16, "entries": entries}
    waiting = {"type": "waiting", "absent": [0], "count": 1, "last": False}
    outcomes = set()
    with socket.create_server(("127.0.0.1", 0)) as listener:
        root = f"127.0.0.1:{listener.getsockname()[1]}"
        listener.settimeout(0.005)

        def check_in():
            try:
                rt.Endpoint(rank=1, size=2, root=root, connect_timeout=60, auth=False).close(0)
            except (rt.ConfigError, rt.PeerLostError):
                return "refused"
            return "joined"

        for _ in range(ROUNDS // 6):
            checking_in = in_background(check_in)
            while not checking_in.done():
                with contextlib.suppress(TimeoutError):
                    talk = Talk(listener.accept()[0])
                    messages = chance.choice([[hello, waiting, table], [table]])
                    if len(messages) == 1:
                        talk.say(hello)
                    play(chance, talk, messages)
            outcomes.add(checking_in.result())
    assert outcomes == {"refused", "joined"}
