"""Who may have a link, and what those who may not can do to a job."""

import contextlib
import os
import socket

import pytest
from callers import (
    Talk,
    assert_all_talk,
    call,
    in_background,
    link_hello,
    member_hello,
    port_of,
    proof,
)

import rdma_transport as rt
from rdma_transport._cluster.acceptor import MOST_COMPLAINTS, MOST_STRANGERS
from support import SLOWNESS, eventually, free_ports, loopback_cluster


@pytest.fixture
def cluster():
    return loopback_cluster()


@pytest.fixture
def answer(cluster):
    """Takes the next call to worker:1."""
    with socket.create_server(("127.0.0.1", port_of(cluster["worker"][1]))) as listener:
        listener.settimeout(20 * SLOWNESS)
        yield lambda: Talk(listener.accept()[0])


# ---- Version and cluster ----


def test_a_caller_of_another_version_is_refused(endpoint, cluster, caplog):
    endpoint(cluster, rank=0)
    with call(cluster["worker"][0]) as talk:
        talk.say({"type": "hello", "version": 1})
        (refusal,) = talk.hear_the_rest()
    assert refusal["cause"] == "config"
    assert "caller speaks protocol version 1 and the answerer version 2" in refusal["reason"]
    assert refusal["reason"] in caplog.text


@pytest.mark.parametrize(
    "reply",
    [member_hello(1, version=1), {"type": "refuse", "cause": "config", "reason": "version 1"}],
)
def test_an_answerer_of_another_version_is_a_config_error(endpoint, cluster, answer, reply):
    receiving = endpoint(cluster, rank=0).irecv("x", 1)
    with answer() as talk:
        talk.hear()
        talk.say(reply)
        with pytest.raises(rt.ConfigError, match=r"no link to worker:1.*version 1"):
            receiving.wait()


def test_another_cluster_is_refused_and_goes_on(endpoint, cluster):
    members = [endpoint(cluster, rank=rank) for rank in (0, 1)]
    other = {"worker": [cluster["worker"][0], f"127.0.0.1:{free_ports(1)[0]}"]}
    with pytest.raises(rt.ConfigError, match="worker:0 at that address belongs to another cluster"):
        endpoint(other, rank=1).recv("x", 0)
    assert_all_talk(members)


@pytest.mark.parametrize("change", [{"to": "worker:1"}, {"name": "worker:0"}, {"name": "ps:0"}])
def test_a_call_with_the_wrong_names_is_refused(endpoint, cluster, change):
    endpoint(cluster, rank=0)
    with call(cluster["worker"][0]) as talk:
        talk.say(link_hello(cluster, 1, **change))
        assert [message["cause"] for message in talk.hear_the_rest()] == ["stranger"]


def test_members_that_insist_on_different_transports(endpoint, cluster):
    endpoint(cluster, rank=0, transport="shm")
    with pytest.raises(
        rt.ConfigError, match="worker:1 insists on transport tcp and worker:0 on shm"
    ):
        endpoint(cluster, rank=1, transport="tcp").recv("x", 0)


def test_an_answerer_learns_too_that_there_can_be_no_link(endpoint, cluster):
    receiving = endpoint(cluster, rank=0, transport="shm", auth=False).irecv("x", 1)
    with call(cluster["worker"][0]) as talk:
        talk.say(link_hello(cluster, 1, transports=["tcp"]))
        talk.say({"type": "resume", "seen": 0})
        talk.hear_the_rest()
    with pytest.raises(
        rt.ConfigError, match="worker:0 insists on transport shm and worker:1 on tcp"
    ):
        receiving.wait()


def test_callers_cannot_fill_the_log(endpoint, cluster, caplog):
    endpoint(cluster, rank=0)
    for number in range(2, 30):
        forged = {"type": "refuse", "cause": "secret", "reason": f"forged {number}"}
        for message in (forged, {"type": "hello", "version": number}):
            with call(cluster["worker"][0]) as talk:
                talk.say(message)
                talk.finish()
    assert len(caplog.messages) == MOST_COMPLAINTS
    assert "forged" not in caplog.text


# ---- The secret ----


def test_the_right_secret(endpoint, cluster, link, monkeypatch):
    a = endpoint(cluster, rank=0, transport=link, secret="sésame".encode())
    monkeypatch.setenv("RDMA_TRANSPORT_SECRET", "sésame\n")
    assert_all_talk([a, endpoint(cluster, rank=1, transport=link)])


