"""Members that find one another through a root or a store."""

import functools
import json
import socket
import threading
import time

import pytest
from callers import (
    PREFIX,
    Blocking,
    Plain,
    assert_all_talk,
    await_record,
    call,
    check_in_by_hand,
    check_in_hello,
    in_background,
    member_hello,
    port_of,
    proof,
)

import rdma_transport as rt
from rdma_transport._cluster import root as roots
from rdma_transport._cluster import store as stores
from rdma_transport._cluster import store_client
from rdma_transport._members import Members
from rdma_transport._settings import read_settings
from support import SLOWNESS, eventually, free_ports

PATIENT = 30 * SLOWNESS


class Textual(Plain):
    def get(self, key):
        return self.values[key].decode() if key in self.values else None


class Distant(Plain):
    """Slower than a near store's `get` is given before it is held to be blocking."""

    def get(self, key):
        time.sleep(1.2 * store_client.SLOWEST_GET)
        return self.values[key]


@pytest.fixture
def root():
    return f"127.0.0.1:{free_ports(1)[0]}"


@pytest.fixture(params=["root", "store"])
def place(request, root):
    return {"root": root} if request.param == "root" else {"store": Plain()}


@pytest.fixture
def start(endpoint):
    def start(rank, size, **arguments):
        arguments.setdefault("connect_timeout", PATIENT)
        return in_background(endpoint, rank=rank, size=size, **arguments)

    return start


@pytest.fixture
def join(start):
    def join(size, **arguments):
        starting = [start(rank, size, **arguments) for rank in reversed(range(size))]
        return [it.result() for it in reversed(starting)]

    return join


def test_members_are_workers_in_rank_order(join, place, link):
    members = join(3, transport=link, **place)
    assert [it.name for it in members] == members[1].members == ["worker:0", "worker:1", "worker:2"]
    assert_all_talk(members)


def test_jobs_name_the_ranks(start, place):
    jobs = {"worker": 2, "ps": 1}
    starting = [start(0, None, jobs=jobs, **place), start(1, 3, jobs=jobs, **place)]
    starting.append(start(None, None, name="ps:0", jobs=jobs, **place))
    members = [it.result() for it in starting]
    assert [(it.name, it.rank) for it in members] == [("worker:0", 0), ("worker:1", 1), ("ps:0", 2)]
    assert_all_talk(members)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"jobs": ["ps", "worker"]}, "jobs must be such as"),
        ({"jobs": {"ps": -1}}, "the size of job ps must be an integer"),
        ({"jobs": {}}, "1 to 1048576 members, not 0"),
        ({"jobs": {"ps": 1, "worker": 2}, "rank": 0, "size": 2}, "names 3 members, but 2"),
        ({"jobs": {"worker": 2}}, "nothing says which this is"),
        ({"rank": 2, "size": 2}, "rank from 0 to 1, not 2"),
        ({"rank": 0, "size": 2, "name": "worker:1"}, "contradicts"),
        ({"rank": 0, "size": 2}, "set RDMA_TRANSPORT_ROOT"),
        ({"store": Plain()}, "give rank and size"),
        ({"store": {}, "rank": 0, "size": 2}, "needs the methods set and get"),
    ],
)
def test_bad_arguments_name_their_cause(endpoint, arguments, cause):
    with pytest.raises(rt.ConfigError, match=cause):
        endpoint(**arguments)


@pytest.mark.parametrize("peer", [1, "worker:1"])
def test_an_endpoint_that_is_alone_points_to_the_launcher(endpoint, peer):
    with pytest.raises(rt.ConfigError, match="is alone, as it is when no launcher is found"):
        endpoint().send("w", 1, peer)


