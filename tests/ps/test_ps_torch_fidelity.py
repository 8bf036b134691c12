"""TorchWorker gives what torch.optim gives, or raises."""

import copy
import ctypes
import os
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest
from training import index_of, results, start

import rdma_transport as rt
from rdma_transport import ps

pytestmark = [pytest.mark.framework, pytest.mark.slow]

WORKERS, STEPS, ROWS = 3, 12, 3000


def alone_with(job, optimizer, **options):
    cluster = job(2, 1)
    return cluster.worker(0), cluster.serve(optimizer, **options)


# ---- Two servers and three workers ----


def recommender(torch, table):
    """`words` spans both servers, and `rare` has a gradient only now and then, at one worker."""
    nn = torch.nn
    torch.manual_seed(0)
    parts = {"words": nn.Embedding(ROWS, 40, sparse=True), "users": table}
    return nn.ModuleDict(parts | {"head": nn.Linear(48, 3), "rare": nn.Linear(48, 3)})


def loss_of(torch, model, step, worker):
    random = torch.Generator().manual_seed(step * WORKERS + worker)
    ids = (torch.rand(2, 64, generator=random) ** 4 * ROWS).long()
    ids[0, :8] = ROWS - 1 - ids[0, :8]
    features = torch.cat([model["words"](ids[0]), model["users"](ids[1])], 1)
    head = model["rare" if (step % 4, worker) == (1, 2) else "head"]
    return head(features).square().mean()


NO_DECAY = {"words.*": {"weight_decay": 0}, "users.*": {"weight_decay": 0, "lr": 0.02}}
PLAIN = {name: {**it, "momentum": 0, "nesterov": False} for name, it in NO_DECAY.items()}
# Ours and torch's for the dense parameters, their options, torch's for sparse ones, and the groups.
RECIPES = {
    "SGD": ({"momentum": 0.9, "nesterov": True}, "SGD", PLAIN),
    "Adam": ({"eps": 1e-5}, "SparseAdam", NO_DECAY),
    "AdamW": ({"eps": 1e-5, "betas": (0.8, 0.9)}, "SparseAdam", NO_DECAY),
    "Adagrad": ({"eps": 1e-5}, "Adagrad", NO_DECAY),
}


@pytest.mark.parametrize("clip_norm", [None, 0.5])
@pytest.mark.parametrize("kind", RECIPES)
def test_dense_and_sparse_with_groups_and_clipping_match_torch(
    job, torch, tmp_path, kind, clip_norm
):
    options, sparse_kind, groups = RECIPES[kind]
    groups = {**groups, "*.bias": {"weight_decay": 0, "lr": 0.03}, "head.bias": {"lr": 99}}
    optimizer = getattr(ps, kind)(0.01, weight_decay=0.1, groups=groups, **options)
    models = [recommender(torch, ps.TorchEmbedding(ROWS, 8)) for _ in range(WORKERS)]
    alone = recommender(torch, torch.nn.Embedding(ROWS, 8, sparse=True))

    def train(endpoint):
        model = models[index_of(endpoint)]
        with ps.TorchWorker(endpoint, model) as worker:
            first = copy.deepcopy(model.state_dict())
            first["users.weight"] = model["users"](torch.arange(ROWS)).detach()
            for step in range(STEPS):
                loss_of(torch, model, step, index_of(endpoint)).backward()
                worker.step()
        return first

    cluster = job(2, WORKERS)
    serving = cluster.serve(optimizer, clip_norm=clip_norm, checkpoint_dir=tmp_path)
    first, *_ = results([start(train, cluster.worker(it)) for it in range(WORKERS)] + serving)

    alone.load_state_dict(first)
    heads = [alone["head"], alone["rare"]]
    biases = {"params": [it.bias for it in heads], "weight_decay": 0, "lr": 0.03}
    dense = [{"params": [it.weight for it in heads]}, biases]
    sparse = [{"params": [alone["words"].weight]}, {"params": [alone["users"].weight], "lr": 0.02}]
    shared = {it: value for it, value in options.items() if it in ("eps", "betas")}
    references = [
        getattr(torch.optim, kind)(dense, lr=0.01, weight_decay=0.1, **options),
        getattr(torch.optim, sparse_kind)(sparse, lr=0.01, **shared),
    ]
    norms = []
    for step in range(STEPS):
        alone.zero_grad()
        (sum(loss_of(torch, alone, step, it) for it in range(WORKERS)) / WORKERS).backward()
        grads = [it.grad for it in alone.parameters() if it.grad is not None]
        norms.append(torch.nn.utils.get_total_norm([it.to_dense() for it in grads]))
        for grad in grads if clip_norm else ():
            grad *= min(1, clip_norm / (norms[-1].item() + 1e-6))
        for reference in references:
            reference.step()
    assert max(norms) > 0.5

    expected = alone.state_dict()
    saved = ps.load_checkpoint(tmp_path, framework="torch")
    torch.testing.assert_close(saved, dict(expected), rtol=1.3e-6, atol=1e-5)
    assert not torch.equal(saved["users.weight"], first["users.weight"])
    for model in models:
        for name, tensor in model.state_dict().items():
            assert name == "users.weight" or torch.equal(tensor, saved[name])
    fresh = recommender(torch, ps.TorchEmbedding(ROWS, 8))
    dense = ps.load_checkpoint(tmp_path, framework="torch", tables=False)
    assert fresh.load_state_dict(dense, strict=False).missing_keys == ["users.weight"]
    fresh.load_state_dict(saved, strict=True)
    torch.testing.assert_close(dict(fresh.state_dict()), saved)