@pytest.mark.parametrize(
    ("mine", "theirs", "cause"),
    [
        ("hunter2", "hunter3", "different"),
        ("hunter2", None, "caller uses the secret setting, and the answerer /.*_key"),
        (None, "hunter2", "caller uses /.*_key.*, and the answerer the secret setting"),
    ],
)
def test_a_wrong_or_missing_secret(endpoint, cluster, caplog, mine, theirs, cause):
    a, b = endpoint(cluster, rank=0, secret=mine), endpoint(cluster, rank=1, secret=theirs)
    with pytest.raises(rt.PeerLostError, match=f"{cause}.*RDMA_TRANSPORT_SECRET") as raised:
        a.recv("x", 1)
    assert raised.value.peer == "worker:1"
    eventually(lambda: "worker:1 refused a call from 127.0.0.1" in caplog.text)
    assert a.alive == b.alive == []
    assert "hunter" not in caplog.text + str(raised.value)

    b.close()
    b = endpoint(cluster, rank=1, secret=mine)
    eventually(lambda: a.alive)
    assert_all_talk([a, b])


@pytest.mark.parametrize("off", [0, 1])
def test_auth_off_on_one_side_is_refused(endpoint, cluster, off):
    a, _ = (endpoint(cluster, rank=rank, auth=rank != off) for rank in (0, 1))
    with pytest.raises(rt.PeerLostError, match=r"only one side has a secret.*auth=off"):
        a.recv("x", 1)


def test_auth_off_with_a_secret_is_an_error_that_frees_the_port(endpoint, cluster):
    with pytest.raises(rt.ConfigError, match="auth is off, yet a secret is set"):
        endpoint(cluster, rank=0, auth=False, secret="s")
    assert_all_talk([endpoint(cluster, rank=rank, auth=False) for rank in (0, 1)])


def test_by_default_a_caller_without_a_key_is_refused(endpoint, cluster):
    endpoint(cluster, rank=0)
    with call(cluster["worker"][0]) as talk:
        talk.say(link_hello(cluster, 1))
        assert [message["cause"] for message in talk.hear_the_rest()] == ["secret"]


def test_a_proof_is_as_documented_and_works_once(endpoint, cluster):
    endpoint(cluster, rank=0, secret="s")
    hello = link_hello(cluster, 1, secret=True)
    with call(cluster["worker"][0]) as talk:
        first = talk.say(hello)
        talk.hear()
        second = talk.heard
        recorded = {"type": "proof", "proof": proof(b"s", b"caller", first, second)}
        talk.say(recorded)
        assert talk.hear()["proof"] == proof(b"s", b"answerer", first, second)
        assert talk.hear()["type"] == "accept"
    with call(cluster["worker"][0]) as talk:
        talk.say(hello)
        talk.say(recorded)
        assert [message["type"] for message in talk.hear_the_rest()] == ["hello", "refuse"]


@pytest.mark.parametrize(
    "instead", [{"type": "proof", "proof": "00" * 32}, {"type": "resume", "seen": 0}]
)
def test_a_caller_without_a_proof_hears_only_hello(endpoint, cluster, instead):
    a = endpoint(cluster, rank=0, secret="s")
    with call(cluster["worker"][0]) as talk:
        talk.say(link_hello(cluster, 1, secret=True))
        talk.say(instead)
        hello, *rest = talk.hear_the_rest()
    assert set(hello) == set(member_hello(0))
    assert {message["type"] for message in rest} <= {"refuse"}
    assert a.alive == []


def test_an_answerer_that_reflects_the_proof_hears_no_more(endpoint, cluster, answer):
    receiving = endpoint(cluster, rank=0, secret="s").irecv("x", 1)
    with answer() as talk:
        assert set(talk.hear()) == set(link_hello(cluster, 0))
        talk.say(member_hello(1, secret=True))
        talk.say(talk.hear())
        assert talk.hear_the_rest() == []
    with pytest.raises(rt.PeerLostError, match="failed to prove the secret"):
        receiving.wait()


def test_an_answerer_cannot_waive_the_secret(endpoint, cluster, answer):
    receiving = endpoint(cluster, rank=0, secret="s").irecv("x", 1)
    with answer() as talk:
        talk.hear()
        talk.say(member_hello(1))
        assert talk.hear_the_rest() == []
    with pytest.raises(rt.PeerLostError, match="only one side has a secret"):
        receiving.wait()


# ---- Other users ----


def _as_nobody(parent, cluster):
    me = rt.Endpoint(cluster, rank=1, timeout=30 * SLOWNESS)
    # Only now: that user may not be able to read the modules that starting up imports.
    socket.getaddrinfo("127.0.0.1", 0)
    os.setuid(65534)
    parent.say()
    with contextlib.suppress(rt.ConfigError):
        me.send("x", me.recv("x") + 1)
    parent.hear()


@pytest.fixture
def nobody(remote, cluster):
    if os.geteuid():
        pytest.skip("becoming another user needs root")
    remote(_as_nobody, cluster).hear()