def test_the_absent_are_named_by_everyone(start, place, caplog):
    arguments = {"jobs": {"ps": 2, "worker": 2}, "stall_warning": 0.02, **place}
    present = [start(rank, 4, **arguments) for rank in (0, 2)]

    def has_warned(name):
        return any(
            it.startswith(f"{name} has waited") and ": ps:1, worker:1 have not checked in" in it
            for it in caplog.messages
        )

    eventually(lambda: has_warned("ps:0") and has_warned("worker:0"), 20)
    late = [start(rank, 4, **arguments) for rank in (1, 3)]
    assert_all_talk([it.result() for it in present + late])


@pytest.mark.parametrize(("rank", "absent"), [(0, "worker:1"), (1, "worker:0")])
def test_a_time_out_names_who_is_absent(start, place, rank, absent):
    with pytest.raises(rt.TransferTimeoutError, match=f"{absent} has not checked in") as raised:
        start(rank, 2, connect_timeout=0.1, **place).result()
    assert raised.value.peer == absent


# ---- A second job ----


@pytest.mark.parametrize("linked", [False, True])
@pytest.mark.parametrize("rank", [0, 1])
def test_a_second_job_is_refused_and_disturbs_nothing(
    join, start, place, rank, linked, link, caplog
):
    members = join(2, transport=link, **place)
    if linked:
        assert_all_talk(members)
    values = place["store"].values if "store" in place else {}
    before = dict(values)
    with pytest.raises(rt.ConfigError, match="another job seems to use"):
        in_new_process(start, rank, 2, place).result()
    assert {key: values[key] for key in values if "/probe/" not in key} == before
    assert_all_talk(members)
    assert " lost " not in caplog.text


def in_new_process(start, rank, size, place, **settings):
    """As if this process had not checked in there before."""
    roots._rounds.clear()
    anew = {"store": Plain(place["store"].values)} if "store" in place else place
    return start(rank, size, **anew, **settings)


def test_a_second_job_with_another_secret_leaves_the_store_alone(join, start):
    place = {"store": Plain()}
    members = join(2, **place)
    with pytest.raises(rt.ConfigError, match="another job seems to use"):
        in_new_process(start, 1, 2, place, secret="other").result()
    assert_all_talk(members)


@pytest.mark.parametrize("rank", [0, 1])
def test_a_second_job_is_refused_in_torchruns_store(join, start, monkeypatch, rank):
    monkeypatch.setattr(stores, "check_in", functools.partial(stores.check_in, all_restart=True))
    place = {"store": Plain()}
    members = join(2, **place)
    with pytest.raises(rt.ConfigError, match="another job seems to use"):
        in_new_process(start, rank, 2, place).result()
    assert_all_talk(members)


def test_a_rank_that_is_still_checking_in_cannot_be_taken(start, place, caplog):
    waiting = [start(rank, 3, stall_warning=0.05, **place) for rank in (0, 1)]
    eventually(lambda: any("s: worker:2 has not" in it for it in caplog.messages), 20)
    with pytest.raises(rt.ConfigError, match="running as worker:1, so another job"):
        in_new_process(start, 1, 3, place).result()
    assert_all_talk([it.result() for it in [*waiting, start(2, 3, **place)]])


@pytest.mark.parametrize("size", [2, 3])
def test_of_two_that_claim_a_rank_in_a_store_at_once_one_yields(start, size):
    """With two members, the winner completes the cluster before the other is answered."""
    values = {}
    rivals = [start(1, size, store=Plain(values)) for _ in range(2)]
    first = start(0, size, store=Plain(values))
    loser = eventually(lambda: next((it for it in rivals if it.done() and it.exception()), 0), 20)
    assert "another job seems to use" in str(loser.exception())
    rivals.remove(loser)
    rest = [start(rank, size, store=Plain(values)) for rank in range(2, size)]
    assert_all_talk([it.result() for it in [first, *rivals, *rest]])