# ---- One worker, beside torch.optim ----


def unused_head(model, step, x):
    model[int(step > 0)](x).sum().backward()


def unfrozen_later(model, step, x):
    model[2].requires_grad_(step >= 3)
    model[0](model[2](x)).sum().backward()


def loaded_meanwhile(model, step, x):
    if step == 3:
        model.load_state_dict({name: it * 0 + 1 for name, it in model.state_dict().items()})
    model[0](x).sum().backward()


def clipped_through_data(model, step, x):
    model[0].weight.data.clamp_(-0.05, 0.05)
    model[1](model[0](x)).sum().backward()


def followed_by_a_frozen_copy(model, step, x):
    model[2].weight.data.lerp_(model[0].weight.data, 0.5)
    model[2](model[0](x)).sum().backward()


def normalized(model, step, x):
    model[0](model[3](x + step)).square().sum().backward()


@pytest.mark.parametrize(
    "recipe",
    [
        *(unused_head, unfrozen_later, loaded_meanwhile),
        *(clipped_through_data, followed_by_a_frozen_copy, normalized),
    ],
)
def test_a_recipe_ends_as_under_torch_optim_also_over_a_resume(job, torch, tmp_path, recipe):
    def make(seed):
        torch.manual_seed(seed)
        layers = [torch.nn.Linear(4, 4) for _ in range(3)]
        model = torch.nn.Sequential(*layers, torch.nn.BatchNorm1d(4), torch.nn.Linear(4, 4))
        model[4].weight = model[1].weight
        model[2].requires_grad_(False)
        return model

    alone, x = make(0), torch.randn(16, 4)
    reference = torch.optim.Adam(alone.parameters(), 0.01, eps=1e-4)
    for step in range(8):
        recipe(alone, step, x)
        reference.step()
        reference.zero_grad()
    for seed, steps in [(0, range(5)), (1, range(5, 8))]:
        endpoint, serving = alone_with(job, ps.Adam(0.01, eps=1e-4), checkpoint_dir=tmp_path)
        model = make(seed)
        with ps.TorchWorker(endpoint, model) as worker:
            for step in steps:
                recipe(model, step, x)
                worker.step()
        results(serving)
    torch.testing.assert_close(model.state_dict(), alone.state_dict())
    assert model[4].weight is model[1].weight
    loaded = make(2)
    loaded.load_state_dict(ps.load_checkpoint(tmp_path, framework="torch"), strict=True)
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("dtype", ["float64", "float32", "bfloat16"])
def test_small_edits_through_data_are_kept(job, torch, tmp_path, dtype):
    nn = torch.nn
    model = nn.Sequential(nn.Embedding(9001, 8, sparse=True), nn.Linear(301, 99))
    model.append(nn.BatchNorm1d(20_000)).to(getattr(torch, dtype))
    words, weight, x = (
        model[0].weight,
        model[1].weight,
        torch.zeros(2, 20_000, dtype=model[1].bias.dtype),
    )
    x[:, 1] = 5
    edits = [
        lambda: words.data[3, 1].zero_(),
        lambda: setattr(words, "data", words.data.index_fill(0, torch.tensor(7), 1)),
        lambda: weight.data[50, 2].zero_(),
        lambda: weight.data[-1, -2].zero_(),
        lambda: weight.data.neg_(),
        lambda: weight.data.copy_(weight.data[[0, 2, 1, *range(3, 99)]]),
        lambda: model[2](x),
    ]
    endpoint, serving = alone_with(job, ps.SGD(), checkpoint_dir=tmp_path, checkpoint_every=1)
    with ps.TorchWorker(endpoint, model) as worker:
        for edit in edits:
            edit()
            expected = copy.deepcopy(model.state_dict())
            worker.step()
            worker.step()
            saved = ps.load_checkpoint(tmp_path, framework="torch")
            torch.testing.assert_close(saved, dict(expected), rtol=0, atol=0)
    results(serving)


