"""What errors and warnings say."""

import difflib
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import rdma_transport as rt
from support import eventually, loopback_cluster
from support.traffic import flush


def time_out(pair):
    pair.b.recv("w", 0, step=7, timeout=0)


def lose(pair):
    pair.a.close()
    pair.b.recv("w", 0, step=7)


def abort(pair):
    pair.a.abort(7, "diverged")
    pair.b.recv("w", 0, step=7)


def cancel(pair):
    receive = pair.b.irecv("w", 0, step=7)
    receive.cancel()
    receive.wait()


def mismatch(pair):
    pair.a.send("w", 1, step=7)
    pair.b.recv("w", step=7, out=np.zeros(2))


@pytest.mark.parametrize(
    ("fail", "kind", "builtin"),
    [
        (time_out, rt.TransferTimeoutError, TimeoutError),
        (lose, rt.PeerLostError, ConnectionError),
        (abort, rt.StepAbortedError, Exception),
        (cancel, rt.TransferCancelledError, Exception),
        (mismatch, rt.TensorMismatchError, ValueError),
    ],
)
def test_an_error_names_its_key_step_and_peer_and_can_be_pickled(pair, fail, kind, builtin):
    with pytest.raises(kind) as failure:
        fail(pair)
    for error in (failure.value, pickle.loads(pickle.dumps(failure.value))):
        assert type(error) is kind
        assert isinstance(error, rt.TransportError)
        assert isinstance(error, builtin)
        assert (error.key, error.step, error.peer) == ("w", 7, "worker:0")
        assert str(error) == str(failure.value)
        assert "recv of 'w' (step 7) from worker:0" in str(error)
        assert getattr(error, "reason", "diverged") == "diverged"
    assert kind.__module__ == "rdma_transport"


def test_a_config_error_is_a_value_error_and_suggests_a_member(pair):
    with pytest.raises(ValueError, match="Did you mean worker:1") as failure:
        pair.a.send("w", 1, "wroker:1")
    copy = pickle.loads(pickle.dumps(failure.value))
    assert (type(copy), str(copy)) == (rt.ConfigError, str(failure.value))


def test_dead_is_still_dead_after_pickling():
    assert pickle.loads(pickle.dumps(rt.DEAD)) is rt.DEAD


def test_a_time_out_points_to_what_was_sent_instead(pair):
    pair.a.send("fc1/grad", 1, step=13)
    flush(pair.a, pair.b)
    for receiver, key, step, hint in [
        (pair.b, "fc1/grad", 12, "for step 13"),
        (pair.b, "fc1/grads", 13, "'fc1/grad'.*misspelt"),
        (pair.b.scope("s"), "fc1/grad", 13, "outside any scope"),
    ]:
        with pytest.raises(rt.TransferTimeoutError, match=f"alive over {pair.link}.*{hint}"):
            receiver.recv(key, 0, step=step, timeout=0)


def test_a_time_out_says_that_the_peer_was_never_reached(endpoint, link):
    alone = endpoint(loopback_cluster(), rank=0, transport=link)
    with pytest.raises(rt.TransferTimeoutError, match="worker:1 has never been reached"):
        alone.recv("w", timeout=0.01)


def test_a_long_wait_logs_what_it_waits_for_and_goes_on(members, caplog):
    a, b = members(stall_warning=0.05)
    with ThreadPoolExecutor(1) as thread:
        waiting = thread.submit(b.recv, "slow", a.name, step=2)
        eventually(lambda: "recv of 'slow' (step 2) from worker:0 has waited" in caplog.text)
        a.send("slow", 1, step=2)
        assert waiting.result() == 1
    assert {record.name for record in caplog.records} == {"rdma_transport"}


def test_explaining_a_time_out_compares_one_key_however_many_are_unexpected(endpoint, monkeypatch):
    me = endpoint()
    for index in range(1000):
        me.send(f"encoder.layers.{index}.attention.weight", 0)
    me.send("flush", 0)
    me.recv("flush")
    compared = []
    ratio = difflib.SequenceMatcher.ratio
    monkeypatch.setattr(
        difflib.SequenceMatcher, "ratio", lambda it: compared.append(it.a) or ratio(it)
    )
    with pytest.raises(rt.TransferTimeoutError, match=r"sent 'encoder\.layers\.731\.attention"):
        me.recv("Encoder.layers.731.attention.wieght", timeout=0)
    assert set(compared) == {"encoder.layers.731.attention.weight"}


def test_a_time_out_points_to_the_nearest_step_and_to_no_unlike_key(endpoint):
    me = endpoint()
    for step in (3, 9, 20):
        me.send("grad", 0, step=step)
    me.recv("grad", step=20)
    with pytest.raises(rt.TransferTimeoutError, match="for step 9"):
        me.recv("grad", step=8, timeout=0)
    with pytest.raises(rt.TransferTimeoutError, match=r"only member\.$"):
        me.recv("grid search", timeout=0)