def test_of_two_that_claim_rank_0_in_a_store_at_once_one_yields(start):
    values, together = {}, threading.Barrier(2)

    class Racing(Plain):
        def set(self, key, value):
            if key.endswith("/root") and not json.loads(value)["formed"]:
                together.wait(PATIENT)
            super().set(key, value)

    rivals = [start(0, 2, store=Racing(values)) for _ in range(2)]
    loser = eventually(lambda: next((it for it in rivals if it.done()), None), 20)
    assert "another job seems to use" in str(loser.exception())
    rivals.remove(loser)
    assert_all_talk([start(1, 2, store=Plain(values)).result(), rivals[0].result()])


def test_a_rank_whose_check_in_was_cut_short_is_free(join, start):
    store = Plain()
    assert isinstance(start(1, 2, store=store, connect_timeout=0.2).exception(), TimeoutError)
    assert_all_talk(join(2, store=Plain(store.values)))


def test_a_store_that_outlives_a_job_serves_the_next(join):
    store = Plain()
    for member in join(2, store=store):
        member.close()
    members = join(2, store=Plain(store.values))
    eventually(lambda: all(it.alive for it in members))
    assert_all_talk(members)


def _hold_rank_1(parent, root):
    with rt.Endpoint(rank=1, size=2, root=root):
        parent.say()
        parent.hear(120)


@pytest.mark.slow
def test_a_frozen_holder_keeps_its_rank_until_peer_timeout(start, root, remote):
    frozen = remote(_hold_rank_1, root)
    first = start(0, 2, root=root, peer_timeout=3).result()
    frozen.hear()
    frozen.freeze()
    started = time.monotonic()
    second = start(1, 2, root=root).result()
    assert time.monotonic() - started >= 3
    assert_all_talk([first, second])


# ---- At a root ----


@pytest.mark.parametrize("other", [{"size": 3}, {"size": 2, "jobs": {"ps": 1, "worker": 1}}])
def test_the_root_refuses_other_jobs_and_goes_on(start, root, other):
    first = start(0, 2, root=root)
    with pytest.raises(rt.ConfigError, match="other jobs or another size: worker:0, worker:1"):
        start(1, root=root, **other).result()
    assert_all_talk([start(1, 2, root=root).result(), first.result()])


def test_a_rank_is_taken_once_and_is_free_again_if_its_process_goes(start, root, caplog):
    first = start(0, 3, root=root, auth=False)
    with call(root) as early:
        early.say(check_in_hello(1, 3, port_of(root)))
        assert [early.hear()["type"] for _ in range(2)] == ["hello", "waiting"]
        with pytest.raises(rt.ConfigError, match="running as worker:1, so another job"):
            start(1, 3, root=root, auth=False).result()
        early.finish()
    rest = [start(rank, 3, root=root, auth=False) for rank in (1, 2)]
    assert_all_talk([it.result() for it in [first, *rest]])


def test_a_call_for_a_link_during_check_in_is_asked_to_call_again(start, root):
    first = start(0, 2, root=root)
    with call(root) as talk:
        talk.say(member_hello(1))
        cause = talk.hear()["cause"]
    assert_all_talk([start(1, 2, root=root).result(), first.result()])
    assert cause == "busy"


def test_a_root_that_restarts_alone_is_told_that_it_cannot(join, start, root):
    members = join(2, root=root)
    assert_all_talk(members)
    members[0].close()

    def is_told():
        with pytest.raises(rt.TransferTimeoutError) as raised:
            start(0, 2, root=root, connect_timeout=0.2).result()
        return "the root cannot restart alone" in str(raised.value)

    eventually(is_told, 20)


def test_the_address_table_is_as_documented(start, root):
    first = start(0, 2, root=root, auth=False)
    (port,) = free_ports(1)
    with call(root) as talk:
        talk.say(check_in_hello(1, 2, port, hosts=["127.0.0.1%not an address"]))
        *_, table = talk.hear_the_rest()
    assert first.result().size == 2
    assert (table["type"], len(bytes.fromhex(table["token"]))) == ("address_table", 16)
    assert [(it["hosts"], it["port"]) for it in table["entries"]] == [
        (["127.0.0.1"], port_of(root)),
        (["127.0.0.1"], port),
    ]