@pytest.mark.parametrize("frozen", [False, True], ids=["sparse", "frozen"])
def test_writes_to_an_embedding_through_any_view_are_kept(job, torch, tmp_path, frozen):
    model = torch.nn.Embedding(9001, 8, sparse=not frozen).requires_grad_(not frozen)
    weight = model.weight
    views = [
        lambda: weight.data.numpy()[3],
        lambda: weight.numpy(force=True)[4],
        lambda: weight[5].detach().numpy(),
        lambda: torch.detach(input=weight).numpy()[6],
        lambda: weight.unbind()[7].detach().numpy(),
        lambda: np.from_dlpack(model.state_dict()["weight"])[8],
        *([lambda: np.asarray(weight)[9], lambda: np.from_dlpack(weight)[10]] if frozen else []),
    ]
    lasting = [
        views[0],
        views[-1],
        lambda: torch.empty(0).set_(weight).detach().numpy()[11],
        lambda: np.ctypeslib.as_array((ctypes.c_float * 8).from_address(weight.data_ptr())),
    ]
    endpoint, serving = alone_with(job, ps.SGD(), checkpoint_dir=tmp_path, checkpoint_every=1)

    def check(value):
        worker.step()
        worker.step()
        assert (ps.load_checkpoint(tmp_path)["weight"] == value).sum() == 1

    with ps.TorchWorker(endpoint, model) as worker:
        for value, view in enumerate(views, 100):
            view()[1] = value
            check(value)
        for value, view in enumerate(lasting, 100):
            kept = view()
            for again in (100, 200):
                kept[2] = value + again
                check(value + again)
            del kept
            worker.step()
    results(serving)
    assert type(weight) is torch.nn.Parameter


def write_unreported(torch, weight, row):
    """As a C extension does. The second element of these rows is not in a step's sample."""
    with torch._C.DisableTorchFunctionSubclass():
        address = weight.data_ptr() + (row * weight.stride(0) + 1) * weight.element_size()
    ctypes.memset(address, 0x41, weight.element_size())


