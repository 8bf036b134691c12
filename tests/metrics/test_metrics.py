"""What a Prometheus server sees of a process."""

import asyncio
import contextlib
import gc
import os
import subprocess
import sys
import threading
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import prometheus_client
import pytest
from prometheus_client.parser import text_string_to_metric_families

import rdma_transport as rt
from rdma_transport import collectives, ps
from rdma_transport.metrics import Collector
from support import Remote, eventually, loopback_cluster, pattern

LARGE = 1 << 20


def samples(families):
    """As {("transfers_total", "send"): 1}, with the labels' values in the order of their names."""
    return {
        (it.name.removeprefix("rdma_transport_"), *map(it.labels.get, sorted(it.labels))): it.value
        for family in families
        for it in family.samples
    }


def scrape():
    return samples(Collector().collect())


@pytest.fixture
def gains():
    """`gains(name)` has the series of that name that have changed, by the rest of their keys."""
    gc.collect()
    before = scrape()

    def of(name):
        changes = {key: value - before[key] for key, value in scrape().items() if key[0] == name}
        return {" ".join(key[1:]): change for key, change in changes.items() if change}

    return of


@pytest.fixture(params=["shm", "tcp"])
def link(request):
    return request.param


@pytest.fixture
def two(endpoint):
    cluster = loopback_cluster()
    return [endpoint(cluster, rank=rank, transport="shm") for rank in range(2)]


def test_a_scrape_over_http_shows_a_transfer_and_an_error(members, link):
    registry = prometheus_client.CollectorRegistry()
    registry.register(Collector())
    server, thread = prometheus_client.start_http_server(0, "127.0.0.1", registry)

    def get():
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with direct.open(f"http://127.0.0.1:{server.server_port}/metrics", timeout=20) as page:
            return page.read().decode()

    try:
        before = samples(text_string_to_metric_families(get()))
        a, b = members()
        key = 'secret"} 1\n'
        sending = a.scope(key).isend(key, pattern(LARGE))
        b.scope(key).recv(key)
        sending.wait()
        with pytest.raises(rt.TransferTimeoutError):
            b.recv(key, timeout=0.01)
        page = get()
    finally:
        server.shutdown()
        server.server_close()
        thread.join()
    after = samples(text_string_to_metric_families(page))
    assert "secret" not in page
    assert after.keys() == before.keys()
    changes = {key: after[key] - before[key] for key in after if after[key] != before[key]}
    assert {key: it for key, it in changes.items() if not key[0].endswith(("bucket", "sum"))} == {
        ("transfers_total", "send"): 1,
        ("transfers_total", "recv"): 2,
        ("transfer_errors_total", "TransferTimeoutError", "recv"): 1,
        ("transfer_duration_seconds_count", "send"): 1,
        ("transfer_duration_seconds_count", "recv"): 1,
        ("sent_bytes_total", link): LARGE,
        ("received_bytes_total", link): LARGE,
        ("links", link): 2,
        ("endpoints",): 2,
    }


def test_every_way_of_sending_counts_once(pair, gains):
    a, b, link = pair
    small = pattern(8)
    for _ in range(50):
        a.send("at once", small)
    rt.wait_all([a.isend("burst", small) for _ in range(50)])
    a.send("own", small, a.name)
    a.recv("own", a.name)
    rt.wait_all([b.irecv(key) for key in ("at once", "burst") for _ in range(50)])
    assert gains("transfers_total") == {"send": 101, "recv": 101}
    expected = {"shm": 808} if link == "shm" else {"tcp": 800, "shm": 8}
    assert gains("sent_bytes_total") == gains("received_bytes_total") == expected
    assert gains("pending_transfers") == gains("links") == {}


def test_pending_and_buffered_amounts_rise_and_fall(pair, gains):
    a, b, _ = pair
    a.send("buffered", pattern(LARGE))
    waiting = [b.irecv("late"), b.ifetch("late", a.name)]
    assert gains("pending_transfers") == {"send": 1, "recv": 1, "fetch": 1}
    assert gains("buffered_bytes") == {"": a.stats()["buffered_bytes"]} != {"": 0}
    b.recv("buffered")
    assert all(it.cancel() for it in waiting)
    eventually(lambda: gains("pending_transfers") == gains("buffered_bytes") == {})


@pytest.mark.parametrize("size", [8, LARGE])
def test_a_time_runs_from_the_call_to_the_end_and_not_to_the_wait(pair, gains, size):
    a, b, _ = pair
    started = time.monotonic()
    receive = b.irecv("w")
    time.sleep(0.11)
    a.send("w", pattern(size))
    eventually(lambda: gains("transfers_total").get("recv"))
    longest = time.monotonic() - started
    time.sleep(0.05)
    receive.wait()
    assert 0.1 < gains("transfer_duration_seconds_sum")["recv"] < longest
    buckets = gains("transfer_duration_seconds_bucket")
    assert "0.1 recv" not in buckets
    assert buckets["100.0 recv"] == buckets["+Inf recv"] == 1