def test_a_busy_root_says_what_moves_it(start, root):
    with (
        socket.create_server(("127.0.0.1", port_of(root))),
        pytest.raises(
            rt.ConfigError, match=r"RDMA_TRANSPORT_ROOT.*the port is in use, so another job"
        ),
    ):
        start(0, 2, root=root).result()


def test_probes_and_silent_callers_do_not_hold_check_in_up(start, root):
    first = start(0, 2, root=root, peer_timeout=600)
    call(root).__exit__()
    with call(root) as silent, call(root) as probe:
        probe.socket.sendall(b"GET /healthz HTTP/1.1\r\nHost: localhost\r\n\r\n")
        assert probe.hear_the_rest() == []
        assert_all_talk([start(1, 2, root=root).result(), first.result(PATIENT)])
        assert silent.hear_the_rest() == []


@pytest.mark.parametrize(
    ("at_root", "at_member", "cause"),
    [("right", "wrong", "different secrets"), ("right", None, "_key"), (None, "x", "_key")],
)
def test_the_root_demands_the_secret_and_goes_on(start, root, caplog, at_root, at_member, cause):
    first = start(0, 2, root=root, secret=at_root, stall_warning=0.02)
    with pytest.raises(rt.PeerLostError, match=f"cannot check in with worker:0: .*{cause}"):
        start(1, 2, root=root, secret=at_member).result()
    eventually(lambda: any("not checked in" in it and cause in it for it in caplog.messages), 20)
    assert_all_talk([start(1, 2, root=root, secret=at_root).result(), first.result()])


def test_no_address_is_told_before_the_proof(start, root):
    def try_without_the_secret():
        with call(root) as talk:
            talk.say(check_in_hello(1, 2, port_of(root), secret=True))
            talk.say({"type": "proof", "proof": "00" * 32})
            hello, refusal = talk.hear_the_rest()
        assert set(hello) == {"type", "version", "nonce", "secret", "key_source"}
        assert (refusal["type"], refusal["cause"]) == ("refuse", "secret")

    first = start(0, 2, root=root, secret="right")
    try_without_the_secret()
    members = [start(1, 2, root=root, secret="right").result(), first.result()]
    # Rank 0 goes on answering check-ins, for members that restart.
    try_without_the_secret()
    assert_all_talk(members)


def _member(parent, root, rank):
    with rt.Endpoint(rank=rank, size=3, root=root, secret="s", timeout=PATIENT) as me:
        while key := parent.hear():
            for other in (0, 1):
                me.send(key, me.recv(key, other) + 1, other)


@pytest.mark.slow
def test_a_member_restarts_through_the_root(start, root, remote):
    starting = [start(rank, 3, root=root, secret="s") for rank in (0, 1)]
    for key in ("first life", "second life"):
        third = remote(_member, root, 2)
        third.say(key)
        members = [it.result() for it in starting]
        for member in members:
            eventually(lambda member=member: "worker:2" in member.alive, 30)
            member.send(key, member.rank, 2)
            assert member.recv(key, 2) == member.rank + 1
        third.kill()
        eventually(lambda members=members: not any("worker:2" in it.alive for it in members))


# ---- Through a store ----


@pytest.mark.parametrize("kind", [Textual, Blocking])
def test_any_object_with_set_and_get_is_a_store(join, kind):
    assert_all_talk(join(2, store=kind()))


def test_one_store_serves_one_cluster_after_another(join):
    store = Plain()
    first, second = join(2, store=store), join(2, store=store)
    first[0].send("x", 1)
    second[0].send("x", 2)
    assert (second[1].recv("x"), first[1].recv("x")) == (2, 1)