@pytest.mark.parametrize("then", ["its row is pulled", "all is pulled", "nothing", "close"])
@pytest.mark.parametrize(("dtype", "width"), [("float32", 32), ("bfloat16", 63)])
def test_a_write_to_an_embedding_that_torch_does_not_report_raises(
    job, torch, tmp_path, then, dtype, width
):
    model = torch.nn.Embedding(9001, width, sparse=True, dtype=getattr(torch, dtype))
    endpoint, serving = alone_with(job, ps.SGD(0.1), checkpoint_dir=tmp_path)

    def step(*ids):
        if ids:
            model(torch.tensor(ids)).square().sum().backward()
        worker.step()

    def go_on():
        if then == "close":
            worker.close()
        if then == "all is pulled":
            model.weight.sum().backward()
        # A checksum of this weight is compared once in five steps.
        for _ in range(5):
            step(*[3] * (then == "its row is pulled"))

    with ps.TorchWorker(endpoint, model) as worker:
        for at in range(12):
            step(3, 3, at, 9000 - at)
        write_unreported(torch, model.weight, 3)
        with pytest.raises(rt.ConfigError, match="'weight' has been written to through a view"):
            go_on()
        if then != "close":
            go_on()
    results(serving)
    saved = ps.load_checkpoint(tmp_path, framework="torch")["weight"]
    assert (saved != model.weight).sum() == (then == "close")
    if then == "nothing":
        assert saved[3, 1].item() == pytest.approx(12.07, abs=0.02)


@pytest.mark.parametrize("worker_is", ["kept", "dropped", "replaced"])
def test_a_worker_that_is_never_closed_logs_what_the_servers_lack(torch, job, caplog, worker_is):
    model = torch.nn.Sequential(torch.nn.Embedding(9001, 32, sparse=True), torch.nn.Linear(32, 1))
    endpoint, serving = alone_with(job, ps.SGD(0.1))
    worker = ps.TorchWorker(endpoint, model)
    model(torch.tensor([3])).sum().backward()
    worker.step()
    write_unreported(torch, model[0].weight, 3)
    model[1].bias.data.add_(1)
    if worker_is == "dropped":
        del worker
    if worker_is == "replaced":
        ps.TorchWorker(endpoint, model).step()
    endpoint.close()
    results(serving)
    assert "Traceback" not in caplog.text
    assert "'0.weight' has been written to through a view" in caplog.text
    assert "'1.bias' was written to after the last step" in caplog.text
    assert type(model[0].weight) is torch.nn.Parameter


@pytest.mark.parametrize("kind", ["Embedding", "EmbeddingBag", "compiled"])
def test_a_step_reads_an_embedding_whole_only_while_it_has_a_view(job, torch, monkeypatch, kind):
    from rdma_transport.ps import _torch_edits

    model = getattr(torch.nn, kind, torch.nn.Embedding)(9001, 8, sparse=True)
    alone, ids = copy.deepcopy(model), torch.tensor([[1, 5, 5]])
    reference = torch.optim.SGD(alone.parameters(), 0.1)
    forward = torch.compile(model, backend="eager") if kind == "compiled" else model
    digest, whole = _torch_edits._digest, []
    monkeypatch.setattr(
        _torch_edits, "_digest", lambda it, sample: whole.append(not sample) or digest(it, sample)
    )

    def reads_whole():
        whole.clear()
        for it in (forward, alone):
            it(ids).square().sum().backward()
        worker.step()
        reference.step()
        reference.zero_grad()
        return any(whole)

    endpoint, serving = alone_with(job, ps.SGD(0.1))
    with ps.TorchWorker(endpoint, model) as worker:
        reads_whole()
        assert not reads_whole()
        state = model.state_dict()
        assert [reads_whole(), reads_whole()] == [True, True]
        del state
        assert [reads_whole(), reads_whole()] == [True, False]
        model.load_state_dict({"weight": model.weight.detach().clone()}, assign=True)
        reads_whole()
        model.to("cpu")
        assert not reads_whole()
        assert type(copy.deepcopy(model).weight) is torch.nn.Parameter
        endpoint.send("weight", model.weight, dst=endpoint.name)
        sent = endpoint.recv("weight", endpoint.name, framework="torch")
    results(serving)
    torch.testing.assert_close(sent, alone.weight.detach())


