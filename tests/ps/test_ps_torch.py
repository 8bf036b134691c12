"""Against torch.optim, in one process."""

import copy

import pytest
from training import index_of, results, start

from rdma_transport import ps

pytestmark = [pytest.mark.framework, pytest.mark.slow]

STEPS = 20
WORKERS = 3
OPTIMIZERS = {
    "plain SGD": ("SGD", {"lr": 0.1}),
    "momentum": ("SGD", {"lr": 0.05, "momentum": 0.9}),
    "default Adam": ("Adam", {}),
    "Adam": ("Adam", {"lr": 0.01, "betas": (0.8, 0.95), "eps": 1e-4}),
    "Nesterov": ("SGD", {"lr": 0.05, "momentum": 0.9, "nesterov": True, "weight_decay": 1e-3}),
    "Adam with decay": ("Adam", {"eps": 1e-4, "weight_decay": 0.01}),
    "AdamW": ("AdamW", {"lr": 0.01, "eps": 1e-4, "weight_decay": 0.1}),
    "Adagrad": ("Adagrad", {"eps": 1e-4, "weight_decay": 0.01}),
}


def network(torch, seed):
    torch.manual_seed(seed)
    nn = torch.nn
    return nn.Sequential(nn.Linear(200, 300), nn.Tanh(), nn.Linear(300, 4))


def decay(step):
    return 0.9**step


@pytest.mark.parametrize("scheduled", [False, True], ids=["steady", "scheduled"])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_two_servers_and_three_workers_match_torch_optim(job, torch, name, scheduled):
    kind, options = OPTIMIZERS[name]
    models = [network(torch, seed) for seed in range(WORKERS)]
    inputs, targets = torch.randn(STEPS, WORKERS, 8, 200), torch.randn(STEPS, WORKERS, 8, 4)
    alone = copy.deepcopy(models[0])
    optimizer = getattr(torch.optim, kind)(alone.parameters(), **options)
    rate = optimizer.defaults["lr"]
    for step in range(STEPS):
        optimizer.param_groups[0]["lr"] = rate * decay(step * scheduled)
        optimizer.zero_grad()
        losses = map(torch.nn.functional.mse_loss, map(alone, inputs[step]), targets[step])
        (sum(losses) / WORKERS).backward()
        optimizer.step()

    def train(endpoint):
        index = index_of(endpoint)
        with ps.TorchWorker(endpoint, models[index]) as worker:
            for x, y in zip(inputs[:, index], targets[:, index], strict=True):
                torch.nn.functional.mse_loss(models[index](x), y).backward()
                worker.step()
            assert (worker.global_step, worker.local_step) == (STEPS, STEPS)

    cluster = job(2, WORKERS)
    schedule = {"lr": lambda step: rate * decay(step)} if scheduled else {}
    serving = cluster.serve(getattr(ps, kind)(**{**options, **schedule}))
    results([start(train, cluster.worker(index)) for index in range(WORKERS)] + serving)
    for model in models:
        # These are torch's tolerances for float32.
        torch.testing.assert_close(model.state_dict(), alone.state_dict(), rtol=1.3e-6, atol=1e-5)


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_given_the_same_gradients_the_optimizers_agree_to_the_last_bits(torch, name):
    kind, options = OPTIMIZERS[name]
    torch.manual_seed(0)
    theirs = torch.zeros(10_000, requires_grad=True)
    ours = theirs.detach().clone().numpy()
    optimizer, reference = (
        getattr(ps, kind)(**options),
        getattr(torch.optim, kind)([theirs], **options),
    )
    state = {slot: ours.copy() for slot in optimizer.slots}
    scales = torch.logspace(-10, 3, len(ours))
    for step in range(STEPS):
        theirs.grad = (torch.rand(len(ours)) + 0.1) * scales
        optimizer.update("w", step, ours, theirs.grad.numpy().copy(), state)
        reference.step()
    torch.testing.assert_close(torch.from_numpy(ours), theirs.detach(), rtol=1.3e-6, atol=0)


def test_torch_tensors_come_back_as_torch_tensors(job, torch):
    cluster = job(2, 1)
    serving = cluster.serve(ps.SGD(0.5))
    given = {
        "transposed": torch.arange(6.0, requires_grad=True).reshape(2, 3).T,
        "bfloat16": torch.arange(4, dtype=torch.bfloat16),
        "scalar": torch.tensor(3.0, dtype=torch.bfloat16),
    }
    with ps.Worker(cluster.worker(0)) as worker:
        for unfit in (torch.ones(2, device="meta"), torch.ones(2).to_sparse()):
            with pytest.raises(TypeError, match="'w' must be a dense tensor on the CPU"):
                worker.init({"w": unfit})
        worker.init(given)
        halves = {name: value / 2 for name, value in given.items()}
        torch.testing.assert_close(worker.step(given), halves, rtol=0, atol=0)
    results(serving)


def test_the_adapter_copes_with_frozen_unused_tied_and_sparse_parameters(job, torch):
    nn = torch.nn
    model = nn.ModuleDict(
        {it: nn.Linear(2, 2, bias=False) for it in ("frozen", "unused", "a", "b")}
    )
    model["table"] = nn.Embedding(3, 2, sparse=True)
    model["frozen"].requires_grad_(False)
    model["b"].weight = model["a"].weight
    alone = copy.deepcopy(model)
    for it in (model, alone):
        it["b"](it["a"](it["frozen"](it["table"](torch.tensor([1]))))).sum().backward()
    torch.optim.SGD(alone.parameters(), lr=0.5).step()

    cluster = job(1, 1)
    serving = cluster.serve(ps.SGD(0.5))
    with ps.TorchWorker(cluster.worker(0), model) as worker:
        worker.step()
    results(serving)
    torch.testing.assert_close(model.state_dict(), alone.state_dict())
    assert all(param.grad is None for param in model.parameters())
