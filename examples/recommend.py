"""Trains a recommender whose embeddings live only on two parameter servers, with two workers.

    torchrun --standalone --nproc-per-node 4 examples/recommend.py

It needs torch. The ratings are generated: each user and item has hidden tastes, a few of each are
far more active than the rest, and their ids are scattered over ten million.
"""

import argparse
from typing import Any

import rdma_transport as rt
from rdma_transport import ps

SERVERS = 2
WORKERS = 2
BATCH = 1024
IDS = 10_000_000
ACTIVE = 3000
WIDTH = 16
NOISE = 0.1


def ratings(seed: int) -> tuple[Any, Any, Any]:
    """A batch that depends only on its seed, and so is the same after a restart."""
    import torch

    tastes = torch.randn(2, ACTIVE, 4, generator=torch.Generator().manual_seed(0)) / 2**0.5
    random = torch.Generator().manual_seed(1 + seed)
    users, items = (torch.rand(2, BATCH, generator=random) ** 3 * ACTIVE).long()
    stars = 3 + (tastes[0, users] * tastes[1, items]).sum(1)
    stars += NOISE * torch.randn(BATCH, generator=random)
    return users * 7919 % IDS, items * 104729 % IDS, stars


def train(endpoint: rt.Endpoint, steps: int) -> None:
    # The servers need none of these.
    import torch
    from tqdm import tqdm

    class Recommender(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.users = ps.TorchEmbedding(IDS, WIDTH, std=0.05)
            self.items = ps.TorchEmbedding(IDS, WIDTH, std=0.05)
            self.mean = torch.nn.Parameter(torch.tensor(2.5))

        def forward(self, users: torch.Tensor, items: torch.Tensor) -> Any:
            return self.mean + (self.users(users) * self.items(items)).sum(1)

    index, model = endpoint.rank - SERVERS, Recommender()
    with ps.TorchWorker(endpoint, model) as worker:
        first = worker.global_step
        users, items, stars = ratings(first * WORKERS + index)
        progress = tqdm(range(first, steps), initial=first, total=steps, disable=index > 0)
        for step in progress:
            loss = torch.nn.functional.mse_loss(model(users, items), stars)
            loss.backward()
            # The next batch's vectors come as soon as the servers have taken this step.
            users, items, stars = ratings((step + 1) * WORKERS + index)
            model.users.prefetch(users)
            model.items.prefetch(items)
            worker.step()
            progress.set_postfix(loss=f"{loss.item():.3f}", refresh=False)

        if index == 0:
            error = (model(users, items) - stars).square().mean().sqrt()
            print(
                f"an error of {error:.2f} on new ratings; their mean alone gives {stars.std():.2f}"
            )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--steps", type=int, default=600, help="(default: 600)")
    parser.add_argument(
        "--checkpoint-dir", metavar="FOLDER", help="save here, and resume from here"
    )
    options = parser.parse_args()
    endpoint = rt.init(jobs={"ps": SERVERS, "worker": WORKERS})
    if endpoint.rank < SERVERS:
        ps.Server(endpoint, ps.Adagrad(0.2), checkpoint_dir=options.checkpoint_dir).serve()
    else:
        train(endpoint, options.steps)


if __name__ == "__main__":
    main()
