"""Members of protocol version 1 at check-in. test_handshake.py has their calls for links."""

import json
import socket
import time

import pytest
from callers import (
    PREFIX,
    Blocking,
    Plain,
    Talk,
    assert_all_talk,
    call,
    check_in_hello,
    digest,
    in_background,
    port_of,
)

import rdma_transport as rt
from rdma_transport._cluster import store as stores
from rdma_transport._cluster import version_1
from rdma_transport._members import Members
from rdma_transport._settings import read_settings
from support import SLOWNESS, eventually, free_ports

PATIENT = 30 * SLOWNESS
ADVICE = "install one release of rdma_transport on both"


def test_a_root_refuses_an_older_member_and_goes_on(endpoint, caplog):
    root = f"127.0.0.1:{free_ports(1)[0]}"
    first = in_background(endpoint, rank=0, size=2, root=root)
    with call(root) as talk:
        talk.say(check_in_hello(1, 2, port_of(root), version=1))
        (refusal,) = talk.hear_the_rest()
    reason = f"the caller speaks protocol version 1 and the answerer version 2; {ADVICE}"
    assert refusal == {"type": "refuse", "cause": "config", "reason": reason}
    assert reason in caplog.text
    assert_all_talk([endpoint(rank=1, size=2, root=root), first.result()])


def test_an_older_roots_refusal_is_a_config_error(endpoint):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.settimeout(PATIENT)
        root = f"127.0.0.1:{listener.getsockname()[1]}"
        starting = in_background(endpoint, rank=1, size=2, root=root)
        with Talk(listener.accept()[0]) as talk:
            reason = f"the caller speaks protocol version {talk.hear()['version']} and the answerer"
            talk.say({"type": "refuse", "cause": "config", "reason": f"{reason} version 1"})
            with pytest.raises(rt.ConfigError, match=r"version 2 and the answerer version 1"):
                starting.result()


# ---- Through a store ----


@pytest.fixture(autouse=True)
def short_interval(monkeypatch):
    monkeypatch.setattr(version_1, "INTERVAL", 0.1 * SLOWNESS)


def check_in_as_version_1(store, rank, size, torchrun):
    """Its first steps. Returns the value that is no object, on which it raises ConfigError."""

    def post(key, **fields):
        store.set(PREFIX + key, json.dumps(fields).encode())

    def look(key):
        return json.loads(store.values.get(PREFIX + key, b"{}"))

    others = [other for other in range(size) if other != rank]
    if not torchrun:
        post(f"here/{rank}", stack="s", names=digest(["worker:0"]), token="t")
        awaited = [f"here/{other}" for other in others]
    elif rank == 0:
        post(f"attempt/{size}", token="t")
        awaited = [f"t/seen/{other}" for other in others]
    else:
        attempt = eventually(lambda: look(f"attempt/{size}"), 20)
        post(f"{attempt['token']}/seen/{rank}", seen=True)
        awaited = [f"attempt/{size}"]
    return eventually(lambda: [it for it in map(look, awaited) if type(it) is not dict], 20)[0]


def start(store, rank, size, torchrun):
    members = Members([f"worker:{index}" for index in range(size)], rank)
    settings = read_settings({"connect_timeout": PATIENT})
    return in_background(stores.check_in, store, members, settings, all_restart=torchrun)


def assert_a_slow_job_checks_in(store, first, torchrun):
    starting = start(store, first, 2, torchrun)
    time.sleep(4 * version_1.INTERVAL)
    for it in (start(store, 1 - first, 2, torchrun), starting):
        it.result().listener.close()


@pytest.mark.parametrize("kind", [Plain, pytest.param(Blocking, marks=pytest.mark.slow)])
@pytest.mark.parametrize("torchrun", [False, True])
@pytest.mark.parametrize("older", [0, 1])
def test_both_sides_fail_and_the_store_serves_the_next_job(older, torchrun, kind):
    store = kind()
    newer = start(store, 1 - older, 2, torchrun)
    assert check_in_as_version_1(store, older, 2, torchrun) == "protocol version 2"
    with pytest.raises(rt.ConfigError, match=f"worker:{older} speaks protocol version 1.*{ADVICE}"):
        newer.result()
    assert_a_slow_job_checks_in(store, 1 - older, torchrun)


@pytest.mark.parametrize("torchrun", [False, True])
@pytest.mark.parametrize("older", [0, 2])
def test_every_newer_member_is_told(older, torchrun):
    store = Plain()
    newer = [start(store, rank, 3, torchrun) for rank in range(3) if rank != older]
    time.sleep(2 * version_1.INTERVAL)
    check_in_as_version_1(store, older, 3, torchrun)
    for it in newer:
        with pytest.raises(rt.ConfigError, match=f"worker:{older} speaks protocol version 1"):
            it.result()


@pytest.mark.parametrize("torchrun", [False, True])
@pytest.mark.parametrize("first", [0, 1])
def test_the_keys_of_an_older_job_that_checked_in_refuse_nobody(first, torchrun):
    keys = ["here/0", "here/1", "entry/0", "entry/1", "attempt/2", "t/seen/1", "t/go"]
    store = Plain({PREFIX + key: b'{"token": "t"}' for key in keys})
    assert_a_slow_job_checks_in(store, first, torchrun)
