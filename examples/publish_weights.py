"""Rank 0 trains, and now and then sends its state dict to every other rank, which serves it.

    torchrun --standalone --nproc-per-node 3 examples/publish_weights.py

It needs torch. Each process prints its answer to the same question, so that they can be compared.
"""

import sys

import torch

import rdma_transport as rt

VERSIONS = 3
STEPS_IN_A_VERSION = 20
QUESTION = torch.linspace(0, 1, 16).unsqueeze(0)


def answer(endpoint: rt.Endpoint, model: torch.nn.Module, version: int) -> None:
    with torch.no_grad():
        value = model.eval()(QUESTION).item()
    # One write, so that the lines of several processes do not mix.
    sys.stdout.write(f"version {version}: {endpoint.name} answers {value:.4f}\n")


def train(endpoint: rt.Endpoint, model: torch.nn.Module) -> None:
    """The model learns to add up its inputs."""
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for version in range(VERSIONS):
        model.train()
        for _ in range(STEPS_IN_A_VERSION):
            inputs = torch.rand(64, 16)
            optimizer.zero_grad()
            torch.nn.functional.mse_loss(model(inputs), inputs.sum(1, keepdim=True)).backward()
            optimizer.step()
        # The whole dict is one transfer, buffers included. It is borrowed until the sends end.
        state = model.state_dict()
        others = endpoint.members[1:]
        rt.wait_all([endpoint.isend("weights", state, name, step=version) for name in others])
        answer(endpoint, model, version)


def infer(endpoint: rt.Endpoint, model: torch.nn.Module) -> None:
    for version in range(VERSIONS):
        # A state dict shares the model's memory, so there is nothing to load afterwards.
        endpoint.recv("weights", src=0, step=version, out=model.state_dict())
        answer(endpoint, model, version)


def main() -> None:
    nn = torch.nn
    model = nn.Sequential(nn.Linear(16, 64), nn.BatchNorm1d(64), nn.ReLU(), nn.Linear(64, 1))
    endpoint = rt.init()
    if endpoint.size == 1:
        sys.exit(f"start several processes:\n{__doc__}")
    (infer if endpoint.rank else train)(endpoint, model)


if __name__ == "__main__":
    main()
