import collections
import json
import logging
import threading

import pytest

import rdma_transport as rt
from support import eventually, pattern

LARGE = 1 << 20


def events_of(folder, member):
    (path,) = folder.glob(f"{member}.*.json")
    return json.loads(path.read_text())


def test_the_timeline_has_every_message_that_stats_counts(members, tmp_path):
    a, b = members(trace=tmp_path / "new")
    a.send("small", 1.0)
    a.send("large", pattern(LARGE))
    b.recv("small")
    b.recv("large")
    a.close()
    b.close()
    events = events_of(tmp_path / "new", "worker-0")
    counted = a.stats()["peers"][b.name]
    for direction in ("sent", "received"):
        traced = collections.Counter(it["name"] for it in events if it.get("cat") == direction)
        assert traced == +collections.Counter(counted[direction])
    labels = {it["args"]["name"] for it in events if it["ph"] == "M"}
    assert labels == {"worker:0", "to worker:1", "from worker:1"}


def test_a_transfer_spans_from_its_call_to_its_outcome(members, tmp_path):
    a, b = members(trace=tmp_path)
    step = 2**64 - 1
    key = 'a "quoted"\nkey'
    receive = b.scope("layer").irecv(key, step=step)
    a.scope("layer").send(key, pattern(LARGE), step=step)
    receive.wait()
    assert b.irecv("never").cancel()
    b.close()
    spans = [it for it in events_of(tmp_path, "worker-1") if it.get("cat") == "transfer"]
    begin, end, _, cancelled = spans
    assert [it["ph"] for it in spans] == ["b", "e", "b", "e"]
    assert (begin["name"], begin["id2"]) == (end["name"], end["id2"])
    assert begin["name"] == f"recv {key}"
    assert begin["ts"] < end["ts"]
    assert end["args"] == {
        "scope": "layer",
        "key": key,
        "step": str(step),
        "bytes": LARGE,
        "peer": "worker:0",
        "outcome": "done",
    }
    assert cancelled["args"]["outcome"] == "cancelled"


def test_a_wait_that_hangs_is_on_disk_while_it_hangs(endpoint, tmp_path):
    waiting = endpoint(trace=tmp_path).irecv("absent")
    (path,) = tmp_path.iterdir()
    eventually(lambda: "recv absent" in path.read_text())
    assert json.loads(path.read_text() + "]")[-1]["ph"] == "b"
    assert not waiting.done()


def test_a_restarted_member_keeps_its_predecessors_trace(endpoint, tmp_path):
    for _ in range(2):
        endpoint(trace=tmp_path).close()
    assert len(list(tmp_path.glob("worker-0.*.json"))) == 2


def test_a_folder_that_cannot_be_made_is_a_config_error(endpoint, tmp_path):
    (tmp_path / "file").write_text("kept")
    threads = set(threading.enumerate())
    with pytest.raises(rt.ConfigError, match=r"no trace can be written in .*file"):
        endpoint(trace=tmp_path / "file")
    assert (tmp_path / "file").read_text() == "kept"
    assert set(threading.enumerate()) <= threads


def test_a_full_disk_ends_the_trace_and_not_the_job(endpoint, tmp_path, monkeypatch, caplog):
    def refuse(self, text):
        raise OSError(28, "No space left on device")

    me = endpoint(trace=tmp_path)
    monkeypatch.setattr("rdma_transport._tracing._Timeline._write", refuse)
    me.send("w", 1)
    eventually(lambda: "ends here: [Errno 28]" in caplog.text)
    assert me.recv("w") == 1


def test_debug_logging_names_each_message(members, caplog):
    caplog.set_level(logging.DEBUG, "rdma_transport")
    a, b = members()
    send = a.isend("w", pattern(LARGE), step=7)
    b.recv("w", step=7)
    send.wait()
    a.close()
    b.close()
    for line in (
        f"worker:0 sent BUFFER_REQUEST to worker:1 key=w step=7 number=1 bytes={LARGE}",
        "worker:0 received BUFFER_RESPONSE from worker:1",
        "worker:1 received TENSOR_WRITE from worker:0",
        "worker:0 sent GOODBYE to worker:1",
    ):
        assert line in caplog.text


def test_nothing_is_recorded_unasked(pair):
    assert pair.a._engine.take_records() == ([], 0)
