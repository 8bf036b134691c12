"""A short DDP job over the verbs link, for `make test-torch-verbs`.

Two ranks train on half of each batch, and must reach the weights of one process on the whole.
"""

import copy
import datetime
import multiprocessing
import os
import sys
import tempfile

import torch
import torch._dynamo  # DDP imports it, which is slow in the guest: once here is enough.
import torch.distributed as dist
from torch import nn

import rdma_transport as rt

STEPS = 4
# A gradient of 2 MiB, too large to travel in messages.
WIDTH = 512
PATIENCE = 600


def train(model, batches):
    for batch in batches:
        model.zero_grad()
        model(batch).square().mean().backward()
        with torch.no_grad():
            for weight in model.parameters():
                weight -= 0.1 * weight.grad


def be_rank(rank, path):
    timeout = datetime.timedelta(seconds=PATIENCE)
    dist.init_process_group("rdma", f"file://{path}", timeout, world_size=2, rank=rank)
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh(), nn.Linear(WIDTH, 1)).double()
    batches, reference = torch.randn(STEPS, 8, WIDTH).double(), copy.deepcopy(model)
    train(reference, batches)
    train(nn.parallel.DistributedDataParallel(model), batches.chunk(2, dim=1)[rank])
    torch.testing.assert_close(model.state_dict(), reference.state_dict(), rtol=1e-9, atol=1e-12)

    peer = rt.stats()["peers"][f"rank:{1 - rank}"]
    assert peer["transport"] == "verbs", peer
    assert peer["bytes_received"] >= STEPS * WIDTH * WIDTH * 8, peer
    print(f"rank {rank} has the weights of one process, after {peer['bytes_received']} bytes")
    dist.destroy_process_group()


def main():
    os.environ["RDMA_TRANSPORT_TRANSPORT"] = "verbs"
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        fork = multiprocessing.get_context("fork")
        ranks = [
            fork.Process(target=be_rank, args=(rank, f"{folder}/store"), daemon=True)
            for rank in range(2)
        ]
        for process in ranks:
            process.start()
        for process in ranks:
            process.join(PATIENCE)
    return any(process.exitcode != 0 for process in ranks)


if __name__ == "__main__":
    sys.exit(main())
