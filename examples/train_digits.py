"""Trains a small network on handwritten digits, with two parameter servers and two workers.

    torchrun --standalone --nproc-per-node 4 examples/train_digits.py

It needs torch and scikit-learn. The images are scikit-learn's copy of "Optical Recognition of
Handwritten Digits", by E. Alpaydin and C. Kaynak (1998), from the UCI Machine Learning Repository.
"""

import argparse

import rdma_transport as rt
from rdma_transport import ps

SERVERS = 2
WORKERS = 2
BATCH = 32


def serve(endpoint: rt.Endpoint, steps: int, checkpoint_dir: str | None) -> None:
    optimizer = ps.Adam(lr=lambda step: 0.01 * (1 - step / steps))
    ps.Server(endpoint, optimizer, checkpoint_dir=checkpoint_dir, checkpoint_every=100).serve()


def train(endpoint: rt.Endpoint, steps: int) -> None:
    # The servers need none of these.
    import torch
    from sklearn.datasets import load_digits
    from tqdm import tqdm

    index = endpoint.rank - SERVERS
    digits = load_digits()
    images = torch.tensor(digits.data / 16, dtype=torch.float32)
    labels = torch.tensor(digits.target)
    torch.manual_seed(0)
    held_out, training = torch.randperm(len(images)).tensor_split([len(images) // 5])
    mine = training[index::WORKERS]
    model = torch.nn.Sequential(torch.nn.Linear(64, 128), torch.nn.ReLU(), torch.nn.Linear(128, 10))

    with ps.TorchWorker(endpoint, model) as worker:
        first = worker.global_step
        for step in tqdm(range(first, steps), initial=first, total=steps, disable=index > 0):
            # A batch that depends only on the step is the same after a restart.
            torch.manual_seed(step * WORKERS + index)
            batch = mine[torch.randint(len(mine), [BATCH])]
            torch.nn.functional.cross_entropy(model(images[batch]), labels[batch]).backward()
            worker.step()

    if index == 0:
        right = model(images[held_out]).argmax(dim=1) == labels[held_out]
        print(f"accuracy on {len(held_out)} held-out images: {right.float().mean():.1%}")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--steps", type=int, default=400, help="(default: 400)")
    parser.add_argument(
        "--checkpoint-dir", metavar="FOLDER", help="save here, and resume from here"
    )
    options = parser.parse_args()
    endpoint = rt.init(jobs={"ps": SERVERS, "worker": WORKERS})
    if endpoint.rank < SERVERS:
        serve(endpoint, options.steps, options.checkpoint_dir)
    else:
        train(endpoint, options.steps)


if __name__ == "__main__":
    main()
