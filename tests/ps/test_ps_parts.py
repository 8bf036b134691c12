"""The layout, the optimizers' appetite, a server's memory, and bad arguments."""

import math
import re
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from training import initial, results, start

import rdma_transport as rt
from rdma_transport import ps
from rdma_transport.ps._layout import DTYPES, Layout, size_of
from rdma_transport.ps._share import Share, Step

ENTRIES = st.tuples(st.sampled_from(sorted(DTYPES)), st.lists(st.integers(0, 700), max_size=2))


@pytest.mark.slow
@settings(deadline=None, max_examples=60, database=None)
@given(st.dictionaries(st.text(max_size=3), ENTRIES, max_size=12), st.integers(1, 9))
def test_pieces_cover_every_element_once_and_shares_are_equal_to_a_row(model, servers):
    layout = Layout(model, servers)
    assert layout.pieces == Layout(dict(reversed(model.items())), servers).pieces
    assert sorted(layout.in_turns(), key=lambda piece: piece.index) == layout.pieces
    covered, shares, end = dict.fromkeys(model, 0), [0] * servers, 0
    for piece in layout.pieces:
        assert piece.offset >= end and piece.offset % piece.dtype.itemsize == 0
        end = piece.offset
        for name, start_at, stop in piece.runs:
            assert (start_at, piece.dtype.name) == (covered[name], model[name][0])
            assert layout.offsets[name] + start_at * piece.dtype.itemsize == end
            assert stop % math.prod(model[name][1][1:]) == 0
            covered[name] = stop
            end += (stop - start_at) * piece.dtype.itemsize
        assert end == piece.offset + piece.size <= layout.size
        shares[piece.server] += piece.size
    assert covered == {name: math.prod(shape) for name, (_, shape) in model.items()}
    row = max((size_of([dtype, shape[1:]]) for dtype, shape in model.values()), default=0)
    assert max(shares) < sum(map(size_of, model.values())) / servers + row + 1


def test_a_thousand_small_tensors_travel_in_a_few_pieces():
    assert len(Layout({f"t{it}": ["float32", [256]] for it in range(1000)}, 2).pieces) <= 6


@pytest.mark.parametrize("optimizer", [ps.SGD(momentum=0.9), ps.Adam()], ids=repr)
def test_an_update_allocates_no_array(optimizer):
    share = Share({"model": {"w": ["float32", [1 << 20]]}, "tables": {}}, 0, 1, optimizer)
    share.params["w"][:] = 1
    gradients = [np.ones_like(portion.params) for portion in share.portions]
    tracemalloc.start()
    try:
        for portion, gradient in zip(share.portions, gradients, strict=True):
            share.update(portion, gradient, Step(0, 1, {}))
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 64 << 10
    assert (share.params["w"] < 1).all()


def resident(field):
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def serve_and_measure(parent, cluster, folder):
    before = resident("VmRSS")
    with rt.Endpoint(cluster, "ps:0") as endpoint:
        ps.Server(endpoint, ps.Adam(), checkpoint_dir=folder).serve()
    return resident("VmHWM") - before


@pytest.mark.slow
def test_a_server_needs_at_most_two_more_copies_of_its_share(job, remote, tmp_path):
    """The first job saves a checkpoint, and the second also reads one."""
    ones = {"w": np.ones(12 << 20, np.float32)}

    def step_once(endpoint):
        with ps.Worker(endpoint) as worker:
            worker.init(ones)
            worker.step(ones)

    for workers in (2, 8):
        cluster = job(1, workers)
        server = remote(serve_and_measure, cluster.cluster, tmp_path)
        results([start(step_once, cluster.worker(index)) for index in range(workers)])
        assert 3 < server.hear(60) / ones["w"].nbytes <= 3 + 2


class BadSlots(ps.SGD):
    slots = "velocity"


