"""The user's own key files: where they go, and which are refused."""

import os
import pwd
import socket
import threading

import pytest
from callers import assert_all_talk, in_background, port_of

import rdma_transport as rt
from rdma_transport._cluster import keys
from rdma_transport._settings import read_settings
from support import SLOWNESS, loopback_cluster

OTHER_USER = 54321
as_root = pytest.mark.skipif(os.geteuid() != 0, reason="acting as another user needs root")


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    for name in ("home", "host"):
        (tmp_path / name).mkdir()
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    for name in ("TMPDIR", "XDG_RUNTIME_DIR"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(keys, "HOST_FOLDERS", (str(tmp_path / "absent"), str(tmp_path / "host")))
    return tmp_path / "home"


@pytest.fixture
def host(tmp_path):
    return tmp_path / "host"


def choose():
    return keys.choose(read_settings({}))


def test_many_that_race_get_the_same_private_keys(home, host):
    together = threading.Barrier(16)
    racing = [in_background(lambda: (together.wait(60), choose())[1]) for _ in range(16)]
    (chosen,) = {it.result() for it in racing}
    files = [*home.iterdir(), *host.iterdir()]
    assert tuple(it.read_bytes().strip() for it in files) == chosen.values
    assert [it.stat().st_mode & 0o777 for it in files] == [0o600, 0o600]
    assert not any(key.decode() in repr(chosen) for key in chosen.values)


@pytest.mark.parametrize("other", ["{}/..", "{}/absent", "relative", ""])
def test_one_users_processes_link_whatever_their_variables(
    endpoint, home, monkeypatch, link, other
):
    monkeypatch.setattr(pwd, "getpwuid", {}.__getitem__)
    cluster = loopback_cluster()
    a = endpoint(cluster, rank=0, transport=link)
    for name in ("HOME", "TMPDIR"):
        monkeypatch.setenv(name, other.format(home))
    assert_all_talk([a, endpoint(cluster, rank=1, transport=link)])


def test_the_home_key_can_be_given_as_the_secret(endpoint, home):
    cluster = loopback_cluster()
    a = endpoint(cluster, rank=0)
    assert_all_talk([a, endpoint(cluster, rank=1, secret=(home / keys.HOME_FILE).read_text())])


def test_no_key_is_made_where_none_is_needed(endpoint, home, host):
    for arguments in ({}, {"cluster": loopback_cluster(1)}, {"rank": 0, "size": 1, "root": "a:1"}):
        endpoint(**arguments)
    endpoint(loopback_cluster(), rank=0, secret="s")
    endpoint(loopback_cluster(), rank=0, auth=False)
    assert [*home.iterdir(), *host.iterdir()] == []


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda path: path.chmod(0o640), "is open to other users"),
        (lambda path: path.write_text("\n"), "is empty"),
        pytest.param(lambda path: os.chown(path, OTHER_USER, -1), "another user", marks=as_root),
    ],
)
@pytest.mark.parametrize("through", ["cluster", "root"])
def test_a_bad_key_file_is_refused_and_the_port_is_free(endpoint, home, spoil, cause, through):
    choose()
    spoil(home / keys.HOME_FILE)
    cluster = loopback_cluster()
    address = cluster["worker"][0]
    place = {"cluster": cluster} if through == "cluster" else {"root": address, "size": 2}
    with pytest.raises(rt.ConfigError, match=f"{cause}.*'rm {home}.*RDMA_TRANSPORT_SECRET") as kept:
        endpoint(rank=0, **place)
    socket.create_server(("127.0.0.1", port_of(address))).close()
    assert kept.value


def test_with_nowhere_to_write_the_error_gives_the_variable(home, host):
    home.rmdir()
    host.rmdir()
    with pytest.raises(rt.ConfigError, match=r"nowhere to keep a key.*RDMA_TRANSPORT_SECRET"):
        choose()


def test_a_home_that_anyone_can_write_to_is_not_used(home):
    home.chmod(0o1777)
    assert str(home) not in choose().source


@as_root
def test_another_users_home_keeps_its_own_key(home):
    (home / keys.HOME_FILE).write_text("theirs")
    for path in (home, home / keys.HOME_FILE):
        os.chown(path, OTHER_USER, -1)
    assert b"theirs" not in choose().values


@as_root
def test_names_that_another_user_took_are_passed_over(home, host):
    home.rmdir()
    planted, link = (host / keys.host_file_name(0, number) for number in (0, 1))
    planted.write_text("planted")
    os.chown(planted, OTHER_USER, -1)
    link.symlink_to("/etc/passwd")
    chosen = choose()
    assert chosen.source == str(host / keys.host_file_name(0, 2))
    planted.unlink()
    assert choose() == chosen


def _in_a_read_only_container(parent, rank):
    rt.Endpoint({"worker": [f"127.0.0.1:{5001 + rank}", "127.0.0.1:5003"]}, rank=0).close()
    os.setuid(OTHER_USER)
    os.environ.pop("HOME")
    with rt.Endpoint(rank=rank, size=2, root="127.0.0.1:5000", timeout=30 * SLOWNESS) as me:
        me.send("x", rank)
        return int(me.recv("x"))


@pytest.mark.slow
def test_a_user_without_a_name_or_a_home_on_a_read_only_root(site):
    host = site.host("a")
    host.configure("mount", "-t", "tmpfs", "none", "/dev/shm")
    host.configure("mount", "-o", "remount,bind,ro", "/")
    ranks = [host.call(_in_a_read_only_container, rank) for rank in (0, 1)]
    assert [it.hear(60) for it in ranks] == [1, 0]


def _as_another_user(parent, root):
    # What starting up imports may be out of that user's reach. This also reads root's keys.
    rt.Endpoint(loopback_cluster(), rank=0).close()
    os.setuid(OTHER_USER)
    with pytest.raises(rt.PeerLostError, match=r"different secrets.*RDMA_TRANSPORT_SECRET"):
        rt.Endpoint(rank=1, size=2, root=root)


def _as_the_owner(parent, root, rank):
    with rt.Endpoint(rank=rank, size=2, root=root, timeout=30 * SLOWNESS) as me:
        me.send("x", rank)
        return int(me.recv("x"))


@pytest.mark.slow
def test_another_user_of_the_host_cannot_join(site):
    host, root = site.host("a"), "127.0.0.1:5000"
    host.configure("mount", "-t", "tmpfs", "none", "/dev/shm")
    first = host.call(_as_the_owner, root, 0)
    host.call(_as_another_user, root).hear(60)
    assert [host.call(_as_the_owner, root, 1).hear(60), first.hear(60)] == [0, 1]