def cancelled(a, b):
    receive = b.irecv("w")
    receive.cancel()
    receive.wait()


def closed(a, b):
    receive = b.irecv("w")
    b.close(0)
    receive.wait()


def lost(a, b):
    a.close(0)
    b.recv("w", a.name)


def aborted(a, b):
    a.abort(3)
    b.recv("w", step=3)


def mismatched(a, b):
    a.send("w", np.ones(3))
    b.recv("w", out=np.ones(4))


def awaited_too_long(a, b):
    async def main():
        await b.irecv("w")

    asyncio.run(main())


def fetched_into_another_shape(a, b):
    with a.publish("w", np.ones(3)):
        b.fetch("w", a.name, out=np.ones(4))


def left_at_a_barrier(a, b):
    a.close(0)
    collectives.barrier(endpoint=b)


@pytest.mark.parametrize(
    ("op", "error", "fail"),
    [
        ("recv", rt.TransferCancelledError, cancelled),
        ("recv", rt.TransferCancelledError, closed),
        ("recv", rt.PeerLostError, lost),
        ("recv", rt.StepAbortedError, aborted),
        ("recv", rt.TensorMismatchError, mismatched),
        ("recv", rt.TransferTimeoutError, awaited_too_long),
        ("recv", rt.TransferTimeoutError, lambda a, b: rt.wait_all([b.irecv("w")], 0.01)),
        ("fetch", rt.TransferTimeoutError, lambda a, b: b.fetch("w", a.name, timeout=0.01)),
        ("fetch", rt.TensorMismatchError, fetched_into_another_shape),
        ("collective", rt.PeerLostError, left_at_a_barrier),
        (
            "collective",
            rt.TransferTimeoutError,
            lambda a, b: collectives.barrier(endpoint=b, timeout=0.01),
        ),
    ],
)
def test_an_error_counts_under_the_class_that_is_raised(endpoint, gains, op, error, fail):
    cluster = loopback_cluster()
    a = endpoint(cluster, rank=0)
    b = endpoint(cluster, rank=1, **({"timeout": 0.2} if fail is awaited_too_long else {}))
    a.send("link", 0)
    b.recv("link", timeout=20)
    with pytest.raises(error):
        fail(a, b)
    assert gains("transfer_errors_total") == {f"{error.__name__} {op}": 1}
    assert gains("pending_transfers") == {}


def test_a_wait_that_leaves_its_transfer_pending_is_no_error(two, gains):
    receive = two[1].irecv("w")
    with pytest.raises(rt.TransferTimeoutError):
        receive.wait(0.01)
    assert gains("transfer_errors_total") == {}
    receive.cancel()
    assert gains("transfer_errors_total") == {"TransferCancelledError recv": 1}


def test_a_collective_with_a_bad_argument_is_no_error(two, gains):
    for me in two:
        with pytest.raises(rt.ConfigError):
            collectives.all_reduce(np.ones(3), "bad", endpoint=me)
    assert gains("transfers_total") == gains("pending_transfers") == {}


def test_a_healthy_job_counts_no_error_and_no_loss(gains):
    first, *rest = loopback_cluster(3)["worker"]
    cluster = {"ps": [first], "worker": rest}
    workers = ["worker:0", "worker:1"]

    def serve():
        with rt.Endpoint(cluster, "ps:0", timeout=20) as me:
            ps.Server(me, ps.SGD(lr=0.1), "sync").serve()

    def work(name):
        with rt.Endpoint(cluster, name, timeout=20) as me:
            with me.publish("w", pattern(LARGE)):
                me.fetch("w", workers[name == workers[0]])
                collectives.barrier(group=workers, endpoint=me)
            with ps.Worker(me) as worker:
                worker.init({"w": np.ones(3), "rows": ps.Table(10, 2)})
                worker.prefetch("rows", np.arange(3))
                worker.step({"w": np.ones(3), "rows": None})

    with ThreadPoolExecutor(3) as pool:
        for future in [*(pool.submit(work, name) for name in workers), pool.submit(serve)]:
            future.result()
    assert gains("transfers_total").keys() == {"send", "recv", "fetch", "collective"}
    assert gains("transfer_errors_total") == gains("lost_peers_total") == {}
    assert gains("pending_transfers") == {}


def stay(parent, cluster):
    with rt.Endpoint(cluster, rank=1) as me:
        me.send("link", 0, 0)
        parent.hear()