@pytest.mark.slow
def test_another_user_gets_no_shared_memory(nobody, endpoint, cluster, caplog):
    a = endpoint(cluster, rank=0)
    a.send("x", 1)
    assert a.recv("x") == 2
    assert a.stats()["peers"]["worker:1"]["transport"] != "shm"
    assert "slower than shm" in caplog.text
    assert "runs as another user" in caplog.text


@pytest.mark.slow
def test_insisting_on_shared_memory_with_another_user_fails(nobody, endpoint, cluster):
    with pytest.raises(rt.ConfigError, match=r"shm cannot be had.*another user"):
        endpoint(cluster, rank=0, transport="shm").recv("x", 1)


# ---- Probes, silence and crossed calls ----


@pytest.mark.parametrize("secret", [None, "s"])
def test_probes_and_silent_callers_disturb_nothing(endpoint, cluster, caplog, secret):
    a, b = (endpoint(cluster, rank=rank, secret=secret, peer_timeout=600) for rank in (0, 1))
    with contextlib.ExitStack() as silent:
        for _ in ("before the link", "beside it"):
            for address in cluster["worker"]:
                call(address).__exit__()
                silent.enter_context(call(address))
                silent.enter_context(call(address)).socket.sendall(b"RDMT\x10\0\0\0{")
                with call(address) as probe:
                    probe.socket.sendall(b"GET /healthz HTTP/1.1\r\nHost: localhost\r\n\r\n")
                    assert probe.hear_the_rest() == []
            assert_all_talk([a, b])
        a.close()
    assert "call" not in caplog.text


def test_a_caller_that_owes_its_proof_does_not_hold_the_name(endpoint, cluster):
    members = [endpoint(cluster, rank=rank, secret="s", peer_timeout=600) for rank in (0, 1)]
    with call(cluster["worker"][0]) as talk:
        talk.say(link_hello(cluster, 1, secret=True))
        assert talk.hear()["type"] == "hello"
        assert_all_talk(members)


def test_the_oldest_of_many_silent_callers_make_way(endpoint, cluster):
    members = [endpoint(cluster, rank=rank, peer_timeout=600) for rank in (0, 1)]
    with contextlib.ExitStack() as calls:
        address = cluster["worker"][0]
        silent = [calls.enter_context(call(address)) for _ in range(MOST_STRANGERS + 10)]
        assert silent[0].hear() is None
        assert_all_talk(members[::-1])


def test_a_second_process_cannot_take_a_linked_name(endpoint, cluster):
    members = [endpoint(cluster, rank=rank, auth=False) for rank in (0, 1)]
    assert_all_talk(members)
    eventually(lambda: members[0].alive)
    with call(cluster["worker"][0]) as talk:
        talk.say(link_hello(cluster, 1))
        refusal = talk.hear_the_rest()[-1]
    assert refusal["cause"] == "config"
    assert "another job seems to use" in refusal["reason"]
    assert_all_talk(members)


@pytest.mark.parametrize(("rank", "verdict"), [(0, "refuse"), (1, "accept")])
def test_when_calls_cross_the_lower_rank_wins(endpoint, cluster, rank, verdict):
    with socket.create_server(("127.0.0.1", port_of(cluster["worker"][1 - rank]))) as listener:
        listener.settimeout(20 * SLOWNESS)
        endpoint(cluster, rank=rank, auth=False).irecv("x", 1 - rank)
        with Talk(listener.accept()[0]) as theirs, call(cluster["worker"][rank]) as ours:
            theirs.hear()
            ours.say(link_hello(cluster, 1 - rank, to=f"worker:{rank}"))
            assert [ours.hear()["type"] for _ in range(2)] == ["hello", verdict]


@pytest.mark.parametrize("secret", [None, "s"])
def test_everyone_dialling_at_once_makes_one_link_a_pair(members, caplog, secret):
    caplog.set_level("INFO", "rdma_transport")
    everyone = members(4, secret=secret)

    def exchange(me):
        others = [rank for rank in range(4) if rank != me.rank]
        sends = [me.isend("x", me.rank, rank) for rank in others]
        return rt.wait_all([me.irecv("x", rank) for rank in others] + sends)[:3] == others

    assert all(it.result() for it in [in_background(exchange, me) for me in everyone])
    eventually(lambda: caplog.text.count("is linked to") >= 12)
    assert (caplog.text.count("is linked to"), caplog.text.count(" lost ")) == (12, 0)


def test_a_wait_for_a_member_that_was_refused_for_its_version_says_so(endpoint, cluster):
    me = endpoint(cluster, rank=0, connect_timeout=0.2)
    with call(cluster["worker"][0]) as talk:
        talk.say({"type": "hello", "version": 1})
        talk.hear_the_rest()
    with pytest.raises(rt.TransferTimeoutError, match=r"was refused: .* protocol version 1"):
        me.recv("x", 1)
