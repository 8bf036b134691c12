"""What a check-in costs at ten times the members, in store operations, threads and bytes."""

import collections
import contextlib
import resource
import threading

import pytest
from callers import Plain, await_record, check_in_by_hand, in_background

from rdma_transport._addresses import Address
from rdma_transport._cluster import root as roots
from rdma_transport._cluster import store as stores
from rdma_transport._cluster import version_1
from rdma_transport._cluster.control import BootstrapSocket
from rdma_transport._members import Members
from rdma_transport._settings import read_settings
from support import SLOWNESS, free_ports

pytestmark = pytest.mark.slow


@pytest.fixture
def counts(monkeypatch):
    """Polls are left out, since their number depends on how long the check-in takes."""
    counts, lock = collections.Counter(), threading.Lock()

    def count(owner, method, measure):
        original = getattr(owner, method)

        def counted(*arguments):
            with lock:
                counts.update(measure(*arguments))
            return original(*arguments)

        monkeypatch.setattr(owner, method, counted)

    def first_read(store, key):
        is_first = key not in vars(store).setdefault("read", set())
        store.read.add(key)
        return {"keys read": is_first}

    count(threading.Thread, "start", lambda _: {"threads": 1})
    count(BootstrapSocket, "send_encoded", lambda _, sent: {"messages": 1, "bytes": len(sent)})
    count(Plain, "set", lambda _, key, value: {"keys set": 1, "bytes stored": len(value)})
    count(Plain, "get", first_read)
    monkeypatch.setattr(version_1, "INTERVAL", 1e6)
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (limits[1], limits[1]))
    yield counts
    resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def members_of(rank, size):
    return Members([f"worker:{index}" for index in range(size)], rank)


def settings():
    return read_settings({"connect_timeout": 60 * SLOWNESS, "stall_warning": 60 * SLOWNESS})


def check_in_all(through, size):
    values, root = {}, Address("127.0.0.1", free_ports(1)[0])

    def check_in(rank):
        if through == "root":
            return roots.check_in(members_of(rank, size), settings(), "", root)
        return stores.check_in(Plain(values), members_of(rank, size), settings())

    joined = [it.result() for it in [in_background(check_in, rank) for rank in range(size)]]
    for it in joined:
        it.listener.close()
    assert len({it.layout.identity for it in joined}) == 1


@pytest.mark.parametrize("through", ["root", "store"])
def test_each_member_adds_a_fixed_cost(counts, through):
    per_member = []
    for size in (6, 60):
        counts.clear()
        check_in_all(through, size)
        per_member.append({name: count / size for name, count in counts.items()})
    few, many = per_member
    # Each is sent the address table, which is as long as the cluster.
    assert many.pop("bytes") <= 10 * few["bytes"]
    for name, count in many.items():
        assert count <= 1.3 * few[name], name


def test_a_root_of_a_thousand_sends_each_four_messages_and_starts_no_more_threads(counts):
    costs = {}
    for size in (100, 1000):
        counts.clear()
        store = Plain()
        root = in_background(stores.check_in, store, members_of(0, size), settings())
        record = await_record(store)
        with contextlib.ExitStack() as calls:
            talks = [
                calls.enter_context(check_in_by_hand(record, rank, size, rank))
                for rank in range(1, size)
            ]
            for talk in talks:
                assert len(talk.hear()["entries"]) == size
        root.result().listener.close()
        costs[size] = dict(counts)
        assert counts["messages"] == 4 * (size - 1)
        assert counts["keys set"] <= size + 5
        assert counts["bytes"] / size <= 1000 + 100 * size
    assert costs[1000]["threads"] == costs[100]["threads"]
    assert costs[1000]["keys read"] == costs[100]["keys read"]
