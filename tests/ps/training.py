"""A toy problem whose gradients depend on the worker, the step and the parameters."""

import threading
from concurrent.futures import Future

import numpy as np

from rdma_transport import ps
from support import SLOWNESS, assert_same, free_ports

TINY = {"weight": (5, 3), "bias": (3,)}
# One tensor spans the servers in several pieces, the small ones are packed, and two are odd.
MIXED = {
    "large": (700, 801),
    "medium": (40_000,),
    "scalar": (),
    "empty": (0, 3),
    **{f"small{index}": (index + 1, 7) for index in range(5)},
}


def initial(shapes=TINY, seed=0, dtype=np.float32):
    random = np.random.default_rng(seed)
    return {
        name: np.asarray(random.random(shape, np.float32) - 0.5).astype(dtype)
        for name, shape in shapes.items()
    }


def gradient(params, worker, step):
    scale, shift = 0.3 + 0.7 * worker, 0.11 * (step % 5) - 0.13 * worker
    return {
        name: np.asarray(value * scale + shift).astype(value.dtype)
        for name, value in params.items()
    }


def constant(params, value):
    return {name: np.full_like(array, value) for name, array in params.items()}


def copied(params):
    return {name: np.array(value) for name, value in params.items()}


def assert_same_params(got, expected):
    assert sorted(got) == sorted(expected)
    for name in expected:
        assert_same(got[name], expected[name])


def train_alone(optimizer, params, workers_by_step):
    """What the servers must arrive at, bit for bit, if these workers make each step."""
    params = copied(params)
    state = {
        name: {it: np.zeros(value.size, value.dtype) for it in optimizer.slots}
        for name, value in params.items()
    }
    for step, workers in enumerate(workers_by_step):
        gradients = [gradient(params, worker, step) for worker in workers]
        for name, value in params.items():
            mean = sum(it[name].reshape(-1) for it in gradients) / len(workers)
            optimizer.update(name, step, value.reshape(-1), mean, state[name])
    return params


def index_of(endpoint):
    return int(endpoint.name.partition(":")[2])


def train(endpoint, params, steps, before_step=lambda worker: None):
    with ps.Worker(endpoint) as worker:
        params = worker.init(params)
        while worker.global_step < steps:
            before_step(worker)
            params = worker.step(gradient(params, index_of(endpoint), worker.global_step))
    return params


def start(function, *arguments):
    """On a thread that cannot keep a failed test run from ending."""
    future = Future()

    def run():
        try:
            future.set_result(function(*arguments))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


def result(future):
    return future.result(60 * SLOWNESS)


def results(futures):
    return [result(future) for future in futures]


class Job:
    """Endpoints are made when first asked for, so a member can be absent or another process."""

    def __init__(self, make_endpoint, servers=2, workers=2, link="shm", **settings):
        addresses = [f"127.0.0.1:{port}" for port in free_ports(servers + workers)]
        self.cluster = {"ps": addresses[:servers], "worker": addresses[servers:]}
        self.settings = {"transport": link, **settings}
        self._make_endpoint = make_endpoint
        self._endpoints = {}

    def member(self, name):
        if name not in self._endpoints:
            self._endpoints[name] = self._make_endpoint(self.cluster, name, **self.settings)
        return self._endpoints[name]

    def worker(self, index):
        return self.member(f"worker:{index}")

    def serve(self, optimizer, *arguments, only=None, **options):
        indices = range(len(self.cluster["ps"])) if only is None else only
        servers = [
            ps.Server(self.member(f"ps:{it}"), optimizer, *arguments, **options) for it in indices
        ]
        return [start(server.serve) for server in servers]

    def train(self, params, steps, only=None):
        indices = range(len(self.cluster["worker"])) if only is None else only
        return [start(train, self.worker(index), params, steps) for index in indices]

    def run(self, optimizer, params, steps, **options):
        """Returns what the workers end with, which must be the same for all."""
        serving = self.serve(optimizer, **options)
        first, *others = results(self.train(params, steps))
        results(serving)
        for other in others:
            assert_same_params(other, first)
        return first

    def join(self, params, index):
        worker = ps.Worker(self.worker(index))
        return worker, worker.init(params)