def test_a_sparse_embedding_works_with_subclasses_compiled_edits_and_swaps(job, torch, tmp_path):
    class Marked(torch.Tensor):
        pass

    def edit():
        model.weight.data[3, 1] = 100

    def load_by_swapping():
        state = {"weight": model.weight.detach().clone().index_fill(0, torch.tensor(4), 101)}
        torch.__future__.set_swap_module_params_on_conversion(True)
        try:
            model.load_state_dict(state)
        finally:
            torch.__future__.set_swap_module_params_on_conversion(False)

    def edit_through_numpy():
        model.weight.data.numpy()[5, 1] = 102

    model = torch.nn.Embedding(9001, 8, sparse=True)
    endpoint, serving = alone_with(job, ps.SGD(), checkpoint_dir=tmp_path, checkpoint_every=1)
    with ps.TorchWorker(endpoint, model) as worker:
        assert type(model(torch.tensor([1]).as_subclass(Marked))) is Marked
        edits = [torch.compile(edit, backend="eager"), load_by_swapping, edit_through_numpy]
        for row, it in enumerate(edits, 3):
            it()
            # A step's checkpoint is complete once the next step has returned.
            worker.step()
            worker.step()
            assert ps.load_checkpoint(tmp_path)["weight"][row, 1] == 97 + row
    results(serving)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_a_view_of_an_embedding_can_be_traced_and_transformed(job, torch):
    model, x = torch.nn.Embedding(9001, 8).requires_grad_(False), torch.ones(8)

    def total(x):
        return (x @ model.weight.T).sum()

    endpoint, serving = alone_with(job, ps.SGD())
    with ps.TorchWorker(endpoint, model) as worker:
        gradient = torch.func.grad(total)(x)
        worker.step()
        traced = torch.jit.trace(total, x)(x)
    results(serving)
    torch.testing.assert_close(gradient, model.weight.sum(0), rtol=1e-4, atol=1e-2)
    torch.testing.assert_close(traced, total(x))


def test_a_module_that_is_moved_to_shared_memory_goes_on_training(job, torch, tmp_path):
    model = torch.nn.Sequential(torch.nn.Embedding(9001, 8, sparse=True), torch.nn.Linear(8, 2))
    alone = copy.deepcopy(model)
    reference = torch.optim.SGD(alone.parameters(), 0.1)
    endpoint, serving = alone_with(job, ps.SGD(0.1), checkpoint_dir=tmp_path)
    with ps.TorchWorker(endpoint, model) as worker:
        for step in range(4):
            for it in (model, alone):
                if step == 1:
                    it.share_memory()
                if step == 2:
                    it[0].weight.data.numpy()[3, 1] = 7
                it(torch.tensor([1, 5])).square().sum().backward()
            worker.step()
            reference.step()
            reference.zero_grad()
    results(serving)
    assert all(it.is_shared() for it in model.parameters())
    torch.testing.assert_close(model.state_dict(), alone.state_dict())
    saved = ps.load_checkpoint(tmp_path, framework="torch")
    torch.testing.assert_close(saved, dict(alone.state_dict()))


def test_a_tables_weight_refuses_what_needs_its_values(job, torch, tmp_path):
    nn, ids = torch.nn, torch.arange(2)
    model = nn.ModuleList([ps.TorchEmbedding(10**8, 4), ps.TorchEmbedding(10**8, 4)])
    model[1].weight = model[0].weight
    model = pickle.loads(pickle.dumps(copy.deepcopy(model)))
    weight = model[0].weight
    for use in [
        lambda: nn.init.zeros_(weight),
        lambda: weight.data.normal_(),
        lambda: setattr(weight, "data", torch.ones(1)),
        lambda: weight[ids],
        lambda: torch.ones(4) @ weight.T,
        lambda: nn.functional.embedding_bag(ids[None], weight, sparse=True),
    ]:
        with pytest.raises(rt.ConfigError, match="weight is on the servers"):
            use()
    endpoint, serving = alone_with(job, ps.SGD(1))
    with ps.TorchWorker(endpoint, model) as worker:
        before, older = model[0](ids), copy.deepcopy(model.state_dict())
        (before + model[1](ids)).sum().backward()
        worker.step()
        torch.testing.assert_close(model[1](ids), before - 2)
        model.load_state_dict(model.state_dict())
        with pytest.raises(RuntimeError, match="does not hold its rows of that time"):
            model.load_state_dict(older)
        with pytest.raises(rt.ConfigError, match="cannot be saved here"):
            torch.save(model.state_dict(), tmp_path / "model.pt")
        model[0].weight = nn.Parameter(torch.ones(2, 4))
        with pytest.raises(rt.TensorMismatchError, match="has joined the module"):
            worker.step()
        model[1].weight = model[0].weight
        with pytest.raises(rt.TensorMismatchError, match="has been replaced"):
            worker.step()
    results(serving)