def test_bad_arguments_are_named(job, endpoint):
    cluster = job(1, 2)
    server, worker = cluster.member("ps:0"), ps.Worker(cluster.worker(0))

    def serve(*arguments, **options):
        return lambda: ps.Server(server, ps.SGD(), *arguments, **options)

    for call, error, complaint in [
        (serve("Sync"), rt.ConfigError, "mode must be one of sync, async, bounded"),
        (serve("bounded"), rt.ConfigError, "needs a staleness"),
        (serve("sync", staleness=1), rt.ConfigError, "no other mode"),
        (serve("bounded", staleness=-1), rt.ConfigError, "staleness must be"),
        (serve(min_workers=0), rt.ConfigError, "min_workers must be"),
        (serve(min_workers=1.5), rt.ConfigError, "min_workers must be"),
        (serve(min_workers=3), rt.ConfigError, "has only 2"),
        (serve(grace=math.nan), rt.ConfigError, "grace must be"),
        (serve(checkpoint_every=0), rt.ConfigError, "checkpoint_every must be"),
        (serve(checkpoint_keep=0), rt.ConfigError, "checkpoint_keep must be"),
        (serve(checkpoint_dir=""), rt.ConfigError, "must be a path"),
        (lambda: ps.Server(server, ps.Adam), TypeError, "must be a ps.Optimizer"),
        (lambda: ps.Server(server, BadSlots()), rt.ConfigError, "slots must be"),
        (lambda: ps.Server(cluster.worker(0), ps.SGD()), rt.ConfigError, "worker:0 is not"),
        (lambda: ps.Worker(server), rt.ConfigError, "ps:0 is not"),
        (lambda: ps.Worker(None), TypeError, "give an endpoint"),
        (lambda: ps.Worker(endpoint()), rt.ConfigError, 'no job "ps"'),
        (lambda: ps.TorchWorker(cluster.worker(0), {}), TypeError, "give a torch.nn.Module"),
        (lambda: ps.SGD(-1), rt.ConfigError, "lr must be"),
        (lambda: ps.SGD("0.1"), rt.ConfigError, "lr must be"),
        (lambda: ps.SGD(momentum=math.inf), rt.ConfigError, "momentum must be"),
        (serve(clip_norm=0), rt.ConfigError, "clip_norm must be above 0"),
        (serve(listen=5000), rt.ConfigError, "listen must be"),
        (lambda: ps.SGD(nesterov=True), rt.ConfigError, "nesterov needs a momentum"),
        (lambda: ps.AdamW(weight_decay=-1), rt.ConfigError, "weight_decay must be"),
        (lambda: ps.Adagrad(groups=[{"lr": 1}]), rt.ConfigError, "groups must map"),
        (lambda: ps.Adagrad(groups={"*": 0}), rt.ConfigError, "groups must map"),
        (lambda: ps.Adam(groups={"*": {"momentum": 1}}), rt.ConfigError, "'momentum' is none of"),
        (lambda: ps.Adam(groups={"*": {"lr": -1}}), rt.ConfigError, r"group '\*', lr must be"),
        (lambda: ps.Adam(betas=0.9), rt.ConfigError, "two numbers"),
        (lambda: ps.Adam(betas=(0.9, 1)), rt.ConfigError, r"betas\[1\].* below 1"),
        (
            lambda: ps.SGD(lambda step: None).update("w", 7, *np.ones((2, 1)), {}),
            rt.ConfigError,
            r"lr\(7\)",
        ),
        (lambda: worker.step(initial()), rt.ConfigError, "call init"),
        (lambda: worker.init({}), rt.ConfigError, "no parameters"),
        (lambda: worker.init([np.ones(1)]), TypeError, "give a mapping"),
        (lambda: worker.init({1: np.ones(1)}), TypeError, "name must be text"),
        (lambda: worker.init({"\udc80": np.ones(1)}), rt.ConfigError, "must be printable"),
        (lambda: worker.init({"w": None}), TypeError, "'w' is a NoneType"),
        (lambda: worker.init({"count": np.arange(2)}), TypeError, "'count' is int64"),
    ]:
        with pytest.raises(error, match=complaint):
            call()
    worker.close()
    with pytest.raises(rt.ConfigError, match="closed"):
        worker.init(initial())