def test_another_size_is_refused_without_waiting_for_the_rest(start):
    store = Plain()
    for starting in [start(0, 2, store=store), start(1, 3, store=store)]:
        with pytest.raises(rt.ConfigError, match="other jobs or another size"):
            starting.result()


@pytest.mark.parametrize("value", [b"\xff", b"[]", b'{"a": 1}', 7])
def test_a_store_that_garbles_is_a_config_error(start, value):
    store = Plain()
    store.get = lambda key: value
    with pytest.raises(rt.ConfigError, match="cannot check in through the store"):
        start(0, 2, store=store, connect_timeout=1).result()


@pytest.mark.parametrize("kind", [Plain, pytest.param(Distant, marks=pytest.mark.slow)])
@pytest.mark.parametrize("rank", [0, 1])
def test_any_member_restarts_through_a_store(join, start, rank, kind):
    store = Plain()
    members = join(2, store=store)
    assert_all_talk(members)
    survivor = members[1 - rank]
    members[rank].close()
    eventually(lambda: not survivor.alive)
    members[rank] = start(rank, 2, store=kind(store.values)).result()
    eventually(lambda: survivor.alive)
    assert_all_talk(members)


@pytest.mark.parametrize("first", [0, 1])
@pytest.mark.parametrize("last_run", ["whole", "cut short"])
def test_a_job_that_restarts_as_one_ignores_its_last_run(first, last_run, caplog):
    """As under torchrun, whose store stays."""
    values = {}

    def start(rank, **settings):
        members = Members(["worker:0", "worker:1"], rank)
        settings = read_settings({"connect_timeout": PATIENT, **settings})
        return in_background(stores.check_in, Plain(values), members, settings, all_restart=True)

    if last_run == "whole":
        for starting in [start(0), start(1)]:
            starting.result().listener.close()
    else:
        assert isinstance(start(0, connect_timeout=0.01).exception(), rt.TransferTimeoutError)

    starting = {first: start(first, stall_warning=0.05)}
    eventually(lambda: f"worker:{1 - first} has not checked in" in caplog.text)
    starting[1 - first] = start(1 - first)
    joined = [starting[rank].result() for rank in (0, 1)]
    with joined[0].listener as a, joined[1].listener as b:
        for it in joined:
            assert it.layout.addresses == [[a.getsockname()], [b.getsockname()]]
    assert joined[0].layout.identity == joined[1].layout.identity


@pytest.mark.parametrize("known_from", ["the store", "torchrun"])
def test_on_one_host_the_stores_key_admits_nobody(start, monkeypatch, known_from):
    store = Plain()
    if known_from == "torchrun":
        for name, value in {"RANK": "0", "WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2"}.items():
            monkeypatch.setenv(name, value)
    monkeypatch.setattr(
        stores, "listen_on_any_port", lambda **_: socket.create_server(("127.0.0.1", 0))
    )
    starting = start(0, 2, store=store)
    record = await_record(store)
    if known_from == "torchrun":
        store.set(f"{PREFIX}{record['token']}/remote", b'{"remote": true}')
        eventually(lambda: not await_record(store)["local"])
        record = await_record(store)
    check_in_by_hand(record, 1, 2, free_ports(1)[0]).__exit__()
    starting.result()
    key = record["key"].encode()
    with call(f":{record['port']}") as talk:
        first = talk.say(member_hello(1, secret=True, cluster=record["cluster"], to="worker:0"))
        talk.hear()
        talk.say({"type": "proof", "proof": proof(key, b"caller", first, talk.heard)})
        assert talk.hear()["cause"] == "secret"


def test_with_a_store_the_secret_is_proved_by_each_link(start):
    store = Plain()
    starting = [start(rank, 2, store=store, secret=f"secret {rank}") for rank in (0, 1)]
    a, b = (it.result() for it in starting)
    with pytest.raises(rt.PeerLostError, match="different secrets"):
        a.recv("x", b.name)
