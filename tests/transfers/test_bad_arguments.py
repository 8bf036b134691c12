"""Bad arguments are refused at once, and cost nothing."""

import math

import numpy as np
import pytest

import rdma_transport as rt
from support import assert_same, pattern
from support.traffic import LARGE, flush, pending, without_verbs


@pytest.fixture
def loaded(pair):
    """A pair with one tensor waiting, which must be the only one there after the test."""
    pair.a.send("w", 1)
    yield pair
    assert pending(pair.a) == pending(pair.b) == []
    pair.a.send("w", 2)
    assert [pair.b.recv("w"), pair.b.recv("w")] == [1, 2]


def assert_refused_everywhere(pair, message, key="w", peer=None, step=None):
    for call in (
        lambda: pair.a.send(key, 0, peer, step=step),
        lambda: pair.a.isend(key, 0, peer, step=step),
        lambda: pair.b.recv(key, peer, step=step),
        lambda: pair.b.irecv(key, peer, step=step),
    ):
        with pytest.raises(rt.ConfigError, match=message):
            call()


def test_bad_keys_are_refused(loaded):
    for key in ("", None, 5, b"w", ["w"], "\ud800", "k" * 16385, "é" * 8193):
        assert_refused_everywhere(loaded, "key", key=key)
    for name in ("", None, b"w"):
        with pytest.raises(rt.ConfigError, match="name"):
            rt.Key(name)


def test_bad_steps_are_refused(loaded):
    for step in (-1, 2**64, 1.0, "1", True, math.nan, np.array([1, 2]), 10**5000):
        assert_refused_everywhere(loaded, "step", step=step)
        assert_refused_everywhere(loaded, "step", key=rt.Key("w", step=step))
        assert_refused_everywhere(loaded, "step", key=rt.Key("w", step=1), step=step)
        with pytest.raises(rt.ConfigError, match="step"):
            loaded.a.abort(step)
    with pytest.raises(rt.ConfigError, match="numbered"):
        loaded.a.abort(None)


def test_bad_peers_are_refused(loaded):
    other_replica = "/job:worker/replica:1/task:1"
    for peer in (2, -1, 2**70, True, 1.0, "", "1", "worker:2", "ps:0", other_replica, [1]):
        assert_refused_everywhere(loaded, "member", peer=peer)
        assert_refused_everywhere(loaded, "member", key=rt.Key("w", peer, peer))
    assert_refused_everywhere(loaded, "member", rt.Key("w", 0, 1), peer=np.array([0, 1]))


def test_bad_timeouts_are_refused(loaded):
    receive = loaded.b.irecv("other")
    for timeout in (-1, math.nan, "1", True, 1j, -(10**400)):
        for call, *arguments in (
            (loaded.a.send, "w", 0),
            (loaded.b.recv, "w"),
            (receive.wait,),
            (rt.wait_all, [receive]),
            (rt.wait_any, [receive]),
            (loaded.b.close,),
        ):
            with pytest.raises(rt.ConfigError, match="timeout"):
                call(*arguments, timeout=timeout)
    assert not receive.done()
    assert receive.cancel()


def test_a_timeout_too_long_to_count_waits_forever(pair):
    for timeout in (1e300, 10**400):
        pair.a.send("w", pattern(LARGE), timeout=timeout)
        assert_same(pair.b.recv("w", timeout=timeout), pattern(LARGE))


def test_bad_scopes_frameworks_and_devices_are_refused(loaded):
    for name in ("", None, b"s", "\ud800", "s" * 256, "é" * 128):
        with pytest.raises(rt.ConfigError, match="scope"):
            loaded.a.scope(name)
    for framework in ("pytorch", "", None, np, ["numpy"]):
        with pytest.raises(rt.ConfigError, match="framework"):
            loaded.b.recv("w", framework=framework)
    with pytest.raises(rt.ConfigError, match="host memory; ask for torch, cupy or jax"):
        loaded.b.recv("w", device="cuda:0")


def test_bad_things_to_wait_for_are_refused(loaded):
    receive = loaded.b.irecv("other")
    for wait in (rt.wait_all, rt.wait_any):
        for transfers in ([receive, None], receive, None):
            with pytest.raises(TypeError):
                wait(transfers)
    with pytest.raises(rt.ConfigError, match="at least one"):
        rt.wait_any([])
    with pytest.raises(TypeError, match="callable"):
        receive.add_done_callback(None)
    assert not receive.done()
    assert receive.cancel()


def test_bad_names_in_a_mapping_are_refused(loaded):
    nothing = np.empty(0)
    for mapping, limit in [
        ({"n" * 16385: nothing}, "16384"),
        ({"\ud800": nothing}, "Unicode"),
    ]:
        with pytest.raises(rt.ConfigError, match=limit):
            loaded.a.isend("w", mapping)
        with pytest.raises(rt.ConfigError, match=limit):
            loaded.b.irecv("w", out=mapping)


@pytest.mark.parametrize("size", [1, LARGE])
def test_the_longest_key_scope_and_name_and_the_most_dimensions_work(pair, size):
    key, scope, name = "é" * 8192, "s" * 255, "n" * 16384
    tensor = pattern(size).reshape((1,) * 63 + (size,))
    sender, receiver = pair.a.scope(scope), pair.b.scope(scope)
    sender.send(key, {name: tensor})
    assert_same(receiver.recv(key)[name], tensor)
    receive = receiver.irecv(key, 0, out=np.zeros_like(tensor))
    flush(pair.b, pair.a)
    sender.send(key, tensor)
    assert_same(receive.wait(), tensor)


@pytest.mark.slow
@without_verbs
def test_a_mapping_holds_a_million_tensors_and_no_more(loaded):
    mapping = dict.fromkeys(map(str, range(1_000_000)), np.array(7, np.uint8))
    loaded.a.send("many", mapping)
    got = loaded.b.recv("many")
    assert list(got) == list(mapping)
    assert got["0"] == got["999999"] == 7
    mapping["one more"] = np.array(0)
    with pytest.raises(rt.ConfigError, match="1000000"):
        loaded.a.isend("w", mapping)
    with pytest.raises(rt.ConfigError, match="1000000"):
        loaded.b.irecv("w", out=mapping)


@pytest.mark.slow
@without_verbs
def test_names_and_shapes_take_64_mib_and_no_more(loaded):
    # A description has 8 bytes of its own, and 8 for each 0-d part beside the name.
    names = [f"{index:016376}" for index in range(4095)]
    mapping = dict.fromkeys([*names, "x" * 16368], np.array(7))
    loaded.a.send("long", mapping)
    assert loaded.b.recv("long") == mapping
    mapping = dict.fromkeys([*names, "x" * 16369], np.array(7))
    with pytest.raises(rt.ConfigError, match="limit"):
        loaded.a.isend("w", mapping)
    with pytest.raises(rt.ConfigError, match="limit"):
        loaded.b.irecv("w", out=mapping)