def test_an_embedding_that_is_given_values_trains_from_them(job, torch, tmp_path):
    model, ids = ps.TorchEmbedding(5, 2), torch.tensor([1])
    model.load_state_dict({"weight": torch.full((5, 2), 7.0)}, strict=True)
    endpoint, serving = alone_with(job, ps.SGD(1), checkpoint_dir=tmp_path)
    with ps.TorchWorker(endpoint, model) as worker:
        model(ids).sum().backward()
        worker.step()
    results(serving)
    loaded = ps.TorchEmbedding(5, 2)
    loaded.load_state_dict(ps.load_checkpoint(tmp_path, framework="torch"), strict=True)
    assert loaded(torch.arange(3))[:, 0].tolist() == [7, 6, 7]
    with pytest.raises(rt.ConfigError, match="is one checkpoint"):
        ps.Server(job(1, 1).member("ps:0"), ps.SGD(), checkpoint_dir=tmp_path / "step-000000001")


def test_a_module_may_be_emptied_after_the_last_step(job, torch, caplog):
    endpoint, serving = alone_with(job, ps.SGD())
    model = torch.nn.Sequential(torch.nn.Embedding(9001, 2, sparse=True), torch.nn.Linear(2, 2))
    with ps.TorchWorker(endpoint, model) as worker:
        worker.step()
        model.to("meta")
    results(serving)
    assert caplog.text == ""


def test_an_edit_after_the_last_step_is_reported(job, torch, caplog):
    endpoint, serving = alone_with(job, ps.SGD())
    model = torch.nn.Linear(2, 2)
    with ps.TorchWorker(endpoint, model) as worker:
        worker.step()
        model.bias.data.zero_()
    results(serving)
    assert "'bias' was written to after the last step" in caplog.text


@pytest.mark.parametrize("both", [False, True], ids=["alone", "as the other does"])
@pytest.mark.parametrize("frozen", [False, True], ids=["trained", "frozen"])
def test_an_edit_by_a_worker_that_is_left_behind_is_not_lost(job, torch, tmp_path, frozen, both):
    cluster = job(2, 2)
    serving = cluster.serve(ps.SGD(), min_workers=1, grace=0.05, checkpoint_dir=tmp_path)
    models = [torch.nn.Embedding(50, 4, sparse=True).requires_grad_(not frozen) for _ in range(2)]
    with ps.TorchWorker(cluster.worker(0), models[0]) as slow:
        with ps.TorchWorker(cluster.worker(1), models[1]) as fast:
            if both:
                models[1].weight.data.fill_(8)
            fast.step()
            fast.step()
        models[0].weight.data.fill_(7)
        if frozen or both:
            slow.step()
        else:
            with pytest.raises(rt.ConfigError, match=r"'weight' was changed.* left behind"):
                slow.step()
        assert (slow.global_step, slow.local_step) == (2, 0)
        assert models[0].weight.unique().tolist() == [8 if both else 7]
        slow.step()
    results(serving)
    assert np.unique(ps.load_checkpoint(tmp_path)["weight"]).tolist() == [8 if both else 7]


def test_a_second_worker_on_an_endpoint_ends_the_first(job, torch):
    endpoint, serving = alone_with(job, ps.SGD())
    first, second = (ps.TorchWorker(endpoint, torch.nn.Linear(2, 2)) for _ in range(2))
    with pytest.raises(rt.ConfigError, match="another worker has joined as worker:0"):
        first.step()
    first.close()
    with second:
        second.step()
    assert second.global_step == 1
    results(serving)