def test_a_peer_that_dies_counts_even_if_only_the_library_waits_for_it(endpoint, gains):
    cluster = loopback_cluster()
    me = endpoint(cluster, rank=0)
    with contextlib.closing(Remote(stay, cluster)):
        me.recv("link", 1)
        standing = me.scope("rdma_transport.ps").irecv("request", 1)
    with pytest.raises(rt.PeerLostError):
        standing.wait()
    assert gains("lost_peers_total") == {"": 1}
    assert gains("transfer_errors_total") == gains("pending_transfers") == {}


def test_a_collective_and_a_fetch_count_as_one_each_whatever_their_messages(two, gains):
    a, b = two
    started = time.monotonic()
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda me: collectives.all_reduce(np.ones(LARGE), endpoint=me), two))
    with a.publish("w", {"x": pattern(LARGE), "y": pattern(LARGE)}):
        b.fetch("w", a.name)
    assert gains("transfers_total") == {"collective": 2, "fetch": 1}
    assert gains("pending_transfers") == gains("transfer_errors_total") == {}
    seconds = gains("transfer_duration_seconds_sum")
    assert 0 < seconds["collective"] / 2 + seconds["fetch"] < time.monotonic() - started
    assert gains("received_bytes_total")["shm"] >= 2 * 8 * LARGE + 2 * LARGE


def test_guests_that_come_and_go_add_no_series_and_take_no_counts_away(endpoint, gains):
    """The host gives a guest's rank to a later one, and nothing is scraped in between."""
    series = scrape().keys()
    host = endpoint(rank=0, size=1)
    address = host.listen("127.0.0.1:0")
    for number in range(12):
        with rt.Endpoint(rank=0, size=1, transport=("shm", "tcp")[number % 2]) as guest:
            guest.send("w", pattern(1000), guest.connect(address))
            host.recv("w")
        eventually(lambda: not host.guests)
    host.close()
    del guest
    gc.collect()
    assert scrape().keys() == series
    assert gains("transfers_total") == {"send": 12, "recv": 12}
    assert gains("sent_bytes_total") == gains("received_bytes_total") == {"shm": 6000, "tcp": 6000}
    assert gains("links") == gains("endpoints") == {}


def test_counters_never_fall_while_endpoints_open_and_close(gains):
    over = threading.Event()

    def watch():
        last, scrapes = scrape(), 0
        while not over.wait(0.001):
            now = scrape()
            counters = [key for key in now if key[0].endswith(("total", "bucket", "count", "sum"))]
            assert [key for key in counters if now[key] < last[key]] == []
            last, scrapes = now, scrapes + 1
        return scrapes

    with ThreadPoolExecutor(1) as pool:
        watching = pool.submit(watch)
        try:
            for _ in range(8):
                cluster = loopback_cluster()
                with rt.Endpoint(cluster, rank=0) as a, rt.Endpoint(cluster, rank=1) as b:
                    rt.wait_all([a.isend("w", pattern(LARGE)), b.irecv("w")])
                gc.collect()
        finally:
            over.set()
        assert watching.result() > 0
    assert sum(gains("sent_bytes_total").values()) == 8 * LARGE


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_the_child_of_a_fork_starts_from_zero(two):
    two[0].send("w", pattern(8))
    two[1].recv("w")
    assert any(scrape().values())
    if not (child := os.fork()):
        status = 2
        try:
            status = int(any(scrape().values()))
        finally:
            os._exit(status)
    assert os.waitpid(child, 0)[1] == 0


def test_a_second_collector_is_refused():
    registry = prometheus_client.CollectorRegistry()
    registry.register(Collector())
    with pytest.raises(ValueError, match="Duplicated"):
        registry.register(Collector())


def python(code, **variables):
    command = [sys.executable, "-c", code]
    return subprocess.run(
        command, env=os.environ | variables, capture_output=True, text=True, timeout=60
    )


def test_a_scrape_under_a_launcher_starts_no_cluster():
    code = """
import prometheus_client, rdma_transport.metrics
prometheus_client.REGISTRY.register(rdma_transport.metrics.Collector())
print(prometheus_client.generate_latest().decode())
"""
    result = python(code, RANK="0", WORLD_SIZE="2", MASTER_ADDR="127.0.0.1", MASTER_PORT="1")
    assert "\nrdma_transport_endpoints 0.0\n" in result.stdout, result.stderr


def test_without_the_extra_the_error_says_what_to_install():
    hide = "import sys; sys.modules['prometheus_client'] = None"
    result = python(f"{hide}; import rdma_transport; print('core'); import rdma_transport.metrics")
    assert result.stdout == "core\n"
    assert result.stderr.rstrip().endswith("pip install 'rdma_transport[metrics]'")