def test_backward_on_an_older_graph_raises(job, torch):
    endpoint, serving = alone_with(job, ps.SGD(0.1))
    model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Linear(4, 1))
    with ps.TorchWorker(endpoint, model) as worker:
        first, second = (model(torch.ones(4)) for _ in range(2))
        first.backward()
        worker.step()
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            second.backward()
    results(serving)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_keeps_the_weights_that_it_was_forked_with(job, torch):
    endpoint, serving = alone_with(job, ps.SGD(0.1))
    model = torch.nn.Linear(4, 1)
    with ps.TorchWorker(endpoint, model) as worker:
        before, (reading, writing) = model.weight.tolist(), os.pipe()
        if not (child := os.fork()):
            os.read(reading, 1)
            os._exit(model.weight.tolist() != before)
        try:
            model(torch.ones(4)).backward()
            worker.step()
        finally:
            os.write(writing, b"x")
        assert os.waitpid(child, 0)[1] == 0 and model.weight.tolist() != before
    results(serving)


def test_buffers_are_the_first_workers(job, torch):
    def train(endpoint):
        model = torch.nn.BatchNorm1d(2, momentum=1)
        with ps.TorchWorker(endpoint, model) as worker:
            model(torch.full((4, 2), 5.0 + index_of(endpoint))).sum().backward()
            worker.step()
        return model.running_mean.tolist(), model.num_batches_tracked.item()

    cluster = job(2, 2)
    serving = cluster.serve(ps.SGD())
    assert results([start(train, cluster.worker(it)) for it in range(2)]) == [([5, 5], 1)] * 2
    results(serving)


def test_what_cannot_be_followed_raises_and_pushes_nothing(job, torch):
    nn = torch.nn
    endpoint, serving = alone_with(job, ps.SGD(0.1), mode="async")
    with pytest.raises(rt.ConfigError, match="0 has max_norm"):
        ps.TorchWorker(endpoint, nn.Sequential(nn.Embedding(3, 2, max_norm=1)))
    model = nn.Sequential(ps.TorchEmbedding(10**7, 2), nn.Linear(2, 1)).double()
    with pytest.raises(rt.ConfigError, match="only within a TorchWorker"):
        model(torch.tensor([0]))
    with ps.TorchWorker(endpoint, model) as worker:
        model(torch.tensor([[10**7 - 1]])).backward()
        with pytest.raises(RuntimeError, match=r"0\.weight is on the servers"):
            model.load_state_dict({"0.weight": torch.ones(3, 2)}, strict=False)
        model.append(nn.Linear(1, 1))
        with pytest.raises(rt.TensorMismatchError, match=r"'2\.weight' has joined the module"):
            worker.step()
        model.pop(2)
        worker.step()
        copy.deepcopy(model)
        model[1].reset_parameters()
        with pytest.raises(rt.ConfigError, match=r"'1\.weight' was changed since the last step"):
            worker.step()
        assert worker.global_step == 1
    results(serving)


def test_a_module_with_buffers_resumes_from_a_checkpoint_of_version_1(job, torch, tmp_path):
    """That version left out buffers and frozen parameters."""
    stored = shutil.copytree(Path(__file__).with_name("checkpoint-version-1"), tmp_path / "stored")
    before, model = ps.load_checkpoint(stored, framework="torch"), torch.nn.Module()
    for name, tensor in before.items():
        # One of the names is that of a method, which register_parameter refuses.
        model._parameters[name] = torch.nn.Parameter(tensor + 100)
    model.register_parameter("frozen", torch.nn.Parameter(torch.ones(2), requires_grad=False))
    model.register_buffer("count", torch.tensor(7))
    endpoint, serving = alone_with(job, ps.Adam(0.25), checkpoint_dir=stored)
    with ps.TorchWorker(endpoint, model) as worker:
        assert worker.global_step == 3
        model.scale.backward()
        worker.step()
    results(serving)
    expected = before | {
        "scale": before["scale"] - 0.25,
        "frozen": torch.ones(2),
        "count": torch.tensor(7),
    }
    torch.testing.assert_close(ps.load_checkpoint(stored, framework="torch"), expected)
